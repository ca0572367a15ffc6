"""Matches a line against the table of known messages in `signatures/`.

Where a line fits several rows, the first wins. So a wrapper such as "watchdog thread terminated
with exception: CUDA error: ..." takes the kind of the error that it carries.
"""

import re

from stress.kinds import FailureKind as Kind
from stress.triage.decode.signatures import by_source_file, engines, expert_parallel, gpu, transport
from stress.triage.decode.signatures.model import LogSignature, squeeze

SIGNATURES: tuple[LogSignature, ...] = (
    *gpu.DRIVER,
    *expert_parallel.C_ASSERTIONS,
    *gpu.CUDA,
    *expert_parallel.TIMEOUTS,
    *expert_parallel.ASSERTIONS,
    *engines.CHECKS,
    *transport.COLLECTIVES,
    *transport.START,
    *transport.NETWORK,
    *gpu.LAST_RESORT,
    *by_source_file.CUDA_CALLS,
    *gpu.UNEXPLAINED,
    *engines.PROCESSES,
    *transport.HINTS,
    *by_source_file.ROWS,
)

CUES = tuple((squeeze(cue), signature) for signature in SIGNATURES for cue in signature.cues)

# A program can get over these. After a kernel's fault it cannot, whatever it says.
_RECOVERABLE = (Kind.OUT_OF_MEMORY, Kind.TRANSPORT_INIT, Kind.GRAPH_CAPTURE, Kind.UNKNOWN)
_RECOVERS = re.compile(
    r"[.,;](?:retrying|fall(?:ing)?backto|disabling|ignoring|continuing|tosilence)"
)


def match(line: str) -> LogSignature | None:
    found = match_cue(line)
    return found[0] if found else None


def match_cue(line: str) -> tuple[LogSignature, str] | None:
    """The signature that a line fits, and its squeezed cue that the line holds."""
    squeezed = squeeze(line)
    refused = None
    for cue, signature in CUES:
        if cue in squeezed and signature is not refused:
            if signature.accepts(squeezed):
                over = signature.kind in _RECOVERABLE and _RECOVERS.search(squeezed)
                return signature.as_hint() if over else signature, cue
            refused = signature
    return None
