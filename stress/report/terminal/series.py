"""What the terminal views of `run --repeat`, `sweep`, `shrink` and `compare` share."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stress.analysis.wording import counted
from stress.history.results.base import CommandResult, FolderResult, WhatRan
from stress.history.results.series import Figure, RepeatResult, SeriesFinding, SeriesResult
from stress.report.terminal.doctor import VERDICT_STYLES
from stress.scenario.document import printable

_LABEL_WIDTH = 8
_MAX_WARNINGS = 5


class View:
    """Prints labelled lines. They are never wrapped, so that paths and commands can be copied."""

    def __init__(self, result: CommandResult, console: Console) -> None:
        self._result, self._console = result, console

    def headline(self, name: str | None = None) -> None:
        verdict, named = self._result.verdict, "" if name is None else f"{name}: "
        title = (verdict.upper(), VERDICT_STYLES[verdict])
        self._print(Text.assemble(title, printable(f"  {named}{self._result.reason}")))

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

    def ran(self, series: SeriesResult) -> None:
        if series.backend:
            self.lines("ran", [ran_in_words(series, series.trials)])

    def findings(self, findings: Iterable[SeriesFinding]) -> None:
        for finding in findings:
            lines = [finding_in_words(finding), finding.replay]
            self.lines("failure", lines, "dim" if finding.expected else "red")

    def footer(self) -> None:
        self.lines("warning", self._result.warnings[:_MAX_WARNINGS], "yellow")
        if isinstance(self._result, FolderResult):
            self.lines("results", [self._result.path])

    def _print(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)


def finding_in_words(finding: SeriesFinding) -> str:
    remarks = ", injected" * finding.injected + ", as expected" * finding.expected
    return f"{finding.title} in {counted(finding.count, 'run')}{remarks}"


def ran_in_words(ran: WhatRan, runs: int) -> str:
    return f"{counted(runs, 'run')} of {ran.backend}{where_in_words(ran)}"


def where_in_words(ran: WhatRan, shape: str = "") -> str:
    """A server that was given by its url ran on no host that epstress knows."""
    if not ran.hosts:
        return ""
    over = "" if ran.transport == "unknown" else f" over {ran.transport}"
    gpus = counted(ran.gpus, "shared GPU" if ran.shared_gpus else "GPU")
    return f"{over}, {shape}on {counted(ran.hosts, 'host')} and {gpus}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_interval(figure: Figure | None) -> str:
    if figure is None:
        return "-"
    bounds = figure.interval and f" ({' to '.join(map(number, figure.interval))})"
    return number(figure.value) + (bounds or "")


def print_repeat(result: RepeatResult, console: Console) -> None:
    view = View(result, console)
    view.headline(result.name)
    view.ran(result)
    view.findings(result.findings)
    if rate := result.failures_per_million:
        total = f"{result.dispatches:,}"
        view.lines("rate", [f"{with_interval(rate)} failures per million dispatches, of {total}"])
    speed = result.speed
    times = [key for key in speed if key.endswith("_us")]
    view.table(
        "speed", [(key.removesuffix("_us"), f"{with_interval(speed[key])} us") for key in times]
    )
    view.footer()
