"""Which failures a new build has that its base did not, and the other way round."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from stress.analysis.signature import Signature, Wording
from stress.analysis.statistics import more_often_p
from stress.history.results.compare import FailureChange, FailureCount

REGRESSIONS = ("new", "worse")
DOUBTS = ("untried", "spread", "reworded")
_ORDER = (*REGRESSIONS, *DOUBTS, "known", "not_retried", "fixed")


@dataclass(frozen=True, kw_only=True)
class SeenFailure:
    """One failure that was not expected."""

    title: str
    signature: Signature
    # Which of the scenarios that both sides ran. None if only this side ran it.
    pairing: Hashable | None
    path: str
    count: int = 1
    message: str = ""

    @property
    def wording(self) -> Wording | None:
        return Wording.of(self.signature.kind, self.message)


def failure_changes(
    base: Sequence[SeenFailure],
    new: Sequence[SeenFailure],
    runs: tuple[int, int],
    confidence: float,
) -> list[FailureChange]:
    """One entry for each signature. `runs` are those of the shared scenarios, base and new."""
    titles = {seen.title: seen.signature for seen in (*base, *new)}
    level = (1 - confidence) / max(1, len(titles))
    changes = []
    for title, signature in titles.items():
        before, after = ([one for one in side if one.title == title] for side in (base, new))
        counts = [
            min(_paired(side).total(), n) for side, n in zip((before, after), runs, strict=True)
        ]
        more_p = more_often_p(counts[1], runs[1], counts[0], runs[0])
        fewer_p = more_often_p(counts[0], runs[0], counts[1], runs[1])
        example = _example(before, after)
        changes.append(
            FailureChange(
                title=title,
                signature=signature.stored(),
                change=_change(before, after, more_p < level),
                base=FailureCount(count=counts[0], runs=runs[0]),
                new=FailureCount(count=counts[1], runs=runs[1]),
                significant=min(more_p, fewer_p) < level,
                path=example.path,
                message=example.message,
                base_message=before[0].message if before else None,
            )
        )
    return sorted(changes, key=lambda change: _ORDER.index(change.change))


def _change(before: list[SeenFailure], after: list[SeenFailure], more_often: bool) -> str:
    if not before:
        return "new" if _paired(after) else "untried"
    if not after:
        return "fixed" if _paired(before) else "not_retried"
    if more_often:
        return "worse"
    # A signature is broad, so a known one may hide a second bug.
    if _paired(after).keys() - _paired(before).keys():
        return "spread"
    return "reworded" if _reworded(before, after) else "known"


def _reworded(before: list[SeenFailure], after: list[SeenFailure]) -> list[SeenFailure]:
    """The new build's failures whose message is unlike every message of the base."""
    known = set(filter(None, (one.wording for one in before)))
    return [
        one for one in after if (ours := one.wording) and known and not any(map(ours.may_be, known))
    ]


def _example(before: list[SeenFailure], after: list[SeenFailure]) -> SeenFailure:
    """Prefers a run of the new build, in a scenario where the base did not have this failure."""
    known, candidates = _paired(before), _reworded(before, after) or after or before
    return min(candidates, key=lambda one: (one.pairing is None, one.pairing in known))


def _paired(failures: list[SeenFailure]) -> Counter[Hashable]:
    counts: Counter[Hashable] = Counter()
    for seen in failures:
        if seen.pairing is not None:
            counts[seen.pairing] += seen.count
    return counts
