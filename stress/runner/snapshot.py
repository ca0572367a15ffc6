"""Takes a snapshot of a job that epstress did not start, judges it and stores it."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import psutil

from stress.analysis.stacks import diagnose_stacks
from stress.analysis.stacks_findings import Motion
from stress.analysis.stacks_text import parse_stacks
from stress.errors import BadInput, CannotStart
from stress.history.results.snapshot import (
    STACKS_NAME,
    SnapshotResult,
    StoredGpu,
    StoredHost,
    StoredNic,
    StoredPosition,
)
from stress.history.store import Store
from stress.history.writer import VERDICT_NAME
from stress.kinds import Verdict
from stress.launch.snapshot import take_snapshots
from stress.launch.snapshot_host import HostSnapshot
from stress.runner.folder import new_run_id
from stress.triage.diagnose.diagnosis import triage

_VERDICTS = {
    Motion.MOVING: Verdict.PASS,
    Motion.IDLE: Verdict.PASS,
    Motion.STALLED: Verdict.FAIL,
    Motion.UNKNOWN: Verdict.INCONCLUSIVE,
}
_NO_RANKS = (
    "No rank was found. A rank is a vLLM worker or engine core, an SGLang scheduler, or a Python "
    "process with RANK in its environment. If the job is in a container, run this inside it, as "
    "the job's user or as root."
)


def snapshot(
    address: str | None, pids: Sequence[int], out: str, duration_s: float
) -> SnapshotResult:
    """Raises `BadInput`, or `CannotStart` if Ray cannot be reached."""
    if missing := [pid for pid in pids if not psutil.pid_exists(pid)]:
        raise BadInput(f"--pid {missing[0]}: there is no such process")
    run_id = new_run_id("snapshot")
    store = Store(out, run_id)
    try:
        hosts, silent = take_snapshots(address, pids, duration_s)
    except (BadInput, CannotStart, KeyboardInterrupt):
        store.discard()
        raise
    stacks = "".join(host.stacks for host in hosts)
    _put(store, STACKS_NAME, stacks)
    finding = diagnose_stacks(parse_stacks(stacks))
    diagnosis = triage(
        io.StringIO(stacks) if store.is_remote else Path(store.location, STACKS_NAME)
    )
    verdict, reason = _VERDICTS[finding.motion], finding.summary if hosts else _NO_RANKS
    if silent and verdict is Verdict.PASS:
        verdict, reason = Verdict.INCONCLUSIVE, f"Not every host answered. On the others: {reason}"
    result = SnapshotResult(
        **diagnosis.to_json(),
        type="snapshot",
        run_id=run_id,
        path=store.location,
        verdict=verdict,
        reason=reason,
        warnings=[
            *(f"{host} is left out: {why}" for host, why in silent.items()),
            *finding.caveats,
        ],
        motion=finding.motion.value,
        culprits=finding.culprits,
        difference=finding.reason and finding.reason.value,
        positions=[StoredPosition(**asdict(position)) for position in finding.positions],
        samples=finding.samples,
        duration_s=duration_s,
        hosts=[_stored(host) for host in hosts],
        silent_hosts=silent,
    )
    _put(store, VERDICT_NAME, json.dumps(result.as_json(), indent=2) + "\n")
    return result


def _put(store: Store, name: str, text: str) -> None:
    try:
        store.put(name, text.encode(errors="replace"))
    except OSError as error:
        raise BadInput(f"{store.location} cannot be written: {error.strerror or error}") from None


def _stored(host: HostSnapshot) -> StoredHost:
    gpus = [
        StoredGpu(
            index=pair[0].index,
            utilization_percent=[gpu.utilization_percent for gpu in pair],
            memory_used_bytes=[gpu.memory_used_bytes for gpu in pair],
            power_w=[gpu.power_w for gpu in pair],
        )
        for pair in zip(host.gpus_before, host.gpus_after, strict=False)
    ]
    nics = [StoredNic(nic=nic.nic, kind=nic.kind, counters=nic.counters) for nic in host.nics]
    return StoredHost(host=host.host, processes=len(host.processes), gpus=gpus, nics=nics)
