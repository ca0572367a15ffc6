"""One pass over the logs, which collects every known message as `LogEvidence`."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

from stress.deployment import settings
from stress.deployment.launch_command import command_at
from stress.kinds import FailureKind
from stress.triage.decode import (
    ep_timeouts,
    exceptions,
    log_end,
    nccl_errors,
    nccl_watchdog,
    stack_dumps,
    surrounding_lines,
    symptoms,
    versions,
)
from stress.triage.decode.evidence import (
    MAX_EVENTS,
    MAX_MESSAGE_CHARS,
    MAX_TIMEOUTS,
    CutTraceback,
    LogEvent,
    LogEvidence,
    TimeoutLine,
)
from stress.triage.decode.matching import SIGNATURES, match_cue
from stress.triage.decode.mentions import Occurrence, occurrence, quotes_a_timeout
from stress.triage.decode.recovery import weaken_if_recovered
from stress.triage.decode.repeated_waits import RepeatedWaits
from stress.triage.decode.repeats import Repeats, fingerprint
from stress.triage.decode.signatures.expert_parallel import KERNEL_TIMEOUT
from stress.triage.decode.signatures.model import LogSignature, squeeze
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.decode.tracebacks import (
    Traceback,
    cut_phase,
    exception_after,
    last_milestone,
    phase_of,
    starts_in_a_traceback,
    traceback_before,
    traceback_follows,
)
from stress.triage.read.line_windows import (
    Cues,
    LogWindow,
    PlainBlock,
    first_lines,
    last_lines,
    line_windows,
)
from stress.triage.read.lines import LogLine, printable
from stress.triage.read.sources import LogSource, Unreadable

# Two lines that decode alike under this layout do so under every layout, so one can be dropped.
_WIDEST = ep_timeouts.GroupLayout(
    scale_up=64, ranks=ep_timeouts.MAX_RANKS, hybrid=True, direct=True
)
_VAGUE = (Role.AFTERMATH, Role.PEER_LOST, Role.FRAMED, Role.WARNING)
_UCCL_STARTS = "Registered proxies for device"
_MAX_CUTS = 1024
_FIRST_LINES = 600  # in which a traceback that the file starts in would end
T = TypeVar("T")
_KERNEL_TIMEOUT = next(known for known in SIGNATURES if known.name == KERNEL_TIMEOUT)


@cache
def _cues() -> Cues:
    known = (cue for signature in SIGNATURES for cue in signature.cues)
    readers = (*exceptions.CUES, *settings.CUES, *nccl_watchdog.CUES, *versions.CUES)
    return Cues((*known, *readers, *stack_dumps.CUES, nccl_errors.LAST_ERROR, _UCCL_STARTS))


def scan(sources: Iterable[LogSource]) -> LogEvidence:
    """Raises `BadInput` if a file that the user named cannot be read, or if no file can."""
    evidence = LogEvidence()
    for source in sources:
        scanner = _Scanner(evidence, printable(source.name))
        scanner.read(_blocks(source, evidence), may_be_a_report=source.named)
    if not evidence.files:
        raise Unreadable("\n".join(evidence.unread[:10]))
    return evidence


def _blocks(source: LogSource, evidence: LogEvidence) -> Iterator[bytes]:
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
        evidence.truncated = True
    evidence.files.append(printable(source.name))


class _Scanner:
    def __init__(self, evidence: LogEvidence, file: str) -> None:
        self._evidence, self._file = evidence, file
        self._waits, self._dumps = RepeatedWaits(), stack_dumps.StackDumps()
        self._repeats, self._timeline = Repeats(), surrounding_lines.TimeoutTimeline()
        self._has_a_cause = False

    def read(self, blocks: Iterable[bytes], may_be_a_report: bool) -> None:
        part, symptom = None, None
        for part in line_windows(blocks, _cues()):
            if isinstance(part, PlainBlock):
                self._waits.read(part.data)
            else:
                self._read_window(part)
            if may_be_a_report and not self._has_a_cause:
                symptom = symptoms.described(first_lines(part), self._file)
            may_be_a_report = False
        if part is not None and not self._has_a_cause:
            self._read_end(last_lines(part), symptom)
        if isinstance(part, LogWindow) and part.ends_in_a_digit:
            self._evidence.open_ends.add((self._file, part.numbers[-1]))
        self._evidence.unanswered += self._waits.unanswered()
        if self._waits.all_answered or self._dumps.served_throughout:
            self._evidence.recovered.add(self._file)
        if samples := self._dumps.samples():
            self._evidence.stacks[self._file] = samples

    def _read_end(self, window: LogWindow, symptom: LogEvent | None) -> None:
        if symptom:
            if symptom.kind is FailureKind.STALL:
                # The log of a hang stops where the job did.
                symptom.phase = last_milestone(window, len(window) - 1)
            self._evidence.symptoms.append(symptom)
        if stall := log_end.stopped_throughput(window, self._file):
            self._evidence.unanswered.append(stall)
        if cut := log_end.headless_traceback(window, self._file):
            self._evidence.events[self._file, cut.line, cut.signature.name] = cut
            self._note_cut(cut, cut.line)

    def _read_window(self, window: LogWindow) -> None:
        done = -1
        for first, last in window.hits(_cues()):
            if last <= done:
                continue
            key = fingerprint(b"".join(window.raw[first : last + 1]))
            skipped, event = self._repeats.count(key)
            if not skipped:
                start, stop = window.unwrapped(first, last)
                start = max(start, min(done + 1, first))
                event, done = self._read_span(window, start, first, last, stop)
                # What makes a wrapped line differ from the others may be in its second half.
                if stop == last:
                    self._repeats.note(key, event)
            if event is None:
                self._dumps.take(window, last)
            elif event.signature.role is Role.HINT:
                self._waits.saw(event, window, first)
        self._waits.finish(window)

    def _read_span(
        self, window: LogWindow, start: int, first: int, last: int, stop: int
    ) -> tuple[LogEvent | None, int]:
        """Read the message whose cue is in lines `first` to `last`. Also give its last line."""
        alone, whole = window.joined(first, last), window.joined(start, stop)
        self._evidence.uses_uccl |= _UCCL_STARTS in alone.text
        if settings.gives_settings(alone.text):
            command = command_at(window.raw, first, window.pieces)
            self._evidence.job.read(alone.text, command, self._file, window.numbers[first])
            if "server_args=" in alone.text or "non-default args" in alone.text:
                self._evidence.starts.setdefault(self._file, []).append(window.numbers[first])
        if collective := nccl_watchdog.parse(whole, self._file, window.numbers[first]):
            self._keep(self._evidence.collectives, nccl_watchdog.identity(collective), collective)
        if nccl_errors.LAST_ERROR in alone.text and (
            warning := nccl_errors.last_warning(window, first)
        ):
            at, signature = warning
            return self._read_message(window, at, at, window[at], signature, ""), max(at, last)
        found = match_cue(whole.text)
        if found and (start, stop) != (first, last) and found[1] not in squeeze(alone.text):
            # Joining wrapped lines is a guess, so a neighbour's message must not replace this one.
            own = match_cue(alone.text)
            if own and own[0].kind is not FailureKind.UNKNOWN and own[0].role not in _VAGUE:
                found, whole, start, stop = own, alone, first, last
        timeouts = list(ep_timeouts.parse(whole.text))
        if timeouts and quotes_a_timeout(whole):
            timeouts = []
        self._note_timeouts(window, first, whole, timeouts)
        for at in range(start, stop + 1):
            versions.note(window[at].text, self._evidence.versions)
        if found is None:
            return self._read_exception(window, start, whole), last
        if found[0].name != KERNEL_TIMEOUT and any(timeout.fields for timeout in timeouts):
            self._read_message(window, start, first, whole, _KERNEL_TIMEOUT, "deepep")
        return self._read_message(window, start, first, whole, *found), stop

    def _read_exception(self, window: LogWindow, index: int, line: LogLine) -> LogEvent | None:
        if "Traceback (most" in line.body:
            # An exception with no message has no cue of its own.
            end = exception_after(window, index)
            if end is None and (signature := exceptions.truncated_traceback(window, index)):
                return self._read_cut_traceback(window, index, line, signature)
            if end is None or _cues().occur_in(window.raw[end]):
                return None
            index, line = end, window[end]
        plain = exceptions.is_exception(line)
        exception = line if plain else exceptions.behind_a_prefix(line)
        if line.quiet:
            return None
        if exception is None:
            return self._read_quotation(window, index, line)
        traceback = traceback_before(window, index, line.writer)
        signature = exceptions.classify(exception, traceback)
        if signature is None:
            return None
        if not (plain or traceback.frames):
            return self._read_quotation(window, index, line)
        mentioned = occurrence(line, len(line.text) - len(line.body)) is not Occurrence.PRINTED
        line = exceptions.with_statement(line, signature, traceback)
        return self._record(window, index, line, signature, traceback, mentioned, 0)

    def _read_cut_traceback(
        self, window: LogWindow, index: int, line: LogLine, signature: LogSignature
    ) -> LogEvent | None:
        if exceptions.ends_behind_a_prefix(window, index):
            return self._record(window, index, line, exceptions.SECONDARY, Traceback(), False, 0)
        if event := self._record(window, index, line, signature, Traceback(), False, 0):
            if event.line == window.numbers[index]:
                event.phase = cut_phase(window, index, [])
            self._note_cut(event, window.numbers[index])
        return event

    def _note_cut(self, event: LogEvent, line: int) -> None:
        cuts = self._evidence.cut_tracebacks
        if event.role is not Role.HINT and len(cuts) < _MAX_CUTS:
            cuts.append(CutTraceback(self._file, line, event.writer))

    def _read_quotation(self, window: LogWindow, index: int, line: LogLine) -> LogEvent | None:
        at = exceptions.quoted_at(line)
        if at is None or occurrence(line, at) is Occurrence.IRRELEVANT:
            return None
        return self._record(window, index, line, exceptions.STRAY, Traceback(), True, at)

    def _read_message(
        self,
        window: LogWindow,
        start: int,
        index: int,
        line: LogLine,
        signature: LogSignature,
        cue: str,
    ) -> LogEvent | None:
        at = _position(cue, line.text)
        use = occurrence(line, at)
        if use is Occurrence.IRRELEVANT:
            return None
        traceback, context = Traceback(), line
        if (head := nccl_errors.exception_above(window, index)) is not None:
            traceback = traceback_before(window, head, window[head].writer)
            context = nccl_errors.as_one(window[head], line)
        elif exceptions.is_exception(exceptions.behind_a_prefix(line) or line):
            traceback = traceback_before(window, start, line.writer)
        if traceback.ignored and signature.kind is FailureKind.UNKNOWN:
            return None
        signature = exceptions.in_context(signature, context, traceback)
        mentioned = use is Occurrence.MENTIONED
        event = self._record(window, index, line, signature, traceback, mentioned, at)
        announces = signature.name == exceptions.SECONDARY.name and not mentioned
        if event and announces and not traceback_follows(window, index):
            self._note_cut(event, window.numbers[index])
        return event

    def _record(
        self,
        window: LogWindow,
        index: int,
        line: LogLine,
        signature: LogSignature,
        traceback: Traceback,
        mentioned: bool,
        cue_at: int,
    ) -> LogEvent | None:
        signature = weaken_if_recovered(signature, window, index, line, bool(traceback.frames))
        # SGLang puts its prefix on the first line of a traceback alone.
        author = traceback.header if traceback.header and line.rank is None else line
        rank = author.rank
        if rank is None and "[TRT-LLM]" in line.text:
            rank = surrounding_lines.mpi_rank(line)
        if traceback.frames and not traceback.header and window.numbers[index] <= _FIRST_LINES:
            self._evidence.truncated |= starts_in_a_traceback(window)
        if rank is None and signature.name == "ep_host_timeout":
            rank = surrounding_lines.global_rank_before(window, index, line)
        if signature.name == "ep_host_counters":
            rank = surrounding_lines.global_rank(line, rank)
        if signature.role is Role.DEATH:
            rank = surrounding_lines.root_cause_rank(window, index, rank)
        timeouts = ep_timeouts.parse(line.text) if signature.name == KERNEL_TIMEOUT else iter(())
        timeout = next(timeouts, None)
        printed = timeout.phase if timeout else signature.phase
        if timeout:
            # A kernel's `printf` has no prefix of its own: this one may be another rank's.
            wait = timeout.decode(ep_timeouts.GroupLayout())
            known = not wait.node_local and "scaleup" not in dict(timeout.fields)
            printer = wait.printer if known else None
            if printer is not None and (rank is None or rank < printer or (rank - printer) % 8):
                rank = printer
        # Each mention is kept, since any of them may be the one that names the phase.
        sentence = window.numbers[index] if mentioned else None
        bare = not (line.logged or traceback.frames)
        what = (signature.name, signature.kind, signature.role)
        key = (self._file, *what, author.writer, rank, sentence, bare)
        if event := self._evidence.events.get(key):
            event.count += 1
            if event.dump or signature.kind is not FailureKind.TMA_DESCRIPTOR:
                return event
        dump = (
            surrounding_lines.dump(window, index)
            if signature.kind is FailureKind.TMA_DESCRIPTOR
            else ()
        )
        if event:
            event.dump = dump
            return event
        if len(self._evidence.events) >= MAX_EVENTS and not self._is_first_of_its_kind(
            signature, mentioned
        ):
            self._evidence.overflowed = True
            return None
        event = LogEvent(
            signature, self._file, window.numbers[index], _excerpt(line, cue_at), printed, rank
        )
        event.engine, event.writer, event.dump = author.engine, author.writer, dump
        event.stamp, event.mentioned, event.bare = line.stamp or author.stamp, mentioned, bare
        event.quiet, event.place = line.quiet, author.place
        event.worker = author.worker if rank == author.rank else None
        if signature.role is not Role.HINT:
            event.phase = phase_of(window, index, line, traceback.frames, printed)
        self._evidence.events[key] = event
        self._has_a_cause |= signature.role in (Role.FAULT, Role.WAIT) and not mentioned
        self._evidence.signatures.add((signature.name, mentioned))
        return event

    def _is_first_of_its_kind(self, signature: LogSignature, mentioned: bool) -> bool:
        return (signature.name, mentioned) not in self._evidence.signatures

    def _note_timeouts(
        self, window: LogWindow, index: int, line: LogLine, timeouts: list[ep_timeouts.EPTimeout]
    ) -> None:
        for timeout in timeouts:
            where = (self._file, line.place, line.rank, line.worker)
            key = (timeout.head, timeout.decode(_WIDEST), *where)
            if timeout.fields and key not in self._evidence.timeouts:
                at = (self._file, window.numbers[index], line.place, line.rank, line.worker)
                found = TimeoutLine(timeout, *at, self._timeline.moment(window, index))
                self._keep(self._evidence.timeouts, key, found)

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


def _excerpt(line: LogLine, cue_at: int) -> str:
    start = min(len(line.text) - len(line.body), cue_at or len(line.text))
    # A bracket before the cue, such as NCCL's `[Rank 3]` or Gloo's file, is part of the message.
    start = max(start, cue_at - MAX_MESSAGE_CHARS // 2)
    return printable(line.text[start : start + MAX_MESSAGE_CHARS].strip())[:MAX_MESSAGE_CHARS]
