"""`epstress run`."""

import contextlib
import sys
from functools import partial

import click

from stress.cli.output import conclude, json_option
from stress.cli.run_options import options_from, run_options
from stress.cli.series import MAX_REPEATS, run_series
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt


@click.command("run")
@click.argument("source", metavar="SCENARIO")
@click.option(
    "--repeat",
    "times",
    type=click.IntRange(1, MAX_REPEATS),
    metavar="N",
    help="Run it N times, and say how often it failed.",
)
@run_options
@json_option
def command(
    source: str,
    times: int | None,
    overrides: tuple[str, ...],
    out: str,
    address: str | None,
    run_id: str | None,
    labels: tuple[str, ...],
    as_json: bool,
) -> ExitCode:
    """Run a scenario: a file, a built-in name or an earlier run's folder."""
    with Interrupt() as interrupt:
        from rich.console import Console

        from stress.history.results.run import RunResult
        from stress.launch.cluster import Cluster
        from stress.report.terminal.progress import ProgressView
        from stress.runner.run import run_scenario
        from stress.scenario.loading import load_scenario

        scenario = load_scenario(source, overrides)
        options = options_from(out, run_id, labels)
        if times is not None:
            from stress.campaign.repeat import failure_in, repeat

            campaign = partial(repeat, scenario, times, wanted=failure_in(source))
            return run_series(campaign, options, address, interrupt, as_json)
        stderr = Console(file=sys.stderr)
        # Ray prints some of its warnings on stdout.
        with (
            contextlib.redirect_stdout(sys.stderr),
            Cluster(address) as cluster,
            ProgressView(scenario, stderr) as view,
        ):
            document = run_scenario(scenario, options, cluster, interrupt, view)
        return conclude(RunResult.model_validate(document), as_json)
