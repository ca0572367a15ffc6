"""`isolate`'s list to drain, for a terminal."""

from typing import Any

from rich.console import Console
from rich.text import Text

from stress.kinds import Verdict
from stress.report.doctor import VERDICT_STYLES
from stress.scenario.document import printable

_LISTS = (
    ("drain", "drain", "bold red"),
    ("suspects", "suspect", "yellow"),
    ("untested", "untested", "yellow"),
)


def show(result: dict[str, Any], console: Console) -> None:
    def line(label: str, style: str, text: str) -> None:
        console.print(Text.assemble((f"{label:8}", style), f"  {printable(text)}"), soft_wrap=True)

    line(result["verdict"].upper(), VERDICT_STYLES[Verdict(result["verdict"])], result["reason"])
    for key, label, style in _LISTS:
        for finding in result[key]:
            pairs = zip(finding["hosts"], finding["kubernetes_nodes"], strict=True)
            names = " - ".join(f"{host} (on {under})" if under else host for host, under in pairs)
            line(label, style, f"{finding['kind']} {names}: {finding['reason']}")
    for warning in result["warnings"]:
        line("warning", "yellow", warning)
    line("results", "dim", result["path"])
