"""Writes a diagnosis as a `failures` table, like the one that a run stores."""

import secrets
from collections import defaultdict
from datetime import datetime, timezone

from stress.errors import BadInput
from stress.history.parquet import encode
from stress.history.records import FailureRow
from stress.history.store import Store
from stress.kinds import FailureKind
from stress.triage.diagnose.findings import Diagnosis


def write_failures(diagnosis: Diagnosis, out: str, run_id: str | None) -> str:
    """Write `<out>/<run_id>/failures/`, and give the run's folder. Raises `BadInput`."""
    now = datetime.now(timezone.utc)
    run_id = run_id or f"triage-{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    data = encode(FailureRow, run_id, _rows(diagnosis))
    store = Store(out, run_id)
    try:
        store.put(f"{FailureRow.table}/part-000000.parquet", data)
    except OSError as error:
        raise BadInput(f"--out {out}: cannot be written: {error.strerror}") from None
    return store.location


def _rows(diagnosis: Diagnosis) -> list[FailureRow]:
    awaited: dict[int | None, set[int]] = defaultdict(set)
    for edge in diagnosis.waits:
        if not edge.node_local:
            awaited[edge.rank].add(edge.awaited)
    return [
        FailureRow(
            rank=seen.rank,
            kind=seen.kind,
            phase=seen.phase,
            message=seen.message,
            first=seen.relation == "first",
            source="log",
            awaited=sorted(awaited[seen.rank]) if seen.kind is FailureKind.EP_TIMEOUT else [],
            file=seen.file,
            line=seen.line,
        )
        for seen in diagnosis.evidence
        if seen.relation not in ("hint", "mention")
    ]
