"""`epstress init`."""

import os
import shlex
from pathlib import Path

import click
import yaml

from stress.analysis.wording import shape_of
from stress.cli.output import json_option, print_json
from stress.deployment.campaign import campaign_draft
from stress.deployment.draft import Draft
from stress.deployment.reading import Answers, Deployment, depends_on, read_deployment
from stress.deployment.server import server_draft
from stress.deployment.synthetic import synthetic_draft
from stress.errors import BadInput
from stress.scenario.document import printable
from stress.scenario.loading import dump_scenario, parse_scenario
from stress.scenario.schema import Scenario

HEADER = "Written by `epstress init`"


@click.command("init")
@click.argument("launch")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENT...]")
@click.option("--scenario", required=True, metavar="OUT", help="The scenario to write.")
@click.option("--campaign", metavar="OUT", help="Also write a campaign around it, for soak.")
@click.option(
    "--model-config", metavar="FILE", help="The model's config.json, its folder, or a preset."
)
@click.option(
    "--env",
    "variables",
    multiple=True,
    metavar="NAME=VALUE",
    help="A variable that the launch takes from outside, or from a program.",
)
@click.option("--flags", default="", metavar="TEXT", help="Engine flags that outrank the launch's.")
@click.option("--pick", type=int, metavar="N", help="Which of several launches in the file.")
@click.option("--server", is_flag=True, help="Run the engine itself, in place of synthetic ranks.")
@json_option
def command(
    launch: str,
    arguments: tuple[str, ...],
    scenario: str,
    campaign: str | None,
    model_config: str | None,
    variables: tuple[str, ...],
    flags: str,
    pick: int | None,
    server: bool,
    as_json: bool,
) -> None:
    """Write a scenario from the way you start vLLM or SGLang. Nothing is executed.

    LAUNCH is a shell script, a Kubernetes manifest, the command itself in quotes, or - for standard
    input. The script's own arguments follow a --.
    """
    _refuse_to_overwrite([name for name in (scenario, campaign) if name], [launch, model_config])
    answers = Answers(_variables(variables), arguments, _flags(flags), pick)
    deployment = read_deployment(launch, answers)
    draft = server_draft(deployment) if server else synthetic_draft(deployment, model_config)
    _add_remarks(draft, deployment)
    header = f"{HEADER}, from {deployment.read.launch.origin}."
    texts = {scenario: draft.text(header)}
    resolved = _loaded(texts[scenario])
    if campaign is not None:
        texts[campaign] = campaign_draft(draft).text(header)
    for name, text in texts.items():
        _write(name, text)
    click.echo(_summary(resolved, draft, scenario, campaign), err=as_json)
    if as_json:
        print_json(
            {
                "scenario": scenario,
                "campaign": campaign,
                "resolved": yaml.safe_load(dump_scenario(resolved)),
                "assumed": draft.assumed,
                "ignored": draft.ignored,
            }
        )


def _variables(pairs: tuple[str, ...]) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs]
    if not all(name.isidentifier() and equals for name, equals, _ in parts):
        raise BadInput("--env: expected NAME=VALUE")
    return {name: value for name, _, value in parts}


def _flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput(f"--flags: {error}") from None


def _refuse_to_overwrite(outputs: list[str], inputs: list[str | None]) -> None:
    if len({os.path.realpath(name) for name in outputs}) < len(outputs):
        raise BadInput("--scenario and --campaign name the same file")
    for name in filter(os.path.isfile, outputs):
        if any(one and os.path.exists(one) and Path(name).samefile(one) for one in inputs):  # noqa: PTH110
            raise BadInput(f"{name}: is one of the inputs. Name another file")
        if Path(name).stat().st_size and Path(name).suffix.lower() not in (".yaml", ".yml"):
            raise BadInput(f"{name}: is there already, and is not a YAML file. Name another")


def _add_remarks(draft: Draft, deployment: Deployment) -> None:
    context = deployment.context
    if unset := [f"${name}" for name in context.defaulted if name.isidentifier()]:
        draft.premises.append(f"nothing outside the launch sets {', '.join(unset)}")
    if not all(map(str.isidentifier, context.defaulted)):
        draft.premises.append("the script is given no argument")
    if names := list(dict.fromkeys(deployment.read.open_ends)):
        draft.premises.append(f"no more flags come from the part that {depends_on(names)}")
    draft.ignored[:] = dict.fromkeys([*context.skipped, *draft.ignored])


def _loaded(text: str) -> Scenario:
    try:
        return parse_scenario(text, "the scenario")
    except BadInput as error:
        raise BadInput(f"epstress cannot run this launch, and wrote nothing:\n{error}") from None


def _write(name: str, text: str) -> None:
    try:
        Path(name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{name}: cannot be written: {error.strerror}") from None


def _summary(resolved: Scenario, draft: Draft, scenario: str, campaign: str | None) -> str:
    shape = shape_of(resolved.topology.nodes, resolved.topology.ranks)
    files = " and ".join(filter(None, (scenario, campaign)))
    lines = [f"Wrote {files}: {resolved.backend_info.name}, {shape}"]
    for title, sentences in (("assumed", draft.assumed), ("ignored", draft.ignored)):
        lines += (f"{'' if at else title:9}{one}" for at, one in enumerate(sentences))
    name = shlex.quote(scenario)
    step = f"run {name} --allow-commands" if resolved.server else f"check {name}"
    lines.append(f"next     epstress {step}")
    return "\n".join(map(printable, lines))
