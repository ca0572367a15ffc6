"""`epstress report`."""

from typing import TYPE_CHECKING

import click

from stress.cli.destination import FILE, destination, write_file
from stress.cli.output import json_option, print_json
from stress.errors import BadInput
from stress.kinds import ExitCode

if TYPE_CHECKING:
    from stress.report.results import OpenedResult


@click.command("report")
@click.argument("location", metavar="RUN")
@click.option("--html", type=FILE, help="Write one page that works offline.")
@click.option("--trace", type=FILE, help="Write a run's calls as a trace for Perfetto.")
@json_option
def command(location: str, html: str | None, trace: str | None, as_json: bool) -> ExitCode:
    """Show what happened in a run or a campaign, from its folder or URI.

    The exit code is that of its verdict.
    """
    from rich.console import Console

    from stress.report.damage import damage_warnings
    from stress.report.results import RESULT_TYPES, open_result
    from stress.report.terminal.printing import print_result

    opened = open_result(location)
    folder = opened.folder
    if html is not None:
        _refuse_other_types("--html", opened, RESULT_TYPES)
    if trace is not None:
        _refuse_other_types("--trace", opened, ("run",))
    page_file = destination("--html", html, [folder])
    trace_file = destination("--trace", trace, [folder])
    if page_file is not None and page_file == trace_file:
        raise BadInput("--html and --trace name the same file")
    print_result(opened.result, Console(stderr=as_json))
    # In a bucket this would take a request for each part, so there only those that are read count.
    if opened.type == "run" and folder.system.type_name == "local":
        folder.check_parts()
    if page_file is not None:
        from stress.report.html.render import render

        write_file("--html", page_file, [render(opened)])
    if trace_file is not None:
        from stress.report.trace import trace_text
        from stress.report.view.run import RunView

        write_file("--trace", trace_file, trace_text(RunView(opened)))
    for warning in damage_warnings(folder.damage):
        click.echo(f"warning: {warning}", err=True)
    if as_json:
        print_json(opened.written)
    return opened.result.verdict.exit_code


def _refuse_other_types(flag: str, opened: "OpenedResult", types: tuple[str, ...]) -> None:
    if opened.type not in types:
        trials = opened.folder.children("trials") or opened.folder.children()
        hint = f" Give one of its trials, such as {trials[0].location}" if trials else ""
        raise BadInput(f"{flag} is for {', '.join(types)} results, not for {opened.type}.{hint}")
