"""`epstress run`."""

import contextlib
import sys

import click

from stress.cli.output import json_option, print_json
from stress.cli.run_options import options_from, run_options
from stress.kinds import ExitCode, Verdict
from stress.runner.interrupt import Interrupt


@click.command("run")
@click.argument("source", metavar="SCENARIO")
@run_options
@json_option
def command(
    source: str,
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

        from stress.launch.cluster import Cluster
        from stress.report.progress import ProgressView
        from stress.report.summary import print_summary
        from stress.runner.run import run_scenario
        from stress.scenario.loading import load_scenario

        scenario = load_scenario(source, overrides)
        options = options_from(out, run_id, labels)
        stderr = Console(file=sys.stderr)
        # Ray prints some of its warnings on stdout.
        with (
            contextlib.redirect_stdout(sys.stderr),
            Cluster(address) as cluster,
            ProgressView(scenario, stderr) as view,
        ):
            result = run_scenario(scenario, options, cluster, interrupt, view)
        print_summary(result, stderr if as_json else Console())
        if as_json:
            print_json(result)
    return Verdict(result["verdict"]).exit_code
