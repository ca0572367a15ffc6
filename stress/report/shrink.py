"""What `shrink` took out of a scenario and what it had to leave, for a terminal."""

import json
from typing import Any

from rich.console import Console

from stress.report.series import View

_MAX_VALUE_CHARACTERS = 50


def print_shrink(document: dict[str, Any], console: Console) -> None:
    view = View(document, console)
    view.headline()
    view.ran()
    if changes := document["did_not_matter"]:
        view.lines("cut", ["what turned out not to matter:"])
        view.table("", [(one["key"], _change(one)) for one in changes])
    if document["needed"]:
        view.lines("needed", [f"the failure went with any cut to: {', '.join(document['needed'])}"])
    if document["flaky"]:
        view.lines(
            "flaky", ["the failure is a matter of chance: replay it with --repeat"], "yellow"
        )
    view.footer()
    if document["reproduced"]:
        view.lines("replay", [document["replay"]])


def _change(change: dict[str, Any]) -> str:
    words = _kinds if change["key"] == "faults" else _value
    return f"{words(change['from'])} -> {words(change['to'])}"


def _kinds(faults: list[dict[str, Any]]) -> str:
    return _value(", ".join(f"{one['kind']} at step {one['step']}" for one in faults) or None)


def _value(value: Any) -> str:
    text = "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."
