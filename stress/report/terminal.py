"""Says a stored result again, as the command that made it did."""

from typing import Any

from rich.console import Console
from rich.text import Text

from stress.kinds import Verdict
from stress.report import isolate
from stress.report.doctor import VERDICT_STYLES
from stress.report.results import Result
from stress.report.summary import print_summary
from stress.scenario.document import printable


def print_plain(document: dict[str, Any], console: Console) -> None:
    """For a kind of result that has no view of its own."""
    verdict = Verdict(document["verdict"])
    title = Text(verdict.upper(), VERDICT_STYLES[verdict])
    console.print(Text.assemble(title, f"  {printable(document['reason'])}"), soft_wrap=True)
    lines = [(key, document[key]) for key in ("type", "trials") if key in document]
    lines += [("warning", warning) for warning in document["warnings"]]
    for label, value in (*lines, ("results", document["path"])):
        text = printable(str(len(value) if isinstance(value, list) else value))
        console.print(Text.assemble((f"{label:7}", "dim"), f"  {text}"), soft_wrap=True)


_VIEWS = {"run": print_summary, "isolate": isolate.show}


def print_result(result: Result, console: Console) -> None:
    with result.trusting():
        _VIEWS.get(result.type, print_plain)(result.document, console)
