"""What the commands that make many runs share: one cluster, lines of progress, and the result."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from stress.cli.output import conclude
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt

if TYPE_CHECKING:
    from stress.campaign.series import Session
    from stress.history.results.base import CommandResult
    from stress.runner.run import Options

MAX_REPEATS = 100_000


def run_series(
    campaign: "Callable[[Session], CommandResult]",
    options: "Options",
    address: str | None,
    interrupt: Interrupt,
    as_json: bool,
) -> ExitCode:

    from stress.campaign.series import Session
    from stress.launch.cluster import Cluster
    from stress.scenario.document import printable

    def say(line: str) -> None:
        click.echo(printable(line), err=True)

    # Ray prints some of its warnings on stdout.
    with contextlib.redirect_stdout(sys.stderr), Cluster(address) as cluster:
        result = campaign(Session(options, cluster, interrupt, say))
    return conclude(result, as_json)
