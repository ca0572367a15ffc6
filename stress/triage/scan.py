"""One pass over the logs, which turns the lines that say something into `Evidence`."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

from stress.kinds import FailureKind
from stress.triage import deepep, exceptions, job, nccl, nearby, watchdog
from stress.triage.evidence import (
    MAX_EVENTS,
    MAX_MESSAGE_CHARS,
    MAX_TIMEOUTS,
    Event,
    Evidence,
    Sighting,
)
from stress.triage.frames import Traceback, exception_after, phase_of, traceback_before
from stress.triage.lines import Line, printable
from stress.triage.outcome import with_outcome
from stress.triage.pages import Cues, Page, pages
from stress.triage.prose import Voice, voice
from stress.triage.repeats import Repeats, shape_of
from stress.triage.signatures import SIGNATURES, Role, Signature, match_cue, squeeze
from stress.triage.sources import Source, Unreadable

# Under this layout, lines that could decode differently under any other do so too.
_WIDEST = deepep.Layout(scale_up=64, ranks=deepep.MAX_RANKS, hybrid=True)
_VAGUE = (Role.AFTERMATH, Role.PEER_LOST, Role.FRAMED, Role.WARNING)
T = TypeVar("T")
_KERNEL_TIMEOUT = next(known for known in SIGNATURES if known.name == "ep_kernel_timeout")


@cache
def _cues() -> Cues:
    known = (cue for signature in SIGNATURES for cue in signature.cues)
    return Cues((*known, *exceptions.CUES, *job.CUES, *watchdog.CUES, nccl.LAST_ERROR))


def scan(sources: Iterable[Source]) -> Evidence:
    """Raises `BadInput` for a file that was named and gave nothing, or if all of them did."""
    evidence = Evidence()
    for source in sources:
        scanner = _Scanner(evidence, printable(source.name))
        for page in pages(_blocks(source, evidence), _cues()):
            scanner.read(page)
    if not evidence.files:
        raise Unreadable("\n".join(evidence.unread[:10]))
    return evidence


def _blocks(source: Source, evidence: Evidence) -> Iterator[bytes]:
    size_before = evidence.size_bytes
    try:
        for block in source.blocks():
            evidence.size_bytes += len(block)
            evidence.folded_by_ray = evidence.folded_by_ray or b"x across cluster]" in block
            yield block
    except Unreadable as error:
        got_nothing = evidence.size_bytes == size_before
        if got_nothing and source.named:
            raise
        evidence.unread.append(str(error))
        if got_nothing:
            return
    evidence.files.append(printable(source.name))


class _Scanner:
    def __init__(self, evidence: Evidence, file: str) -> None:
        self._evidence, self._file = evidence, file
        self._repeats, self._timeline = Repeats(), nearby.Timeline()

    def read(self, page: Page) -> None:
        done = -1
        for first, last in page.hits(_cues()):
            if last <= done:
                continue
            shape = shape_of(b"".join(page.raw[first : last + 1]))
            if not self._repeats.count(shape):
                start, stop = page.unwrapped(first, last)
                start = max(start, min(done + 1, first))
                event, done = self._read_span(page, start, first, last, stop)
                # What makes a wrapped line differ from the others may be in its second half.
                if stop == last:
                    self._repeats.note(shape, event)

    def _read_span(
        self, page: Page, start: int, first: int, last: int, stop: int
    ) -> tuple[Event | None, int]:
        """Read the message whose cue is in lines `first` to `last`. Also give its last line."""
        alone, whole = page.joined(first, last), page.joined(start, stop)
        self._evidence.job.read(page, first, alone, self._file)
        if collective := watchdog.parse(whole, self._file, page.numbers[first]):
            self._keep(self._evidence.collectives, watchdog.identity(collective), collective)
        if nccl.LAST_ERROR in alone.text and (warning := nccl.last_warning(page, first)):
            at, signature = warning
            return self._read_message(page, at, at, page[at], signature, ""), max(at, last)
        found = match_cue(whole.text)
        if found and (start, stop) != (first, last) and found[1] not in squeeze(alone.text):
            # That the lines are one is a guess, so another line's message must not replace ours.
            own = match_cue(alone.text)
            if own and own[0].kind is not FailureKind.UNKNOWN and own[0].role not in _VAGUE:
                found, whole, start, stop = own, alone, first, last
        timeouts = list(deepep.parse(whole.text))
        self._note_timeouts(page, first, whole, timeouts)
        if found is None:
            return self._read_exception(page, start, whole), last
        if found[0] is not _KERNEL_TIMEOUT and any(timeout.fields for timeout in timeouts):
            self._read_message(page, start, first, whole, _KERNEL_TIMEOUT, "deepep")
        return self._read_message(page, start, first, whole, *found), stop

    def _read_exception(self, page: Page, index: int, line: Line) -> Event | None:
        if "Traceback (most" in line.body:
            # An exception with no message has no cue of its own.
            end = exception_after(page, index)
            if end is None and (signature := exceptions.cut_off(page, index)):
                return self._record(page, index, line, signature, Traceback(), False, 0)
            if end is None or _cues().occur_in(page.raw[end]):
                return None
            index, line = end, page[end]
        plain = exceptions.is_exception(line)
        exception = line if plain else exceptions.behind_a_prefix(line)
        if line.quiet:
            return None
        if exception is None:
            return self._read_quotation(page, index, line)
        traceback = traceback_before(page, index, line.writer)
        signature = exceptions.classify(exception, traceback)
        if signature is None:
            return None
        if not (plain or traceback.frames):
            return self._read_quotation(page, index, line)
        mentioned = voice(line, len(line.text) - len(line.body)) is not Voice.PRINTED
        line = exceptions.with_statement(line, signature, traceback)
        return self._record(page, index, line, signature, traceback, mentioned, 0)

    def _read_quotation(self, page: Page, index: int, line: Line) -> Event | None:
        at = exceptions.quoted_at(line)
        if at is None or voice(line, at) is Voice.IRRELEVANT:
            return None
        return self._record(page, index, line, exceptions.STRAY, Traceback(), True, at)

    def _read_message(
        self, page: Page, start: int, index: int, line: Line, signature: Signature, cue: str
    ) -> Event | None:
        at = _position(cue, line.text)
        heard = voice(line, at)
        if heard is Voice.IRRELEVANT:
            return None
        traceback, context = Traceback(), line
        if (head := nccl.exception_above(page, index)) is not None:
            traceback = traceback_before(page, head, page[head].writer)
            context = nccl.as_one(page[head], line)
        elif exceptions.is_exception(exceptions.behind_a_prefix(line) or line):
            traceback = traceback_before(page, start, line.writer)
        if traceback.ignored and signature.kind is FailureKind.UNKNOWN:
            return None
        signature = exceptions.in_context(signature, context, traceback)
        return self._record(page, index, line, signature, traceback, heard is Voice.MENTIONED, at)

    def _record(
        self,
        page: Page,
        index: int,
        line: Line,
        signature: Signature,
        traceback: Traceback,
        mentioned: bool,
        cue_at: int,
    ) -> Event | None:
        signature = with_outcome(signature, page, index, line, bool(traceback.frames))
        # SGLang puts its prefix on the first line of a traceback alone.
        author = traceback.header if traceback.header and line.rank is None else line
        rank = author.rank
        if rank is None and signature.name == "ep_host_timeout":
            rank = nearby.global_rank_before(page, index, line)
        if signature.role is Role.DEATH:
            rank = nearby.root_cause_rank(page, index, rank)
        timeouts = deepep.parse(line.text) if signature is _KERNEL_TIMEOUT else iter(())
        timeout = next(timeouts, None)
        printed = timeout.phase if timeout else signature.phase
        if timeout:
            # A kernel's `printf` has no prefix of its own: this one may be another rank's.
            wait = timeout.decode(deepep.Layout())
            known = not wait.node_local and "scaleup" not in dict(timeout.fields)
            printer = wait.printer if known else None
            if printer is not None and (rank is None or rank < printer or (rank - printer) % 8):
                rank = printer
        # Each mention is kept, since any of them may be the one that names the phase.
        sentence = page.numbers[index] if mentioned else None
        bare = not (line.logged or traceback.frames)
        what = (signature.name, signature.kind, signature.role)
        key = (self._file, *what, author.writer, rank, sentence, bare)
        if event := self._evidence.events.get(key):
            event.count += 1
            if event.dump or signature.kind is not FailureKind.TMA_DESCRIPTOR:
                return event
        dump = nearby.dump(page, index) if signature.kind is FailureKind.TMA_DESCRIPTOR else ()
        if event:
            event.dump = dump
            return event
        if len(self._evidence.events) >= MAX_EVENTS and not self._is_news(signature, mentioned):
            self._evidence.overflowed = True
            return None
        event = Event(
            signature, self._file, page.numbers[index], _excerpt(line, cue_at), printed, rank
        )
        event.engine, event.writer, event.dump = author.engine, author.writer, dump
        event.stamp, event.mentioned, event.bare = line.stamp or author.stamp, mentioned, bare
        event.quiet, event.place = line.quiet, author.place
        event.worker = author.worker if rank == author.rank else None
        if signature.role is not Role.HINT:
            event.phase = phase_of(page, index, line, traceback.frames, printed)
        self._evidence.events[key] = event
        self._evidence.signatures.add((signature.name, mentioned))
        return event

    def _is_news(self, signature: Signature, mentioned: bool) -> bool:
        return (signature.name, mentioned) not in self._evidence.signatures

    def _note_timeouts(
        self, page: Page, index: int, line: Line, timeouts: list[deepep.Timeout]
    ) -> None:
        for timeout in timeouts:
            where = (self._file, line.place, line.rank, line.worker)
            key = (timeout.head, timeout.decode(_WIDEST), *where)
            if timeout.fields and key not in self._evidence.timeouts:
                at = (self._file, page.numbers[index], line.place, line.rank, line.worker)
                sighting = Sighting(timeout, *at, self._timeline.moment(page, index))
                self._keep(self._evidence.timeouts, key, sighting)

    def _keep(self, table: dict[tuple[object, ...], T], key: tuple[object, ...], value: T) -> None:
        if len(table) < MAX_TIMEOUTS:
            table.setdefault(key, value)
        elif key not in table:
            self._evidence.overflowed = True


def _position(cue: str, text: str) -> int:
    found = _spaced(cue).search(text)
    return found.start() if found else 0


@cache
def _spaced(cue: str) -> re.Pattern[str]:
    return re.compile(r"\s{0,20}".join(map(re.escape, cue)), re.IGNORECASE)


def _excerpt(line: Line, cue_at: int) -> str:
    start = min(len(line.text) - len(line.body), cue_at or len(line.text))
    # A bracket before the cue, such as NCCL's `[Rank 3]` or Gloo's file, is part of the message.
    start = max(start, cue_at - MAX_MESSAGE_CHARS // 2)
    return printable(line.text[start : start + MAX_MESSAGE_CHARS].strip())[:MAX_MESSAGE_CHARS]
