"""What the commands that make many runs share: one cluster, lines of progress, and the result."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from stress.cli.output import print_json
from stress.kinds import ExitCode, Verdict
from stress.runner.interrupt import Interrupt

if TYPE_CHECKING:
    from rich.console import Console

    from stress.campaign.series import Session
    from stress.runner.run import Options

MAX_REPEATS = 100_000


def run_series(
    campaign: "Callable[[Session], dict[str, Any]]",
    show: "Callable[[dict[str, Any], Console], None]",
    options: "Options",
    address: str | None,
    interrupt: Interrupt,
    as_json: bool,
) -> ExitCode:
    from rich.console import Console

    from stress.campaign.series import Session
    from stress.launch.cluster import Cluster
    from stress.scenario.document import printable

    def say(line: str) -> None:
        click.echo(printable(line), err=True)

    # Ray prints some of its warnings on stdout.
    with contextlib.redirect_stdout(sys.stderr), Cluster(address) as cluster:
        result = campaign(Session(options, cluster, interrupt, say))
    show(result, Console(stderr=as_json))
    if as_json:
        print_json(result)
    return Verdict(result["verdict"]).exit_code
