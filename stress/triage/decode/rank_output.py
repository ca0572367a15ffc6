"""Classifies a rank's output during a run, with the same table of messages that triage uses."""

from stress.analysis.exception_origin import Origin
from stress.kinds import FailureKind
from stress.triage.decode import ep_timeouts
from stress.triage.decode.exceptions import is_deepep_code
from stress.triage.decode.matching import match
from stress.triage.decode.signatures.model import MessageRole as Role

_NO_PROOF = (Role.WARNING, Role.HINT)
_SURER = (Role.HARDWARE, Role.FAULT, Role.RELAY, Role.LINK, Role.WAIT)


def classify_line(line: str) -> FailureKind | None:
    """The failure that one line of a rank's output reports, if any."""
    signature = match(line)
    return signature.kind if signature and signature.role not in _NO_PROOF else None


def classify_text(text: str) -> FailureKind | None:
    """The first cause in one rank's text, such as a traceback with chained exceptions."""
    found = [s for s in map(match, text.splitlines()) if s and s.role not in _NO_PROOF]
    # A kernel's own words are flushed late, often after the error that only reports its end.
    explained = any(s.role is Role.FAULT or s.name == "ep_kernel_timeout" for s in found)
    echoes = (Role.AFTERMATH, Role.RELAY) if explained else (Role.AFTERMATH,)
    if any(s.role in _SURER and s.kind is not FailureKind.UNKNOWN for s in found):
        found = [s for s in found if s.role is not Role.FRAMED]
    found.sort(key=lambda s: (s.kind is FailureKind.UNKNOWN, s.role in echoes))
    return found[0].kind if found else None


def is_deepep_assertion(summary: str, origin: Origin) -> bool:
    """Whether an exception is a failed Python `assert` of DeepEP, which may have no words."""
    return summary.startswith("AssertionError") and is_deepep_code(origin.path, origin.statement)


def awaited_ranks(
    line: str,
    printer: int,
    ranks_per_node: int,
    *,
    num_ranks: int | None = None,
    num_experts: int | None = None,
) -> list[int]:
    """The other global ranks that an EP timeout line of rank `printer` shows it waiting on.

    Lines that healthy peers also cause give none. V2's `notify timeout` is decoded in full only
    with `num_ranks` and `num_experts`.
    """
    first_of_node = printer - printer % ranks_per_node
    layout = ep_timeouts.GroupLayout(
        ranks_per_node, num_ranks, num_experts, first_of_node + ranks_per_node, printer=printer
    )
    awaited = set()
    for timeout in ep_timeouts.parse(line):
        wait = timeout.decode(layout)
        if wait.printer is not None and wait.awaited is not None:
            awaited.add(wait.awaited + (printer - wait.printer if wait.node_local else 0))
    return sorted(rank for rank in awaited if rank >= 0 and rank != printer)
