"""What the terminal views of `run --repeat`, `sweep`, `shrink` and `compare` share."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stress.analysis.wording import counted
from stress.kinds import Verdict
from stress.report.doctor import VERDICT_STYLES
from stress.scenario.document import printable

_LABEL_WIDTH = 8
_MAX_WARNINGS = 5


class View:
    """Lines with a label. None is wrapped, so that paths and commands can be copied."""

    def __init__(self, document: dict[str, Any], console: Console) -> None:
        self._document, self._console = document, console

    def headline(self) -> None:
        document = self._document
        verdict = Verdict(document["verdict"])
        name = f"{document['name']}: " if "name" in document else ""
        title = (verdict.upper(), VERDICT_STYLES[verdict])
        self._print(Text.assemble(title, printable(f"  {name}{document['reason']}")))

    def lines(self, label: str, lines: Iterable[str], style: str = "dim") -> None:
        for index, line in enumerate(lines):
            head = (f"{'' if index else label:{_LABEL_WIDTH}}", style)
            self._print(Text.assemble(head, f"  {printable(line)}"))

    def table(self, label: str, rows: Sequence[Sequence[str]]) -> None:
        """Columns that are never cut short, whatever the terminal's width."""
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        padded = (
            [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            for row in cells
        )
        self.lines(label, ("  ".join(row).rstrip() for row in padded))

    def ran(self) -> None:
        if self._document["backend"]:
            self.lines("ran", [ran_in_words(self._document, self._document["trials"])])

    def findings(self) -> None:
        for finding in self._document["findings"]:
            expected = ", as expected" if finding["expected"] else ""
            injected = ", injected" if finding.get("injected") else ""
            said = f"{finding['title']} in {counted(finding['count'], 'run')}{injected}{expected}"
            self.lines("failure", [said, finding["replay"]], "dim" if expected else "red")

    def footer(self) -> None:
        self.lines("warning", self._document["warnings"][:_MAX_WARNINGS], "yellow")
        if "path" in self._document:
            self.lines("results", [self._document["path"]])

    def _print(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)


def ran_in_words(ran: dict[str, Any], runs: int) -> str:
    gpus = counted(ran["gpus"], "shared GPU" if ran["shared_gpus"] else "GPU")
    where = f"{counted(ran['hosts'], 'host')} and {gpus}"
    return f"{counted(runs, 'run')} of {ran['backend']} over {ran['transport']}, on {where}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_interval(figure: dict[str, Any] | None) -> str:
    if figure is None:
        return "-"
    bounds = figure["interval"] and f" ({' to '.join(map(number, figure['interval']))})"
    return number(figure["value"]) + (bounds or "")


def print_repeat(document: dict[str, Any], console: Console) -> None:
    view = View(document, console)
    view.headline()
    view.ran()
    view.findings()
    if rate := document["failures_per_million"]:
        total = f"{document['dispatches']:,}"
        view.lines("rate", [f"{with_interval(rate)} failures per million dispatches, of {total}"])
    speed = document["speed"]
    times = [key for key in speed if key.endswith("_us")]
    view.table(
        "speed", [(key.removesuffix("_us"), f"{with_interval(speed[key])} us") for key in times]
    )
    view.footer()
