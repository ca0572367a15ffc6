"""`epstress shrink`."""

from functools import partial

import click

from stress.cli.output import json_option
from stress.cli.run_options import options_from, run_options
from stress.cli.series import MAX_REPEATS, run_series
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt


def _seconds(context: click.Context, option: click.Parameter, text: str) -> float:
    from stress.fields.units import parse_seconds

    try:
        seconds = parse_seconds(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if seconds <= 0:
        raise click.BadParameter("must be above 0")
    return seconds


@click.command("shrink")
@click.argument("source", metavar="RUN")
@click.option(
    "--budget",
    "budget_s",
    default="30m",
    show_default=True,
    callback=_seconds,
    metavar="TIME",
    help="Start no run that is likely to end later than this.",
)
@click.option(
    "--max-runs",
    type=click.IntRange(1),
    default=500,
    show_default=True,
    metavar="N",
    help="Make no more runs than this in all.",
)
@click.option(
    "--repeat",
    "repeats",
    type=click.IntRange(1, MAX_REPEATS),
    default=20,
    show_default=True,
    metavar="N",
    help="The most runs of one scenario, if the failure is flaky.",
)
@run_options
@json_option
def command(
    source: str,
    budget_s: float,
    max_runs: int,
    repeats: int,
    overrides: tuple[str, ...],
    out: str,
    address: str | None,
    run_id: str | None,
    labels: tuple[str, ...],
    as_json: bool,
) -> ExitCode:
    """Find the smallest scenario that fails as this run did.

    It exits 0 with a scenario that was seen to fail so, and 3 if the failure does not come back.
    """
    with Interrupt() as interrupt:
        from stress.campaign.shrink.campaign import Budget, Failed, shrink

        budget = Budget(duration_s=budget_s, runs=max_runs, repeats=repeats)
        campaign = partial(shrink, Failed.read(source, overrides), budget)
        options = options_from(out, run_id, labels)
        return run_series(campaign, options, address, interrupt, as_json)
