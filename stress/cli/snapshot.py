"""`epstress snapshot`."""

import contextlib
import sys

import click

from stress.cli.output import json_option, print_json
from stress.cli.run_options import address_option
from stress.errors import BadInput
from stress.kinds import ExitCode


@click.command("snapshot")
@click.option(
    "--pid",
    "pids",
    type=click.IntRange(1, 2**22),
    multiple=True,
    metavar="PID",
    help="Look only at this process and its descendants. It can be repeated.",
)
@address_option
@click.option(
    "--out",
    default="results",
    show_default=True,
    metavar="DIR_OR_URI",
    help="Where the snapshot's folder is made.",
)
@click.option(
    "--duration",
    "duration_s",
    type=click.IntRange(2, 120),
    default=3,
    show_default=True,
    metavar="SECONDS",
    help="How long to watch. It should be longer than the job's slowest step.",
)
@json_option
def command(
    pids: tuple[int, ...], address: str | None, out: str, duration_s: int, as_json: bool
) -> ExitCode:
    """Say whether a running job is hung, and which rank the others wait for.

    It finds the ranks of vLLM, SGLang or torchrun on this host, or on every node of a Ray cluster,
    and reads their state and stacks without stopping them. The exit code is 0 for a job that moves
    or is idle, 1 for one that stands still, and 3 if that cannot be told.
    """
    from rich.console import Console

    from stress.report.terminal.snapshot import print_snapshot
    from stress.runner.snapshot import snapshot

    if pids and address:
        raise BadInput("--pid names a process of this host, so it does not go with --address")
    with contextlib.redirect_stdout(sys.stderr):
        result = snapshot(address, pids, out, duration_s)
    print_snapshot(result, Console(stderr=as_json))
    if as_json:
        print_json(result.as_json())
    return result.verdict.exit_code
