"""Small run folders, made up, and the one that the first release wrote."""

import json
from datetime import datetime, timezone
from pathlib import Path

from stress.history.parquet import encode
from stress.history.records import TABLES, FailureRow, FaultRow, RankRow, RunRow
from stress.history.store import Store

# Written by epstress 0.1.0 and never edited: rank 3 of 4 freezes in step 4, and nothing expects it.
FORMAT_1 = Path(__file__).parent / "format-1"


def write_run(
    out,
    run_id,
    *,
    hosts=("a", "b", "c"),
    failure=None,
    culprit=(None, []),
    injected=False,
    torch="2.8",
    rows=(),
    **document,
):
    """A run with one rank on each of `hosts`."""
    verdict = "fail" if failure else "pass"
    common = {"verdict": verdict, "reason": "made up", "outcome": "failed" if failure else "clean"}
    run = RunRow(
        **common,
        **dict.fromkeys(("nodes", "ranks", "hosts"), len(hosts)),
        **dict.fromkeys(("gpus", "seed", "steps_completed", "duration_s"), 0),
        name="made-up",
        started_at=datetime(2026, 1, 2, 3, 4, 5, tzinfo=timezone.utc),
        backend="gloo",
        transport="tcp",
        shared_gpus=False,
        failure_kind=failure,
        culprit_kind=culprit[0],
        culprit_nodes=culprit[1],
        epstress_version="0",
    )
    rows = [run, *rows]
    for at, host in enumerate(hosts):
        rows.append(RankRow(rank=at, node=at, local_rank=0, host=host, versions={"torch": torch}))
    if failure:
        rows.append(FailureRow(kind=failure, message="seen", first=True, source="watchdog"))
    if injected:
        rows.append(FaultRow(fault=0, kind="freeze", event="fired", time_s=0.0))
    store = Store(str(out), run_id)
    for table in TABLES:
        own = [row for row in rows if type(row) is table]
        store.put(f"{table.table}/part-000000.parquet", encode(table, run_id, own))
    document = {"format": 1, "run_id": run_id, **common, "slow_links": [], **document}
    store.put("verdict.json", json.dumps(document).encode())
    return store
