"""The tables of a run's page: what was seen, and on what."""

import re
from collections import defaultdict
from typing import Any

from stress.analysis.wording import numbered
from stress.history.reader import Folder
from stress.report.view.run import RunView
from stress.scenario.loading import RESOLVED_NAME

MAX_OBSERVATIONS, MAX_LOGS, LOG_LINES, MAX_VALUES = 40, 3, 40, 4
_MAX_SCENARIO_CHARACTERS = 20_000
_SHOWN = ("failures", "faults", "phases", "ranks", "traffic")
# A page gets passed around, so it leaves out the variables that have no bearing on the exchange.
EXCHANGE_VARIABLE = re.compile(
    r"(NCCL|NVSHMEM|EP|DEEPEP|DEEP_EP|CUDA|GLOO|VLLM|SGLANG|TORCH|PYTORCH|UCX|FI|MLX5)_"
)


def observations(run: RunView) -> dict[str, Any]:
    """Those that differ only in their numbers are one line, in the words of the earliest."""
    alike = defaultdict(list)
    for row in run.observations:
        shape = re.sub(r"\d+", "", row["message"] or "")
        alike[row["first"], row["kind"], row["source"], row["phase"], shape].append(row)
    lines = []
    for rows in list(alike.values())[:MAX_OBSERVATIONS]:
        ranks = [row["rank"] for row in rows if row["rank"] is not None]
        by = numbered("rank", ranks) if ranks else "the driver"
        lines.append(rows[0] | {"by": by, "more": len(rows) - 1})
    return {"lines": lines, "left_out": len(alike) - len(lines)}


def logs(run: RunView) -> list[tuple[str, str]]:
    """The ends of the logs of the ranks that were named, and of the first to see it fail."""
    ranks = [*list(run.roles)[: MAX_LOGS - 1], *([] if run.observer is None else [run.observer])]
    names = {
        f"rank-{r}": f"rank {r} ({run.roles.get(r, 'first to see the failure')})" for r in ranks
    }
    if run.result.server is not None:
        names = {f"node-{node}": f"node {node}" for node in (*map(run.node_of, ranks), 0)}
    found = []
    for name, whose in names.items():
        text = (run.folder.read(f"logs/{name}.log") or b"").decode(errors="replace")
        if lines := text.splitlines()[-LOG_LINES:]:
            found.append((whose, "\n".join(line[:1000] for line in lines)))
    return found


def scenario_text(folder: Folder) -> str:
    text = (folder.read(RESOLVED_NAME) or b"").decode(errors="replace")
    return text if len(text) <= _MAX_SCENARIO_CHARACTERS else f"{text[:_MAX_SCENARIO_CHARACTERS]}…"


def environment(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each fact with its values, commonest first, and the ranks that have each."""
    facts: dict[str, dict[int, str]] = defaultdict(dict)
    # A rank that never started has said nothing, which is no difference.
    started = [row for row in rows if row["versions"]]
    for row in started:
        own = {"GPU": row["gpu_name"], **dict(row["versions"])}
        own["libraries"] = "\n".join(row["libraries"] or ())
        own |= {
            name: value for name, value in sorted(row["env"] or ()) if EXCHANGE_VARIABLE.match(name)
        }
        for name, value in own.items():
            if value:
                facts[name][row["rank"]] = value
    found = []
    for name, values in facts.items():
        holders = defaultdict(list)
        for row in started:
            holders[values.get(row["rank"], "not set")].append(row["rank"])
        ranked = sorted(holders.items(), key=lambda item: -len(item[1]))
        shown = [(value, numbered("rank", ranks)) for value, ranks in ranked[:MAX_VALUES]]
        found.append({"name": name, "shown": shown, "more": len(ranked) - len(shown)})
    return sorted(found, key=lambda fact: len(fact["shown"]) == 1)


def gaps(run: RunView, rows: list[dict[str, Any]]) -> list[str]:
    """What a reader must know before trusting the charts."""
    notes = []
    if run.result.outcome == "interrupted":
        notes.append(
            "The run was cut short, or is still going. Its last seconds may be missing below."
        )
    # A table with no rows has a part too.
    if lost := [name for name in _SHOWN if not run.folder.parts(name)]:
        notes.append(f"The folder has lost these tables, so the page has gaps: {', '.join(lost)}.")
    if run.result.shared_gpus:
        notes.append("Ranks shared a GPU in turns: no time on this page describes the hardware.")
    if overrun := [row["rank"] for row in rows if row["marker_overruns"]]:
        notes.append(f"Some calls of {numbered('rank', overrun)} were overwritten unread.")
    return notes


def clock_error_s(rows: list[dict[str, Any]]) -> float:
    """The bound on comparing two ranks' times. Ranks on one host read one clock."""
    if not any(row["clock_offset_s"] for row in rows):
        return 0.0
    return float(2 * max(row["clock_error_s"] or 0.0 for row in rows))
