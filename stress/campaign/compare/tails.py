"""Reads the 99th percentile of a run's calls from its `phases` table."""

from dataclasses import replace

import pyarrow.dataset as ds

from stress.analysis.percentiles import MIN_CALLS, CallTimes
from stress.analysis.trials import CALL_TAILS, HOST_TAIL, Trial
from stress.campaign.compare.sides import ComparedRun

_METRICS = (*CALL_TAILS, HOST_TAIL)
_COLUMNS = ("count", "p50_s", "p99_s", "max_s")
_PARTS_AT_ONCE = 64


def with_tails(run: ComparedRun) -> Trial:
    """The run's trial, with a 99th percentile among its speeds where it made enough calls."""
    trial, folder = run.trial, run.folder
    if not trial.speed or trial.dispatches < MIN_CALLS:
        return trial
    times = {metric.partition("_")[0]: CallTimes() for metric in _METRICS}
    wanted = (ds.field("detail") == "summary") & ds.field("phase").isin(list(times))
    parts = folder.parts("phases")
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        some = parts[start : start + _PARTS_AT_ONCE]
        table = folder.table("phases", ["phase", *_COLUMNS], wanted, some)
        for phase, calls in times.items():
            rows = table.filter(ds.field("phase") == phase)
            calls.add(*(rows[name].to_numpy().astype(float) for name in _COLUMNS))
    tails = {
        metric: calls.p99_s() * 1e6
        for metric, calls in zip(_METRICS, times.values(), strict=True)
        if calls.calls >= MIN_CALLS
    }
    return replace(trial, speed={**trial.speed, **tails})
