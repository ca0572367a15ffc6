"""Global ranks for vLLM's workers, whose TP index starts at 0 in each DP replica."""

from collections import defaultdict
from dataclasses import replace

from stress.deployment.settings import JobSettings
from stress.triage.decode.evidence import LogEvent, LogEvidence, TimeoutLine, WatchdogLine
from stress.triage.read.lines import VllmWorker


def rank_workers(evidence: LogEvidence) -> None:
    """Give each worker its global rank, or none where the logs do not show its replica."""
    job, events = evidence.job, evidence.events.values()
    if job.text("engine") == "vllm" and job.certain_ranks == (job.number("dp") or 0):
        for event in events:
            if event.rank is None and event.worker is None:
                event.rank = event.engine
    lines: list[LogEvent | TimeoutLine | WatchdogLine] = [*events, *evidence.timeouts.values()]
    lines += evidence.collectives.values()
    workers = {(line.file, line.worker) for line in lines if line.worker}
    later = any(worker.replica for _, worker in workers) or any(event.engine for event in events)
    if not (later or (job.number("dp") or 1) > 1 or any(map(any, job.replicas.values()))):
        return
    ranks = _ranks(workers, job)
    evidence.unplaced_workers = None in ranks.values()
    for event in events:
        if event.worker:
            event.rank = ranks[event.file, event.worker]
    for key, line in evidence.timeouts.items():
        if line.worker:
            evidence.timeouts[key] = replace(line, rank=ranks[line.file, line.worker])
    for key, call in evidence.collectives.items():
        if call.worker:
            rank = ranks[call.file, call.worker]
            placed = call.group_rank if rank is None else rank
            evidence.collectives[key] = replace(call, rank=placed, is_global=rank is not None)


def _ranks(
    workers: set[tuple[str, VllmWorker]], job: JobSettings
) -> dict[tuple[str, VllmWorker], int | None]:
    indices: dict[str, list[int]] = defaultdict(list)
    for file, worker in workers:
        indices[file].append(worker.tensor)
    # Two processes with one TP index show that a file holds more than its command's replica.
    launched = {
        file: next(iter(job.replicas[file]))
        for file, seen in indices.items()
        if len(job.replicas.get(file, ())) == 1 and len(seen) == len(set(seen))
    }
    size = job.number("tp") or (1 if job.number("dp") else 0)
    if job.ambiguous or (job.number("pp") or 1) > 1 or any(w.tensor >= size for _, w in workers):
        size = 0
    ranks: dict[tuple[str, VllmWorker], int | None] = {}
    for file, worker in workers:
        replica = launched.get(file) if worker.replica is None else worker.replica
        if replica is None or (replica and not size):
            ranks[file, worker] = None
        else:
            ranks[file, worker] = replica * size + worker.tensor
    return ranks
