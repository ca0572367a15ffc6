"""`epstress check`."""

import dataclasses
from typing import Any

import click

from stress.analysis.wording import counted, shape_of
from stress.backends.violation import Violation
from stress.cli.output import json_option, print_json
from stress.cli.run_options import set_option
from stress.errors import BadInput
from stress.fields.units import parse_bytes
from stress.kinds import ExitCode
from stress.limits import predict
from stress.limits.reach import out_of_reach
from stress.limits.requests import walk
from stress.scenario.document import printable
from stress.scenario.loading import IsACampaign, load_scenario
from stress.scenario.schema import Scenario
from stress.traffic.server_load import planned_requests


@click.command("check")
@click.argument("source", metavar="SCENARIO")
@set_option
@click.option("--gpu-memory", default="80GiB", show_default=True, help="The memory of one GPU.")
@json_option
def command(source: str, overrides: tuple[str, ...], gpu_memory: str, as_json: bool) -> ExitCode:
    """Validate a scenario or a campaign, and predict which limits it crosses. Needs no Ray."""
    try:
        gpu_bytes = parse_bytes(gpu_memory)
    except ValueError as error:
        raise BadInput(f"--gpu-memory: {error}") from None
    try:
        scenario = load_scenario(source, overrides)
    except IsACampaign:
        return _check_campaign(source, overrides, gpu_bytes, as_json)
    if scenario.server is not None:
        return _check_server(scenario, as_json)
    violations = _crossed(scenario, gpu_bytes)
    shape = shape_of(scenario.topology.nodes, scenario.topology.ranks)
    found = counted(len(violations), "limit") if violations else "no limit"
    click.echo(
        printable(f"{scenario.name}: {scenario.backend}, {shape}: valid, crosses {found}"),
        err=as_json,
    )
    requests, plan = scenario.workload.requests, None
    if requests is not None:
        walked = walk(scenario, gpu_bytes)
        trace = f", from {printable(requests.trace.source)}" if requests.trace else ""
        click.echo(f"walked {walked}{trace}", err=as_json)
        plan = {key: value for key, value in vars(walked).items() if key != "violations"}
    return _conclude(scenario, violations, as_json, plan=plan)


def _crossed(scenario: Scenario, gpu_bytes: int) -> list[Violation]:
    return [*predict(scenario, gpu_bytes), *out_of_reach(scenario)]


def _check_server(scenario: Scenario, as_json: bool) -> ExitCode:
    """A server's limits are its own to enforce, so this only says what it will be sent."""
    prompts = [request.prompt for request in planned_requests(scenario)]
    prompts += [fault.added_request[0] for fault in scenario.faults if fault.added_request]
    load = f"{counted(len(prompts), 'request')} in {scenario.workload.duration:g} s"
    longest = f"the longest prompt has {counted(max(prompts, default=0), 'token')}"
    said = f"{scenario.name}: {scenario.backend_info.name}: valid; {load}; {longest}"
    click.echo(printable(said), err=as_json)
    return _conclude(scenario, [], as_json, plan=None, requests=len(prompts))


def _check_campaign(
    source: str, overrides: tuple[str, ...], gpu_bytes: int, as_json: bool
) -> ExitCode:
    """Each value is tried in one trial. The soak itself draws the combinations."""
    from stress.campaign.soak.loading import load_campaign

    loaded = load_campaign(source, overrides)
    campaign, trials = loaded.space.written.campaign, loaded.examples
    crossed = (one for trial in trials for one in _crossed(trial.scenario, gpu_bytes))
    # A drawn fault that goes over the capacity is meant to.
    violations = [one for one in dict.fromkeys(crossed) if not one.is_of_a_fault]
    found = counted(len(violations), "limit") if violations else "no limit"
    values = counted(len(trials), "value")
    click.echo(
        printable(f"{campaign.name}: a campaign of {values}: valid, crosses {found}"), err=as_json
    )
    for warning in loaded.warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    about = {"plan": None, "values": len(trials), "warnings": loaded.warnings}
    return _conclude(campaign, violations, as_json, **about)


def _conclude(
    scenario: Scenario, violations: list[Violation], as_json: bool, **about: Any
) -> ExitCode:
    for violation in violations:
        click.echo(f"- {printable(str(violation))}", err=as_json)
    if as_json:
        listed = [dataclasses.asdict(violation) for violation in violations]
        names = {"name": scenario.name, "backend": scenario.backend_info.name}
        print_json({**names, "violations": listed, **about})
    return ExitCode.FAIL if violations else ExitCode.PASS
