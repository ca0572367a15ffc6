"""What makes two failures the same one, whatever the shape of the runs that showed them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from stress.kinds import FailureKind, Phase
from stress.triage.origin import split_message

# A row's stamp may be among what was altered, and a row that nobody sent does not belong here.
_MISMATCHES = {"garbled": "altered", "unplanned": "misrouted"}
_CALL_OF_BUFFER = {
    "received": Phase.DISPATCH,
    "sent": Phase.DISPATCH,
    "expert_output": Phase.COMBINE,
    "combined": Phase.COMBINE,
}
_EXCEPTION_TYPE = re.compile(r"([A-Za-z_][\w.]*)(?::|$)")
# The kinds that say little of a failure, so that two bugs may have one signature.
_BROAD_KINDS = (
    FailureKind.UNKNOWN,
    FailureKind.EP_ASSERTION,
    FailureKind.DEVICE_ASSERT,
    FailureKind.PROCESS_DIED,
)
# Numbers, addresses, ids and paths differ from run to run.
_VARYING = re.compile(r"[\d/]")


@dataclass(frozen=True)
class Signature:
    kind: str
    phase: str | None = None
    # Of wrong data: stale, lost, doubled, misrouted or altered.
    mismatch: str | None = None
    # Of an unknown failure: the exception's type, and its `file:function`. Either may not be known.
    exception: str | None = None
    place: str | None = None

    def __str__(self) -> str:
        detail = self.mismatch or " at ".join(filter(None, (self.exception, self.place)))
        kind = f"{self.kind} ({detail})" if detail else self.kind
        return f"{kind} in {self.phase}" if self.phase else kind

    def as_json(self) -> dict[str, Any]:
        always = ("kind", "phase", "mismatch")
        return {key: value for key, value in asdict(self).items() if value or key in always}

    def may_be(self, other: "Signature") -> bool:
        """Whether they agree in all that both know. An earlier release stored no place."""
        if (self.kind, self.phase, self.mismatch) != (other.kind, other.phase, other.mismatch):
            return False
        details = ((self.exception, other.exception), (self.place, other.place))
        return all(not ours or not theirs or ours == theirs for ours, theirs in details)


@dataclass(frozen=True)
class Wording:
    """What a failure of a broad kind said, less what differs from run to run."""

    words: str
    # The source line that raised it, if that is known.
    statement: str

    @classmethod
    def of(cls, kind: str, message: str) -> "Wording | None":
        if kind not in _BROAD_KINDS:
            return None
        text, origin = split_message(message)
        words = (word for word in re.findall(r"[\w./-]+", text) if not _VARYING.search(word))
        return cls(" ".join(words), "".join(origin.statement.split()) if origin else "")

    def may_be(self, other: "Wording") -> bool:
        statements = {self.statement, other.statement} - {""}
        return self.words == other.words and len(statements) <= 1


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
    exception = place = None
    if failure["kind"] == FailureKind.UNKNOWN:
        text, origin = split_message(failure.get("message") or "")
        exception = named[1] if (named := _EXCEPTION_TYPE.match(text)) else None
        place = origin.place if origin else None
    return Signature(str(failure["kind"]), phase and str(phase), mismatch, exception, place)
