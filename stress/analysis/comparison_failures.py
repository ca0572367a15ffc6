"""Which failures a new build has that its base did not, and the other way round."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from stress.analysis.signature import Wording
from stress.analysis.statistics import more_often_p

REGRESSIONS = ("new", "worse")
DOUBTS = ("untried", "spread", "reworded")
_ORDER = (*REGRESSIONS, *DOUBTS, "known", "not_retried", "fixed")


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """One failure that was not expected."""

    title: str
    signature: dict[str, Any]
    # Which of the scenarios that both sides ran. None if only this side ran it.
    pairing: Hashable | None
    path: str
    count: int = 1
    message: str = ""

    @property
    def wording(self) -> Wording | None:
        return Wording.of(self.signature["kind"], self.message)


def failure_changes(
    base: Sequence[Sighting], new: Sequence[Sighting], runs: tuple[int, int], confidence: float
) -> list[dict[str, Any]]:
    """One entry for each signature. `runs` are those of the shared scenarios, base and new."""
    titles = {sighting.title: sighting.signature for sighting in (*base, *new)}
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
            {
                "title": title,
                "signature": signature,
                "change": _change(before, after, more_p < level),
                "base": {"count": counts[0], "runs": runs[0]},
                "new": {"count": counts[1], "runs": runs[1]},
                # Whether the counts alone rule out luck. A rare failure can stay away by chance.
                "significant": min(more_p, fewer_p) < level,
                "path": example.path,
                "message": example.message,
                "base_message": before[0].message if before else None,
            }
        )
    return sorted(changes, key=lambda change: _ORDER.index(change["change"]))


def _change(before: list[Sighting], after: list[Sighting], more_often: bool) -> str:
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


def _reworded(before: list[Sighting], after: list[Sighting]) -> list[Sighting]:
    """Those of the new build that say what none of the base's said."""
    known = set(filter(None, (one.wording for one in before)))
    return [
        one for one in after if (ours := one.wording) and known and not any(map(ours.may_be, known))
    ]


def _example(before: list[Sighting], after: list[Sighting]) -> Sighting:
    """Best is a run of the new build, of a scenario in which the base did not fail so."""
    known, candidates = _paired(before), _reworded(before, after) or after or before
    return min(candidates, key=lambda one: (one.pairing is None, one.pairing in known))


def _paired(sightings: list[Sighting]) -> Counter[Hashable]:
    counts: Counter[Hashable] = Counter()
    for sighting in sightings:
        if sighting.pairing is not None:
            counts[sighting.pairing] += sighting.count
    return counts
