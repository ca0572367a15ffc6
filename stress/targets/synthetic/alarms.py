"""Finds the few lines of a rank's output that may report a fatal error, at the speed of a pipe.

A rank blocks while its output is unread, so a slow reader would cause the stall that it reports.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from stress.targets.synthetic.failure_classifier import FATAL_WHEN_PRINTED
from stress.triage.decode.matching import CUES
from stress.triage.decode.signatures.model import LogSignature, MessageRole, squeeze
from stress.triage.read.line_windows import Cues

# With no `unless`, a signature that fits a line also fits any text that holds the line.
_FATAL = [
    (cue, dataclasses.replace(signature, unless=""))
    for cue, signature in CUES
    if signature.kind in FATAL_WHEN_PRINTED
    and signature.role not in (MessageRole.WARNING, MessageRole.HINT)
]
# A longer line is read in pieces that overlap by half, since a message can follow a progress bar.
_PIECE_CHARACTERS = 1000


def alarming_lines(block: bytes) -> Iterator[str]:
    """Every line that is fatal when printed, and hardly any other. A repeat is left out."""
    if not _cues().occur_in(block):
        return
    text, half = block.decode(errors="replace"), _PIECE_CHARACTERS // 2
    # Squeezing drops line ends, and the lines must not run into each other.
    fitting = _fitting(text.replace("\n", "\0"), _FATAL)
    for line in dict.fromkeys(text.split("\n")) if fitting else ():
        for start in range(0, max(1, len(line) - half), half):
            if _fitting(piece := line[start : start + _PIECE_CHARACTERS], fitting):
                yield piece


def _fitting(
    text: str, known: Sequence[tuple[str, LogSignature]]
) -> list[tuple[str, LogSignature]]:
    squeezed = squeeze(text)
    return [(cue, one) for cue, one in known if cue in squeezed and one.accepts(squeezed)]


@functools.cache
def _cues() -> Cues:
    return Cues(cue for cue, _ in _FATAL)
