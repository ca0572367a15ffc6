"""What makes two failures the same one, whatever the shape of the runs that showed them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from stress.kinds import FailureKind, Phase

# A row's stamp may be among what was altered, and a row that nobody sent does not belong here.
_MISMATCHES = {"garbled": "altered", "unplanned": "misrouted"}
_CALL_OF_BUFFER = {
    "received": Phase.DISPATCH,
    "sent": Phase.DISPATCH,
    "expert_output": Phase.COMBINE,
    "combined": Phase.COMBINE,
}


@dataclass(frozen=True)
class Signature:
    kind: str
    phase: str | None = None
    # Of wrong data: stale, lost, doubled, misrouted or altered.
    mismatch: str | None = None

    def __str__(self) -> str:
        kind = f"{self.kind} ({self.mismatch})" if self.mismatch else self.kind
        return f"{kind} in {self.phase}" if self.phase else kind

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def signature_of(result: Mapping[str, Any]) -> Signature | None:
    """Of the first cause in a run's `verdict.json`, expected or not. None if it has none.

    Warm-up makes the same calls as a step, so a bug that depends on the shape shows there in one
    run and in step 9 of another. The phase is therefore that of the call, where it is known.
    Wrong data beside a fault comes before the failure that the fault was bound to cause.
    """
    failure = result.get("wrong_data") or result.get("failure")
    if not failure:
        return None
    phase, mismatch = failure.get("call") or failure.get("phase"), None
    if failure["kind"] == FailureKind.WRONG_RESULT:
        phase = _CALL_OF_BUFFER.get(failure.get("buffer"), phase)
        mismatch = _MISMATCHES.get(failure.get("mismatch"), failure.get("mismatch"))
    return Signature(str(failure["kind"]), phase and str(phase), mismatch)
