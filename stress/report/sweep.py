"""A sweep's arms side by side, for a terminal."""

from typing import Any

from rich.console import Console

from stress.report.series import View, with_interval


def print_sweep(document: dict[str, Any], console: Console) -> None:
    view = View(document, console)
    view.headline()
    view.ran()
    if any(arm["runs"] for arm in document["arms"]):
        view.table("arms", _arms(document["arms"]))
        view.lines("", [f"in brackets: {document['confidence']:.0%} intervals"])
    view.table("effects", _effects(document["effects"]))
    view.findings()
    view.footer()


def _arms(arms: list[dict[str, Any]]) -> list[list[str]]:
    keys = list(arms[0]["settings"])
    leaves = [key.rpartition(".")[2] for key in keys]
    names = leaves if len(set(leaves)) == len(keys) else keys
    rows = [[*names, "failed", "per million dispatches", "dispatch us", "combine us"]]
    for arm in arms:
        figures = [
            arm["failures_per_million"],
            *map(arm["speed"].get, ("dispatch_us", "combine_us")),
        ]
        failed = f"{arm['failed']} of {arm['runs']}"
        rows.append([*arm["settings"].values(), failed, *map(with_interval, figures)])
    return rows


def _effects(effects: list[dict[str, Any]]) -> list[tuple[str, str]]:
    changed: dict[str, list[str]] = {}
    for effect in (one for one in effects if one["key"] is not None):
        metrics = changed.setdefault(effect["key"], [])
        if effect["significant"]:
            metrics.append(f"{effect['metric'].replace('_us', ' time')} (p = {effect['p']:.1g})")
    return [
        (key, f"changes {', '.join(metrics)}" if metrics else "none shown")
        for key, metrics in changed.items()
    ]
