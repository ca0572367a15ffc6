"""`epstress isolate`."""

import contextlib
import math
import sys

import click

from stress.cli.output import conclude, json_option
from stress.cli.run_options import hosts_option, options_from, run_options
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt, Interrupted


@click.command("isolate")
@click.argument("source", metavar="[SCENARIO]", required=False)
@hosts_option
@click.option(
    "--slow-factor",
    type=click.FloatRange(1.05, 1000),
    default=2.0,
    show_default=True,
    help="A host or pair is slow if its steps take this many times as long as its peers'.",
)
@click.option(
    "--rounds",
    type=click.IntRange(1),
    help="Rounds of pairs. Default: as many as it takes to try every pair.",
)
@click.option(
    "--parallel", type=click.IntRange(1), default=16, show_default=True, help="Trials at a time."
)
@run_options
@json_option
def command(
    source: str | None,
    hosts: list[str] | None,
    slow_factor: float,
    rounds: int | None,
    parallel: int,
    overrides: tuple[str, ...],
    out: str,
    address: str | None,
    run_id: str | None,
    labels: tuple[str, ...],
    as_json: bool,
) -> ExitCode:
    """Find the hosts and links to drain: try each host alone, and then in pairs.

    It runs a workload of its own, on the image's DeepEP if there is one, or SCENARIO cut down to
    one and two hosts. Before that it probes the RDMA links.
    """
    if math.isnan(slow_factor):
        raise click.BadParameter("is not a number", param_hint="--slow-factor")
    with Interrupt() as interrupt:
        from stress.campaign.isolate.campaign import IsolatePlan, isolate
        from stress.launch.cluster import Cluster
        from stress.scenario.document import printable
        from stress.scenario.loading import load_scenario

        plan = IsolatePlan(
            scenario=None if source is None else load_scenario(source, overrides),
            overrides=overrides,
            hosts=hosts,
            slow_factor=slow_factor,
            max_rounds=rounds,
            parallel=parallel,
        )
        options = options_from(out, run_id, labels)

        def say(line: str) -> None:
            click.echo(printable(line), err=True)

        try:
            with contextlib.redirect_stdout(sys.stderr), Cluster(address) as cluster:
                result = isolate(plan, options, cluster, interrupt, say)
        except Interrupted:
            raise click.Abort from None
        return conclude(result, as_json)
