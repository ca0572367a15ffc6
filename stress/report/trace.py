"""A run in the Trace Event Format, which Perfetto opens: a process is a node, a thread a rank."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from stress.report.view.calls import Call, calls_by_rank
from stress.report.view.run import RunView
from stress.report.view.waiting import Waiting

Event = dict[str, Any]

# A rank's calls can overlap without nesting, which one thread cannot show.
_LANES = 8
# Perfetto takes 0 for the idle task.
_DRIVER, _FIRST_NODE = 1, 2


def trace_text(run: RunView) -> Iterator[str]:
    about = {
        key: getattr(run.result, key) for key in ("run_id", "verdict", "reason", "shared_gpus")
    }
    about["slowest_calls_left_out"] = run.phases.slowest_left_out
    yield '{"displayTimeUnit": "ns", "traceEvents": [\n'
    for index, event in enumerate(_events(run)):
        yield (",\n" if index else "") + json.dumps(event, separators=(",", ":"))
    # Only now has every table been read.
    about["damaged_parts"] = run.folder.damage
    yield f'\n], "metadata": {json.dumps(about)}}}\n'


def _events(run: RunView) -> Iterator[Event]:
    shared = " (shared GPU: not the hardware's times)" if run.result.shared_gpus else ""
    yield from _named("process", f"driver{shared}", 0, {"pid": _DRIVER})
    for node in range(run.nodes):
        name = " ".join(filter(None, (f"node {node}", run.host_of(node))))
        yield from _named("process", name + shared, node + 1, {"pid": _FIRST_NODE + node})
    phases, waiting = run.phases, Waiting(run)
    kept = calls_by_rank(pa.concat_tables([phases.first, phases.slowest, phases.last]), run.ranks)
    for rank, calls in enumerate(kept):
        yield from _calls(run, rank, calls, waiting.went_on(rank))
    yield from _counters(run)
    for row in run.faults:
        yield _instant(run, f"injected {row['kind']} {row['event']}", "fault", row)
    for row in run.observations:
        if row["time_s"] is not None:
            yield _instant(
                run, f"{'first cause: ' * bool(row['first'])}{row['kind']}", "failure", row
            )


def _named(what: str, name: str, index: int, track: Event) -> Iterator[Event]:
    yield {"ph": "M", "name": f"{what}_name", **track, "args": {"name": name}}
    yield {"ph": "M", "name": f"{what}_sort_index", **track, "args": {"sort_index": index}}


def _track(run: RunView, rank: int, lane: int = 0) -> Event:
    """No thread has the number of a process."""
    first_thread = _FIRST_NODE + run.nodes
    return {"pid": _FIRST_NODE + run.node_of(rank), "tid": first_thread + rank * _LANES + lane}


def _us(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _calls(run: RunView, rank: int, calls: list[Call], went_on: bool) -> Iterator[Event]:
    role = f" ({run.roles[rank]})" if rank in run.roles else ""
    free_s = [-np.inf]
    for call in calls:
        end_s = call.exit_s
        if end_s is None:
            end_s = call.enter_s if went_on else max(call.enter_s, run.failed_s or 0.0)
        lane = next((at for at, time_s in enumerate(free_s) if time_s <= call.enter_s), len(free_s))
        lane = min(lane, _LANES - 1)
        free_s[lane : lane + 1] = [end_s]
        unended = " (end not recorded)" if went_on or not run.failure else " (unfinished)"
        fields = {name: getattr(call, name) for name in ("step", "layer", "microbatch", "rows")}
        yield {
            "ph": "X",
            "name": call.phase + unended * (call.exit_s is None),
            "cat": "call",
            **_track(run, rank, lane),
            "ts": _us(call.enter_s),
            "dur": _us(end_s - call.enter_s),
            "args": {name: value for name, value in fields.items() if value is not None},
        }
    for lane in range(len(free_s)):
        name = f"rank {rank}{role}" + (", overlapping" if lane else "")
        yield from _named("thread", name, rank * _LANES + lane, _track(run, rank, lane))


def _counters(run: RunView) -> Iterator[Event]:
    """Counter tracks for the calls that were only summarised: each node's slowest rank."""
    windows = run.phases.windows
    starts_s = windows.times_s - windows.width_s / 2
    for phase in windows.phases:
        series = {"p50": windows.mean("p50_s", phase), "max": windows.longest_s(phase)}
        for name, values_s in series.items():
            by_node = np.fmax.reduce(values_s.reshape(run.nodes, run.ranks_per_node, -1), axis=1)
            for node, column in np.argwhere(np.isfinite(by_node)).tolist():
                yield {
                    "ph": "C",
                    "name": f"{phase} {name}",
                    "pid": _FIRST_NODE + node,
                    "ts": _us(float(starts_s[column])),
                    "args": {"us": _us(float(by_node[node, column]))},
                }


def _instant(run: RunView, name: str, category: str, row: dict[str, Any]) -> Event:
    on_a_rank = row["rank"] is not None and 0 <= row["rank"] < run.ranks
    track = _track(run, row["rank"]) if on_a_rank else {"pid": _DRIVER, "tid": _DRIVER}
    said = {key: value for key, value in row.items() if value not in (None, [])}
    return {"ph": "i", "s": "t", "name": name, "cat": category, **track} | {
        "ts": _us(row["time_s"]),
        "args": {key: said[key] for key in said if key not in ("run_id", "format", "time_s")},
    }
