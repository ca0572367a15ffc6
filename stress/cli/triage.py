"""`epstress triage`"""

import gc
import os
import re
from pathlib import Path

import click

from stress.cli.output import json_option, print_json
from stress.errors import BadInput
from stress.triage.diagnose.diagnosis import TriageCase, examine
from stress.triage.read.lines import printable
from stress.triage.terminal import render


@click.command("triage")
@click.argument("logs", nargs=-1, required=True, metavar="LOG...")
@click.option("--scenario", metavar="FILE", help="Write a scenario that hunts for the cause.")
@click.option("--drill", is_flag=True, help="With --scenario: inject the symptom instead.")
@click.option("--out", metavar="DIR", help="Write the `failures` table under DIR/<run id>/.")
@click.option("--run-id", metavar="ID", help="The folder's name under --out.")
@json_option
def command(
    logs: tuple[str, ...],
    scenario: str | None,
    drill: bool,
    out: str | None,
    run_id: str | None,
    as_json: bool,
) -> None:
    """Find the first cause in logs, and who waited for whom.

    Each LOG is a file, a folder, or - for standard input. It may be compressed, and may be a whole
    bug report or `py-spy dump` output. The exit code is 0 whenever the logs could be read.
    """
    if run_id is not None and out is None:
        raise BadInput("--run-id names a folder under --out, which is missing")
    if run_id is not None and not re.fullmatch(r"\w[\w.-]{0,99}", run_id):
        raise BadInput("--run-id takes up to 100 letters, digits, dots, dashes and underscores")
    if drill and scenario is None:
        raise BadInput("--drill changes what --scenario writes, and --scenario is missing")
    if scenario is not None:
        _refuse_to_overwrite(scenario, logs)
    gc.freeze()  # searching the imported modules for garbage is a tenth of a small log's time
    case = examine(*logs)
    written: dict[str, str | None] = {"scenario": None, "path": None}
    if not as_json:
        click.echo(render(case.diagnosis))
    if scenario is not None:
        written["scenario"] = _write_scenario(case, scenario, drill)
    if out is not None:
        # Arrow takes longer to import than a small log takes to read.
        from stress.triage.failures_table import write_failures

        written["path"] = path = write_failures(case.diagnosis, out, run_id)
        click.echo(f"Wrote the failures table to {printable(path)}", err=True)
    if as_json:
        print_json(case.diagnosis.to_json() | written)


def _refuse_to_overwrite(name: str, logs: tuple[str, ...]) -> None:
    """`triage --scenario *.log` would otherwise write over the first log."""
    if not os.path.isfile(name):  # noqa: PTH113
        return
    path = Path(name)
    is_a_log = os.path.realpath(name) in map(os.path.realpath, logs)
    if is_a_log or (path.stat().st_size and path.suffix.lower() not in (".yaml", ".yml")):
        what = "one of the logs" if is_a_log else "there already, and is not a YAML file"
        raise BadInput(f"--scenario {printable(name)}: it is {what}. Name another file.")


def _write_scenario(case: TriageCase, name: str, drill: bool) -> str | None:
    from stress.triage.reproduce.scenario import scenario_text, soft_nic_command

    if case.diagnosis.failure is None:
        click.echo("No scenario was written: the logs show no failure.", err=True)
        return None
    text = scenario_text(case, case.diagnosis.failure, drill=drill)
    try:
        Path(name).write_text(text, encoding="utf-8")
    except OSError as error:
        reason = error.strerror
        raise BadInput(f"--scenario {printable(name)}: cannot be written: {reason}") from None
    click.echo(f"Wrote the scenario to {printable(name)}", err=True)
    if command := soft_nic_command(text, name):
        click.echo(f"With one GPU in place of a cluster: {printable(command)}", err=True)
    return name
