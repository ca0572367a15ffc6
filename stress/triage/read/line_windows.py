"""Splits a log into windows: a block of lines, and enough around it to read a message in context.

A cue is a literal that a known message contains. Most of a log has none, so each block is first
searched as bytes, in one pass. Only a block with a cue is split into lines, and only the lines
around a cue are parsed.
"""

import json
import re
import string
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import re2

from stress.triage.read.lines import LogLine, parse_line

CONTEXT_BYTES = 1 << 16  # before a block; a quarter of it after
MAX_LINE_BYTES = 4096  # a longer line is read in pieces, which bounds the work for each cue
MAX_WRAPS = 8
MIN_WRAP_WIDTH = 24
SAME_START_BYTES = 16

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# Besides white space: the backslashes of Markdown and JSON, and the bytes of a no-break space.
_IGNORED = b" \t\r\v\f\0\\\xc2\xa0"
# Few logs have these, so they are left for `re` to compile, which keeps the start fast.
_COLOURS = (
    (b"\x1b", rb"\x1b(?:\[[0-?]{0,40}[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))"),
    *(
        (spelling, re.escape(spelling) + rb"[0-9;?]{0,40}[A-HJKmhl]")
        for spelling in (
            *(b"^[[", rb"\u001b[", rb"\u001B[", rb"\x1b[", rb"\033[", b"#033[", b"ESC["),
            *("\u241b[".encode(), "\ufffd[".encode()),
        )
    ),
)
# Pasting often drops the escape character and keeps the rest.
_BARE_COLOUR = re.compile(rb"\[\d\d?(?:;\d{1,3}){0,4}m")
_BARE_RESET = re2.compile(rb"\[0(?:;0)?m")
_QUOTE = re.compile(rb"\n {0,3}>[> ]{0,20}")
_JSON_ESCAPES = ((rb"\u003c", b"<"), (rb"\u003e", b">"), (rb"\u0027", b"'"), (rb"\u003d", b"="))
_JSON_START = re.compile(rb'\{ ?"')
_TEXT_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "line", "text", "body", "content")
_TRACE_KEYS = ("exc_info", "exception", "stack_trace", "traceback")
_TIME_KEYS = ("time", "timestamp", "@timestamp", "ts", "asctime")
_STARTS_A_MESSAGE = re.compile(
    r"[\w.]{0,80}(?:Error|Exception)\b|Deep(?:EP|GEMM)|Warning|WARN|terminate called|what\(\)"
    r"|Traceback|File \"|frame #|NVRM|Failed:|Assertion failed|Fatal|During handling|```|  "
    r"|\S{1,80}: Test (?:NCCL|CUDA) failure|Last error:|Possible solutions"
    r"|EP [\w -]{5,30} timeout|(?:dispatch|combine)[\w()]{0,9}: (?:---R|r)ank"
    r"|(?:Killed|Segmentation fault)$|[A-Z][a-z ]{5,30}\(core dumped"
)
_PATH = re.compile(r"\[?\.{0,2}/\w{1,30}/")
_CUT_SHORT = re.compile(
    rb"DeepEP (?!error|PP)[^\n]{0,250}?(?:[^\d)\s] {0,9}\n|\n[,)/])|operation timeout: {0,9}\n"
)
_BROKEN_BY_HAND = r"\s{0,200}condition: |\s{2,200}[a-z][\w -]{1,30}[:=] ?-?\d"
_NAMES_RANKS = re.compile(rb"DeepEP|EP [a-zN]|timed out")
_NUMBER_GOES_ON = re.compile(rb"\d{1,20}[,)/]")


def fold(data: bytes) -> bytes:
    """Lower-cases and drops white space except line ends. Cues and logs are compared this way."""
    return data.translate(_LOWER, _IGNORED)


class Cues:
    """Searches for many literals at once."""

    def __init__(self, cues: Iterable[str]) -> None:
        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1
        options.longest_match = True
        options.max_mem = 64 << 20
        literals = sorted({fold(cue.encode()) for cue in cues})
        pattern = re2.compile(b"|".join(map(re2.escape, literals)), options)
        self.finditer, self._search = pattern.finditer, pattern.search

    def occur_in(self, data: bytes) -> bool:
        return self._search(data.translate(_LOWER, _IGNORED + b"\n")) is not None


class LogWindow:
    """The lines of `block`, which have these `numbers`, with the text before and after it."""

    def __init__(self, before: bytes, block: bytes, after: bytes, numbers: range) -> None:
        self.raw: list[bytes] = []
        self.numbers: list[int] = []
        self._lines: dict[int, LogLine] = {}
        self.pieces: set[int] = set()  # indices that continue a line over MAX_LINE_BYTES
        self._add(before, numbers.start - before.count(b"\n"))
        start = len(self.raw)
        self._add(block, numbers.start)
        self.own = range(start, len(self.raw))  # the indices of the block's lines
        self._add(after, numbers.stop)
        self.ends_in_a_digit = not after and block[-1:].isdigit()

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, index: int) -> LogLine:
        if index not in self._lines:
            self._lines[index] = parse_line(self.raw[index].decode(errors="replace"))
        return self._lines[index]

    def hits(self, cues: Cues) -> Iterator[tuple[int, int]]:
        """For each cue in the block, the indices of the lines in which it starts and ends."""
        folded = fold(b"\n".join(self.raw)).split(b"\n")
        starts = [0, *accumulate(map(len, folded))]
        text, done = b"".join(folded), -1
        for hit in cues.finditer(text, starts[self.own.start]):
            begin, end = hit.span()
            if begin >= starts[self.own.stop]:
                break
            if end > starts[done + 1]:
                done = bisect_right(starts, end - 1) - 1
                yield bisect_right(starts, begin) - 1, done

    def unwrapped(self, first: int, last: int) -> tuple[int, int]:
        """The span of lines that were one line before a terminal or an editor wrapped it."""
        if self.raw[last].rstrip().endswith(b",") and self._goes_on_by_hand(last + 1):
            return first, last + 1
        near = range(max(first - MAX_WRAPS, 0), min(last + MAX_WRAPS, len(self)))
        width = max(map(_width, self.raw[near.start : near.stop]))
        reach = 1 if width >= MAX_LINE_BYTES // 2 else MAX_WRAPS
        # Long lines nearby hide the wrap width, but a message that stops early gives it away.
        if _CUT_SHORT.search(b"\n".join(self.raw[first : first + 2])):
            width = _width(self.raw[first])
        start, stop = first, last
        edges = (at for at in (first, last + 1) if 0 < at < len(self))
        if not any(self._continues(at, width) for at in edges):
            return start, stop
        # In an unwrapped log the longest line only seems to fill the width.
        full = [at for at in near[:-1] if _width(self.raw[at]) == width]
        evident = len(full) > 1 and sum(self._continues(at + 1, width) for at in full) > 1
        evident = evident or first in self.pieces
        head = self.raw[first]
        begun = evident or not head[:1].isupper() or head.startswith(b"NCCL WARN")
        while begun and start > max(first - reach, 0) and self._continues(start, width):
            start -= 1
        while stop < min(last + reach, len(self) - 1) and self._continues(stop + 1, width):
            # Joining digits from an unrelated line would turn one rank number into another.
            end, rest = self.raw[stop][-1:], self.raw[stop + 1]
            usual = evident or width % 10 == 0 or _NUMBER_GOES_ON.match(rest)
            names_ranks = _NAMES_RANKS.search(self.raw[first])
            if names_ranks and end.isdigit() and rest[:1].isdigit() and not usual:
                break
            stop += 1
        return start, stop

    def joined(self, start: int, stop: int) -> LogLine:
        if start == stop:
            return self[start]
        parts = self.raw[start : stop + 1]
        # A full line was cut in mid-word. A shorter one was cut at a space, which was dropped.
        width = max(map(_width, parts))
        text = b"".join(part if _width(part) == width else part + b" " for part in parts)
        return parse_line(re.sub(rb", {2,200}", b", ", text).decode(errors="replace"))

    def _goes_on_by_hand(self, index: int) -> bool:
        """Whether a person broke the line above at its comma, before the next `name: value`."""
        return index < len(self) and bool(re.match(_BROKEN_BY_HAND, self[index].text))

    def _continues(self, index: int, width: int) -> bool:
        if index in self.pieces:
            return True
        words = self.raw[index].split(maxsplit=1)
        filled = _width(self.raw[index - 1])
        if not words or width < MIN_WRAP_WIDTH or filled + 1 + len(words[0]) < width:
            return False
        line, above = self[index], self.raw[index - 1]
        if filled <= width // 4 or _STARTS_A_MESSAGE.match(line.text):
            return False
        if above.endswith(b"(most recent call last):"):
            return False
        if len(above) > SAME_START_BYTES and self.raw[index].startswith(above[:SAME_START_BYTES]):
            return False  # the same prefix or message again
        if _PATH.match(line.text) or re.match(r"\d{1,4}: ", line.text):
            # These start a line of their own too, unless the line above is left open.
            in_a_path = filled == width and b"/" in above.rpartition(b" ")[2]
            depth = sum(map(above.count, b"[(")) - sum(map(above.count, b"])"))
            return in_a_path or above.endswith(b":") or depth > 0
        return not (line.logged or _STARTS_A_MESSAGE.match(line.body))

    def _add(self, data: bytes, number: int) -> None:
        data = data.replace(b"\0", b"")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        lines = data.removesuffix(b"\n").split(b"\n") if data else []
        plain = b"\r" not in data and not _holds(data, b"^M", b'{"', b'{ "')
        if plain and max(map(len, lines), default=0) <= MAX_LINE_BYTES:
            self.raw += lines
            self.numbers += range(number, number + len(lines))
            return
        for at, line in enumerate(lines, number):
            for part in _from_json(line).replace(b"^M", b"\r").splitlines() or [b""]:
                for offset in range(0, len(part) or 1, MAX_LINE_BYTES):
                    if offset:
                        self.pieces.add(len(self.raw))
                    self.raw.append(part[offset : offset + MAX_LINE_BYTES])
                    self.numbers.append(at)


class PlainBlock(NamedTuple):
    """A block with no cue, which has not been split into lines."""

    before: bytes
    data: bytes
    numbers: range


def line_windows(blocks: Iterable[bytes], cues: Cues) -> Iterator[LogWindow | PlainBlock]:
    """Yields a window for each block that contains a cue, and any other block as it is."""
    cleaned = map(_without_decoration, blocks)
    before, block, number = b"", next(cleaned, None), 1
    while block is not None:
        following = next(cleaned, None)
        after = (following or b"")[: CONTEXT_BYTES // 4]
        has_cue = cues.occur_in(block + after[:256])
        numbers = range(number, number + block.count(b"\n"))
        if has_cue:
            yield LogWindow(before, block, after, numbers)
        else:
            yield PlainBlock(before, block, numbers)
        before, block, number = block[-CONTEXT_BYTES:], following, numbers.stop


def first_lines(part: LogWindow | PlainBlock) -> LogWindow:
    """A window with at least the first lines of a file's first part."""
    if isinstance(part, LogWindow):
        return part
    return LogWindow(b"", part.data[: CONTEXT_BYTES // 2], b"", part.numbers)


def last_lines(part: LogWindow | PlainBlock) -> LogWindow:
    """A window with at least the last lines of a file, given its last part."""
    if isinstance(part, LogWindow):
        return part
    data = (part.before + part.data)[-CONTEXT_BYTES:]
    stop = part.numbers.stop
    return LogWindow(b"", data, b"", range(stop - data.count(b"\n"), stop))


def _without_decoration(block: bytes) -> bytes:
    if block.count(b"\n", 0, CONTEXT_BYTES) < 2 and b"\n" not in block[:-1] and b"%|" not in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    for spelling, pattern in _COLOURS:
        if _holds(block, spelling):
            block = re.sub(pattern, b"", block)
    if _BARE_RESET.search(block):
        block = _BARE_COLOUR.sub(b"", block)
    if b">" in block:
        block = _QUOTE.sub(b"\n", b"\n" + block)[1:]
    if _holds(block, rb"\u00"):
        for escape, character in _JSON_ESCAPES:
            block = block.replace(escape, character)
    return block


def _width(line: bytes) -> int:
    return len(line) if line.isascii() else len(line.decode(errors="replace"))


def _holds(data: bytes, *marks: bytes) -> bool:
    # Looking for one byte is many times faster than looking for several.
    return any(mark[:1] in data and mark in data for mark in marks)


def _from_json(line: bytes) -> bytes:
    """Unwraps the JSON record of a container runtime or log shipper, keeping its time and pod."""
    start = _JSON_START.search(line, 0, 200)
    if start is None:
        return line
    try:
        record = json.loads(line[start.start() :].decode(errors="replace").rstrip(", \r"))
    except (ValueError, RecursionError):
        return line
    texts = [text for key in _TEXT_KEYS if isinstance(text := record.get(key), str)][:1]
    if not texts or len(texts[0]) < len(line) // 50:
        return line.replace(rb"\n", b"\n")
    texts += [text for key in _TRACE_KEYS if isinstance(text := record.get(key), str)]
    prefix = line[: start.start()].decode(errors="replace")
    if isinstance(pod := record.get("kubernetes"), dict) and "pod_name" in pod:
        prefix += f"[pod/{pod['pod_name']!s:.100}] "
    times = [time for key in _TIME_KEYS if isinstance(time := record.get(key), str)]
    prefix += f"{times[0]:.40} " if times else ""
    text = "\n".join(prefix + part for part in "\n".join(texts).splitlines())
    return text.encode(errors="replace")
