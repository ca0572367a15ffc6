"""Says a stored result again, as the command that made it did."""

from typing import Any

from rich.console import Console

from stress.errors import BadInput
from stress.report import isolate
from stress.report.results import Result
from stress.report.series import View, print_repeat
from stress.report.shrink import print_shrink
from stress.report.soak import print_soak
from stress.report.summary import print_summary
from stress.report.sweep import print_sweep

_VIEWS = {
    "run": print_summary,
    "soak": print_soak,
    "repeat": print_repeat,
    "sweep": print_sweep,
    "shrink": print_shrink,
    "isolate": isolate.show,
}


def print_result(result: Result, console: Console) -> None:
    try:
        _VIEWS.get(result.type, _print_plain)(result.document, console)
    except KeyError as error:
        # The views read more of the document than was validated.
        raise BadInput(f"{result.folder.location}: damaged: the result has no {error}") from None


def _print_plain(document: dict[str, Any], console: Console) -> None:
    """For a type of result that a later release has added."""
    view = View(document, console)
    view.headline()
    view.footer()
