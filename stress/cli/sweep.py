"""`epstress sweep`."""

from functools import partial

import click

from stress.cli.output import json_option
from stress.cli.run_options import options_from, run_options
from stress.cli.series import MAX_REPEATS, run_series
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt


@click.command("sweep")
@click.argument("source", metavar="SCENARIO")
@click.option(
    "--vary",
    "varied",
    multiple=True,
    required=True,
    metavar="A.B=X,Y",
    help="A key and the values to try. Every combination of values is an arm.",
)
@click.option(
    "--repeat",
    "rounds",
    type=click.IntRange(1, MAX_REPEATS),
    default=10,
    show_default=True,
    metavar="N",
    help="Runs of each arm.",
)
@run_options
@json_option
def command(
    source: str,
    varied: tuple[str, ...],
    rounds: int,
    overrides: tuple[str, ...],
    out: str,
    address: str | None,
    run_id: str | None,
    labels: tuple[str, ...],
    as_json: bool,
) -> ExitCode:
    """Find which options make a scenario fail, or change its speed.

    The arms take turns on the same hosts and seeds. It exits 1 if any run fails.
    """
    with Interrupt() as interrupt:
        from stress.campaign.sweep.arms import arms_of
        from stress.campaign.sweep.campaign import sweep

        campaign = partial(sweep, arms_of(source, overrides, varied), rounds)
        options = options_from(out, run_id, labels)
        return run_series(campaign, options, address, interrupt, as_json)
