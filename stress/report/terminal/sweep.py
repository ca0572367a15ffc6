"""A sweep's arms side by side, for a terminal."""

from rich.console import Console

from stress.history.results.series import ArmResult, OptionEffect, SweepResult
from stress.report.terminal.series import View, with_interval


def print_sweep(result: SweepResult, console: Console) -> None:
    view = View(result, console)
    view.headline(result.name)
    view.ran(result)
    if any(arm.runs for arm in result.arms):
        view.table("arms", _arms(result.arms))
        view.lines("", [f"in brackets: {result.confidence:.0%} intervals"])
    view.table("effects", effects_in_words(result.effects))
    view.findings(result.findings)
    view.footer()


def times_shown(arms: list[ArmResult]) -> tuple[str, str]:
    """A server's runs count no dispatches."""
    has_server = not any(arm.dispatches for arm in arms)
    return ("first_token_us", "token_gap_us") if has_server else ("dispatch_us", "combine_us")


def _arms(arms: list[ArmResult]) -> list[list[str]]:
    keys = list(arms[0].settings)
    leaves = [key.rpartition(".")[2] for key in keys]
    names = leaves if len(set(leaves)) == len(keys) else keys
    times = times_shown(arms)
    rows = [[*names, "failed", "per million dispatches", *(t.replace("_", " ") for t in times)]]
    for arm in arms:
        figures = [arm.failures_per_million, *map(arm.speed.get, times)]
        failed = f"{arm.failed} of {arm.runs}"
        rows.append([*arm.settings.values(), failed, *map(with_interval, figures)])
    return rows


def effects_in_words(effects: list[OptionEffect]) -> list[tuple[str, str]]:
    changed: dict[str, list[str]] = {}
    for effect in effects:
        if effect.key is None:
            continue
        metrics = changed.setdefault(effect.key, [])
        if effect.significant:
            metrics.append(f"{effect.metric.replace('_us', ' time')} (p = {effect.p:.1g})")
    return [
        (key, f"changes {', '.join(metrics)}" if metrics else "none shown")
        for key, metrics in changed.items()
    ]
