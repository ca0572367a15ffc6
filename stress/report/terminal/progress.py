"""Shows a run as it goes: one live line on a terminal, and plain lines elsewhere."""

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stress.analysis.wording import counted
from stress.runner.run import Progress
from stress.scenario.document import printable
from stress.scenario.schema import Scenario

# Plain lines come less often as a run goes on, so that a day's log stays short.
_FIRST_INTERVAL_S, _LAST_INTERVAL_S = 5.0, 60.0


class ProgressView:
    def __init__(self, scenario: Scenario, console: Console) -> None:
        self._workload = scenario.workload
        self._has_server = scenario.server is not None
        self._console = console
        self._live = None
        if console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(console=console, transient=True, redirect_stdout=False)
        self._activity = ""
        self._warned = 0
        self._printed_s = 0.0
        self._running_since_s: float | None = None

    def __enter__(self) -> "ProgressView":
        if self._live is not None:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live is not None:
            self._live.stop()

    def __call__(self, progress: Progress) -> None:
        for warning in progress.warnings[self._warned :]:
            self._console.print(Text(f"warning: {printable(warning)}", "yellow"), soft_wrap=True)
        self._warned = len(progress.warnings)
        if self._running_since_s is None and progress.is_running:
            self._running_since_s = progress.elapsed_s
        interval_s = min(_LAST_INTERVAL_S, max(_FIRST_INTERVAL_S, progress.elapsed_s / 10))
        if self._live is not None:
            self._live.update(self._bar(progress))
        elif (
            progress.activity != self._activity or progress.elapsed_s - self._printed_s > interval_s
        ):
            self._activity, self._printed_s = progress.activity, progress.elapsed_s
            self._console.print(Text(self._line(progress)), soft_wrap=True)

    def _line(self, progress: Progress) -> str:
        line = f"[{progress.elapsed_s:6.1f} s] {progress.activity}"
        if not progress.is_running:
            return line
        if self._has_server:
            return f"{line}, {counted(progress.steps, 'request')} ended"
        total = self._workload.steps
        return f"{line}, step {progress.steps:,}" + (f" of {total:,}" if total else "")

    def _bar(self, progress: Progress) -> Table:
        total, done = float(self._workload.steps or 0), float(progress.steps)
        if self._workload.duration is not None:
            total = self._workload.duration
            done = progress.elapsed_s - (self._running_since_s or progress.elapsed_s)
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total, done, width=24, pulse=not progress.is_running)
        row.add_row(bar, Text(self._line(progress)))
        return row
