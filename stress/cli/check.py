"""`epstress check`."""

import dataclasses

import click

from stress.analysis.wording import counted, shape_of
from stress.cli.output import json_option, print_json
from stress.cli.run_options import set_option
from stress.errors import BadInput
from stress.kinds import ExitCode
from stress.limits import predict
from stress.limits.reach import out_of_reach
from stress.limits.requests import walk
from stress.scenario.document import printable
from stress.scenario.loading import load_scenario
from stress.scenario.units import parse_bytes


@click.command("check")
@click.argument("source", metavar="SCENARIO")
@set_option
@click.option("--gpu-memory", default="80GiB", show_default=True, help="The memory of one GPU.")
@json_option
def command(source: str, overrides: tuple[str, ...], gpu_memory: str, as_json: bool) -> ExitCode:
    """Validate a scenario and predict which limits it crosses, with no Ray and no torch."""
    scenario = load_scenario(source, overrides)
    try:
        gpu_bytes = parse_bytes(gpu_memory)
    except ValueError as error:
        raise BadInput(f"--gpu-memory: {error}") from None
    violations = [*predict(scenario, gpu_bytes), *out_of_reach(scenario)]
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
    for violation in violations:
        click.echo(f"- {printable(str(violation))}", err=as_json)
    if as_json:
        listed = [dataclasses.asdict(violation) for violation in violations]
        names = {"name": scenario.name, "backend": scenario.backend}
        print_json({**names, "violations": listed, "plan": plan})
    return ExitCode.FAIL if violations else ExitCode.PASS
