"""What a back end returned or raised, as text of a bounded size that can be sent and stored."""

import contextlib
import traceback
from collections.abc import Mapping
from typing import Any

from stress.fields.steps import Operation
from stress.targets.synthetic.rank.compute.operations import operation_of

_MAX_ENTRIES = 4096
_MAX_FACT_CHARACTERS, _MAX_TRACEBACK_CHARACTERS = 2**15, 2**17
_MAX_SUMMARY_CHARACTERS = _MAX_FRAME_CHARACTERS = 1000
_FRAMES_AT_EACH_END = 50
_MAX_MAPPING_CHARACTERS = 2**20


def storable_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """A back end gives the versions, and may change the environment."""
    return {
        name: _as_texts(value) if isinstance(value, Mapping) else value
        for name, value in facts.items()
    }


def exception_event(error: BaseException, last: BaseException) -> dict[str, str]:
    """`last` is the error to report, if the GPU raised another one after `error`."""
    chain = (error,) if last is error else (error, last)
    text = _shortened([piece for one in chain for piece in _traceback(one)])
    operation = operation_of(error)
    suffix = f" [operation {operation}]" if isinstance(operation, Operation) else ""
    return {"text": text, "summary": _summary(last) + suffix}


def as_text(value: object, limit: int = _MAX_FACT_CHARACTERS) -> str:
    """Never raises. Of a longer text, the start and the end are kept."""
    try:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    except Exception:
        text = f"<unprintable {type(value).__name__}>"
    if len(text) > limit:
        gap = f"\n[epstress left out {len(text) - limit} characters]\n"
        text = text[: limit // 2] + gap + text[-(limit // 2) :]
    return text.encode(errors="replace").decode()


def _as_texts(entries: Mapping[Any, Any]) -> dict[str, str]:
    texts: dict[str, str] = {}
    room = _MAX_MAPPING_CHARACTERS
    for count, (key, value) in enumerate(entries.items()):
        if count == _MAX_ENTRIES or room < 0:
            return {**texts, "[epstress left out]": f"{len(entries) - count} more"}
        name, text = as_text(key), as_text(value)
        texts[name] = text
        room -= len(name) + len(text)
    return texts


def _traceback(error: BaseException) -> list[str]:
    """A piece for each frame and each message."""
    with contextlib.suppress(Exception):
        return traceback.format_exception(error)
    return [*traceback.format_tb(error.__traceback__), f"{_summary(error)}\n"]


def _shortened(pieces: list[str]) -> str:
    """The first traceback keeps its innermost frames, which say where the failure began."""
    start = next((at for at, piece in enumerate(pieces) if _is_a_frame(piece)), 0)
    end = next((at for at in range(start, len(pieces)) if not _is_a_frame(pieces[at])), len(pieces))
    frames = [frame[:_MAX_FRAME_CHARACTERS].rstrip() + "\n" for frame in pieces[start:end]]
    if (extra := len(frames) - 2 * _FRAMES_AT_EACH_END) > 0:
        gap = f"  [epstress left out {extra} frames]\n"
        frames[_FRAMES_AT_EACH_END:-_FRAMES_AT_EACH_END] = [gap]
    before = as_text("".join(pieces[:start]))
    after = as_text("".join(pieces[end:]), _MAX_TRACEBACK_CHARACTERS)
    return before + as_text("".join(frames), _MAX_TRACEBACK_CHARACTERS) + after


def _is_a_frame(piece: str) -> bool:
    return piece.startswith(('  File "', "  [Previous line repeated"))


def _summary(error: BaseException) -> str:
    """The first line of the exception that began the chain."""
    for _ in range(10):
        earlier = error.__cause__
        if earlier is None and not error.__suppress_context__:
            earlier = error.__context__
        error = error if earlier is None else earlier
    lines = as_text(error).strip().splitlines()
    # A line that ends in a colon says nothing without the next.
    said = " ".join(line.strip() for line in lines[: 2 if lines and lines[0].endswith(":") else 1])
    summary = f"{type(error).__name__}: {said}" if lines else type(error).__name__
    return summary[:_MAX_SUMMARY_CHARACTERS]
