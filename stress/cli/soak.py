"""`epstress soak`."""

import dataclasses
import functools

import click

from stress.cli.output import json_option
from stress.cli.run_options import options_from, run_options
from stress.cli.series import run_series
from stress.errors import BadInput
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt


@click.command("soak")
@click.argument("source", metavar="CAMPAIGN")
@click.option(
    "--duration",
    metavar="TIME",
    help="Start no trial after this long, such as 90s or 8h. Default: the campaign's own.",
)
@click.option("--trials", type=click.IntRange(1), help="End after this many trials.")
@click.option(
    "--resume",
    is_flag=True,
    help="Go on with the soak in the folder CAMPAIGN, or with the one at --out and --run-id.",
)
@click.option(
    "--assume-killed",
    is_flag=True,
    help="With --resume: an earlier driver on another machine was killed, and lost no finding.",
)
@click.option(
    "--baseline",
    metavar="RUN",
    help="An earlier soak to compare with at the end. A regression fails this one.",
)
@run_options
@json_option
def command(
    source: str,
    duration: str | None,
    trials: int | None,
    resume: bool,
    assume_killed: bool,
    baseline: str | None,
    overrides: tuple[str, ...],
    out: str,
    address: str | None,
    run_id: str | None,
    labels: tuple[str, ...],
    as_json: bool,
) -> ExitCode:
    """Gate a release: run trials drawn from a campaign, and group what goes wrong.

    CAMPAIGN is a file, a built-in name such as smoke or pre-release, or an earlier soak's folder.
    """
    if assume_killed and not resume:
        raise click.UsageError("--assume-killed is for --resume")
    with Interrupt() as interrupt:
        from stress.campaign.soak.campaign import soak
        from stress.campaign.soak.loading import load_campaign, out_of, soak_folder
        from stress.campaign.soak.plan import SoakPlan
        from stress.history.reader import Folder
        from stress.report.junit import JUNIT_NAME, junit

        options = options_from(out, run_id, labels)
        if resume and run_id is None:
            if (folder := soak_folder(source)) is None:
                raise BadInput("--resume needs a soak's folder as CAMPAIGN, or else its --run-id")
            options = dataclasses.replace(options, out=out_of(folder), run_id=folder.name)
        plan = SoakPlan(
            duration_s=None if duration is None else _seconds(duration),
            trials=trials,
            loaded=load_campaign(source, overrides),
            resume=resume,
            assume_killed=assume_killed,
            baseline=None if baseline is None else Folder.open(baseline),
            renderers={JUNIT_NAME: junit},
        )
        campaign = functools.partial(soak, plan)
        return run_series(campaign, options, address, interrupt, as_json)


def _seconds(text: str) -> float:
    from stress.fields.units import MAX_SECONDS, parse_seconds

    try:
        seconds = parse_seconds(text)
    except ValueError as error:
        raise BadInput(f"--duration: {error}") from None
    if not 0 < seconds <= MAX_SECONDS:
        raise BadInput("--duration: must be more than 0, and at most a year")
    return seconds
