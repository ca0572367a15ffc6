"""`epstress compare`."""

import click

from stress.cli.destination import FILE, destination, write_file
from stress.cli.output import conclude, json_option
from stress.kinds import ExitCode


def _fraction(context: click.Context, option: click.Parameter, text: str) -> float:
    from stress.fields.units import parse_fraction

    try:
        value = parse_fraction(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    least = 0.5 if option.name == "confidence" else 0.0
    if not least < value < 1:
        raise click.BadParameter(
            f"must be above {least:.0%} and below 100%, as in {option.default}"
        )
    return value


@click.command("compare")
@click.argument("base")
@click.argument("new")
@click.option(
    "--threshold",
    default="10%",
    show_default=True,
    callback=_fraction,
    metavar="SHARE",
    help="A slowdown of more than this is a regression.",
)
@click.option(
    "--confidence",
    default="99%",
    show_default=True,
    callback=_fraction,
    metavar="SHARE",
    help="How sure it must be that NEW is slower, over all figures together.",
)
@click.option(
    "--floor",
    "floors",
    multiple=True,
    metavar="RATE=N",
    help="The least that NEW must reach, such as dispatch_gb_per_s=40.",
)
@click.option(
    "--ceiling",
    "ceilings",
    multiple=True,
    metavar="TIME=N",
    help="The most that NEW may take, such as combine_us=350.",
)
@click.option(
    "--ignore",
    "ignored",
    multiple=True,
    metavar="KEY",
    help="A key of the scenario that differs on purpose, such as faults; or hardware.",
)
@click.option("--failures-only", is_flag=True, help="Do not compare speed.")
@click.option("--html", type=FILE, help="Write one page that works offline.")
@json_option
def command(
    base: str,
    new: str,
    threshold: float,
    confidence: float,
    floors: tuple[str, ...],
    ceilings: tuple[str, ...],
    ignored: tuple[str, ...],
    failures_only: bool,
    html: str | None,
    as_json: bool,
) -> ExitCode:
    """Hold a new build against its base: failures, speed, versions and environment.

    Each is a run, a `run --repeat`, a soak or a folder of runs. It exits 1 on a regression, and
    3 if the two cannot be compared.
    """

    from stress.campaign.compare.campaign import Rules, compare
    from stress.campaign.compare.limits import Limit
    from stress.history.reader import Folder
    from stress.history.writer import VERDICT_NAME

    given = [("floor", text) for text in floors] + [("ceiling", text) for text in ceilings]
    rules = Rules(
        threshold=threshold,
        confidence=confidence,
        ignored=ignored,
        failures_only=failures_only,
        limits=tuple(Limit.parse(kind, text) for kind, text in given),
    )
    before, after = (
        Folder.open(place) if place.endswith(VERDICT_NAME) else Folder.at(place)
        for place in (base, new)
    )
    page_file = destination("--html", html, [before, after])
    result = compare(before, after, rules)
    if page_file is not None:
        from stress.report.html.render import render_comparison

        write_file("--html", page_file, [render_comparison(result)])
    return conclude(result, as_json)
