"""What `shrink` took out of a scenario and what it had to leave, for a terminal."""

import json
from typing import Any

from rich.console import Console

from stress.history.results.series import SettingChange, ShrinkResult
from stress.report.terminal.series import View

_MAX_VALUE_CHARACTERS = 50


def print_shrink(result: ShrinkResult, console: Console) -> None:
    view = View(result, console)
    view.headline(result.name)
    view.ran(result)
    if changes := result.did_not_matter:
        view.lines("cut", ["what turned out not to matter:"])
        view.table("", [(one.key, " -> ".join(before_and_after(one))) for one in changes])
    if result.needed:
        view.lines(
            "needed", [f"the failure goes away if any of these is cut: {', '.join(result.needed)}"]
        )
    if result.flaky:
        view.lines(
            "flaky", ["the failure does not come every time: replay it with --repeat"], "yellow"
        )
    view.footer()
    if result.reproduced:
        view.lines("replay", [result.replay])


def before_and_after(change: SettingChange) -> tuple[str, str]:
    words = _kinds if change.key == "faults" else _value
    return words(change.before), words(change.after)


def _kinds(faults: list[dict[str, Any]]) -> str:
    times = (one.get("at", f"step {one['step']}") for one in faults)
    said = (f"{one['kind']} at {time}" for one, time in zip(faults, times, strict=True))
    return _value(", ".join(said) or None)


def _value(value: Any) -> str:
    text = "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."
