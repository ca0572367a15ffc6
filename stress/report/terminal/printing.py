"""Prints any result in the layout of the command that made it."""

from rich.console import Console

from stress.history.results.base import CommandResult
from stress.history.results.compare import CompareResult
from stress.history.results.isolate import IsolateResult
from stress.history.results.run import RunResult
from stress.history.results.series import RepeatResult, ShrinkResult, SweepResult
from stress.history.results.snapshot import SnapshotResult
from stress.history.results.soak import SoakResult
from stress.report.terminal.compare import print_comparison
from stress.report.terminal.isolate import print_isolate
from stress.report.terminal.run import print_summary
from stress.report.terminal.series import View, print_repeat
from stress.report.terminal.shrink import print_shrink
from stress.report.terminal.snapshot import print_snapshot
from stress.report.terminal.soak import print_soak
from stress.report.terminal.sweep import print_sweep


def print_result(result: CommandResult, console: Console) -> None:
    match result:
        case RunResult():
            print_summary(result, console)
        case SoakResult():
            print_soak(result, console)
        case RepeatResult():
            print_repeat(result, console)
        case SweepResult():
            print_sweep(result, console)
        case ShrinkResult():
            print_shrink(result, console)
        case IsolateResult():
            print_isolate(result, console)
        case SnapshotResult():
            print_snapshot(result, console)
        case CompareResult():
            print_comparison(result, console)
        case _:
            # A later release has added this type of result.
            view = View(result, console)
            view.headline(getattr(result, "name", None))
            view.footer()
