"""Decides whether two failures are the same bug, whatever the shape of their runs."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from stress.analysis.exception_origin import split_message
from stress.history.results.base import StoredSignature
from stress.history.results.run import RunFailure, RunResult
from stress.kinds import FailureKind, Phase

# A row's stamp may be among what was altered, and a row that nobody sent does not belong here.
_MISMATCHES = {"garbled": "altered", "unplanned": "misrouted"}
_CALL_OF_BUFFER = {
    "received": Phase.DISPATCH,
    "sent": Phase.DISPATCH,
    "expert_output": Phase.COMBINE,
    "combined": Phase.COMBINE,
    **dict.fromkeys(("side_received", "side_sent"), Phase.SIDE_TRAFFIC),
    **dict.fromkeys(("loads", "weights_received", "weights_sent"), Phase.REBALANCE),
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
        return f"{kind} in {self.phase}" if self.phase not in (None, Phase.UNKNOWN) else kind

    @classmethod
    def of(cls, failure: RunFailure) -> "Signature":
        """Its phase is that of the call that failed, where that is known.

        Warm-up makes the same calls as a step, so a bug that depends on the shape shows there in
        one run and in step 9 of another.
        """
        phase, mismatch = failure.call or failure.phase, None
        if failure.kind == FailureKind.WRONG_RESULT:
            phase = _CALL_OF_BUFFER.get(failure.buffer or "", phase)
            mismatch = _MISMATCHES.get(failure.mismatch or "", failure.mismatch)
        exception = place = None
        if failure.kind == FailureKind.UNKNOWN:
            text, origin = split_message(failure.message)
            exception = named[1] if (named := _EXCEPTION_TYPE.match(text)) else None
            place = origin.place if origin else None
        return cls(failure.kind, phase and str(phase), mismatch, exception, place)

    @classmethod
    def from_stored(cls, stored: StoredSignature) -> "Signature":
        return cls(stored.kind, stored.phase, stored.mismatch, stored.exception, stored.place)

    def stored(self) -> StoredSignature:
        always = ("kind", "phase", "mismatch")
        fields = {key: value for key, value in asdict(self).items() if value or key in always}
        return StoredSignature(**fields)

    def may_be(self, other: "Signature") -> bool:
        """Whether they agree in all that both know. An earlier release stored no place."""
        if (self.kind, self.phase, self.mismatch) != (other.kind, other.phase, other.mismatch):
            return False
        details = ((self.exception, other.exception), (self.place, other.place))
        return all(not ours or not theirs or ours == theirs for ours, theirs in details)


@dataclass(frozen=True)
class Wording:
    """The message of a failure of a broad kind, without the parts that differ between runs."""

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


def signature_of(result: RunResult | Mapping[str, Any]) -> Signature | None:
    """The signature of a run's first cause, expected or not. None if the run had no failure.

    Wrong data beside a fault comes before the failure that the fault was bound to cause.
    """
    run = RunResult.model_validate(result)
    failure = run.wrong_data or run.failure
    return None if failure is None else Signature.of(failure)
