"""Decodes the lines of PyTorch's NCCL watchdog: which collective a rank is stuck in."""

import re
from dataclasses import replace

from stress.triage.decode.ep_timeouts import MAX_RANKS
from stress.triage.decode.evidence import WatchdogLine
from stress.triage.decode.signatures.model import squeeze
from stress.triage.read.lines import LogLine

CUES = ("last enqueued NCCL work", "last enqueued work")

_RANK = re.compile(r"\[(?:pg(?:id)?(\d{1,6})(?:pgguid([^\]]{1,80}?))?)?rank(\d{1,5})\]")
_WORK = re.compile(
    r"worknccl\(seqnum=(\d{1,18}),optype=(\w{1,40}),(?:numelin=(\d{1,20}),numelout=(\d{1,20}),)?"
)
_ENQUEUED = re.compile(r"lastenqueued(?:nccl)?work:(-1|\d{1,18}),")


def parse(line: LogLine, file: str, number: int) -> WatchdogLine | None:
    if "ank" not in line.text:
        return None
    text = squeeze(line.text)
    work, enqueued = _WORK.search(text), _ENQUEUED.search(text)
    if work and "timeout:" not in text and "timingout" not in text:
        work = None
    ranks = list(_RANK.finditer(text)) if work or enqueued else []
    if not ranks:
        return None
    group_rank = int(ranks[-1][3])
    group = next((found[2] or found[1] for found in ranks if found[1]), None)
    rank = group_rank if line.rank is None else line.rank
    if max(rank, group_rank) >= MAX_RANKS:
        return None
    found = WatchdogLine(rank, group_rank, group, file, number)
    unique = any(found[2] for found in ranks)
    found = replace(found, is_global=line.rank is not None, unique_group=unique, worker=line.worker)
    if work:
        sizes = (int(work[3]), int(work[4])) if work[3] else None
        return replace(found, sequence=int(work[1]), operation=work[2].upper(), sizes=sizes)
    return replace(found, enqueued=int(enqueued[1]) if enqueued else None)


def identity(collective: WatchdogLine) -> tuple[object, ...]:
    """A key that is equal for lines that repeat each other."""
    where = (collective.file, collective.worker, collective.rank, collective.group_rank)
    return (*where, collective.group, collective.sequence is None)
