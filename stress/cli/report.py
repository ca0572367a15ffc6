"""`epstress report`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stress.cli.output import json_option, print_json
from stress.errors import BadInput
from stress.kinds import ExitCode

if TYPE_CHECKING:
    from stress.report.results import Result

_FILE = click.Path(dir_okay=False, readable=False)


@click.command("report")
@click.argument("location", metavar="RUN")
@click.option("--html", type=_FILE, help="Write one page that works offline.")
@click.option("--trace", type=_FILE, help="Write a run's calls as a trace for Perfetto.")
@json_option
def command(location: str, html: str | None, trace: str | None, as_json: bool) -> ExitCode:
    """Show what happened in a run or a campaign, from its folder or URI.

    The exit code is that of its verdict.
    """
    from rich.console import Console

    from stress.report.damage import damage_warnings
    from stress.report.results import open_result
    from stress.report.terminal import print_result

    result = open_result(location)
    page_file = _destination("--html", html, result, ("run", "soak"))
    trace_file = _destination("--trace", trace, result, ("run",))
    if page_file is not None and page_file == trace_file:
        raise BadInput("--html and --trace name the same file")
    print_result(result, Console(stderr=as_json))
    # In a bucket this would take a request for each part, so there only those that are read count.
    if result.type == "run" and result.folder.system.type_name == "local":
        result.folder.check_parts()
    if page_file is not None:
        from stress.report.page.render import render

        _write("--html", page_file, [render(result)])
    if trace_file is not None:
        from stress.report.trace import trace_text
        from stress.report.view.run import Run

        _write("--trace", trace_file, trace_text(Run(result)))
    for warning in damage_warnings(result.folder.damage):
        click.echo(f"warning: {warning}", err=True)
    if as_json:
        print_json(result.written)
    return result.verdict.exit_code


def _destination(
    flag: str, name: str | None, result: "Result", types: tuple[str, ...]
) -> Path | None:
    if name is None:
        return None
    folder = result.folder
    if result.type not in types:
        trials = folder.children("trials") or folder.children()
        hint = f" Give one of its trials, such as {trials[0].location}" if trials else ""
        raise BadInput(f"{flag} is for a {' or a '.join(types)}, not for {result.type}.{hint}")
    if not name or "://" in name:
        raise BadInput(f"{flag} takes the name of a local file")
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        return path
    path = Path(os.path.realpath(path))
    is_history = path.suffix in (".yaml", ".parquet", ".log") or path.name == "verdict.json"
    if is_history and path.is_relative_to(folder.location):
        raise BadInput(f"{flag} {name}: that would overwrite the run's own history")
    return path


def _write(flag: str, path: Path, pieces: Iterable[str]) -> None:
    """An earlier file of that name stays until the new one is whole."""
    partial = path.with_name(f".epstress-{os.getpid()}.tmp")
    try:
        # A device or a pipe is written to, not replaced.
        target = path if path.exists() and not path.is_file() else partial
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with target.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.writelines(pieces)
            if target is partial:
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        # The reader of the pipe has had all that it wants.
        return
    except OSError as error:
        raise BadInput(f"{flag} {path}: cannot be written: {error.strerror or error}") from None
    click.echo(f"wrote {path}", err=True)
