"""Which values, and pairs of them, a soak has tried."""

import itertools
from collections import Counter
from collections.abc import Sequence

from stress.analysis.wording import counted
from stress.campaign.soak.axes import BATCHES, CASE, FAULT, Cell, Dimension
from stress.history.results.soak import CoveredValue, SoakCoverage
from stress.scenario.campaign import MinimumCoverage

# An axis, and one of its choices.
Value = tuple[str, str]


class Tried:
    def __init__(self) -> None:
        self.values: Counter[Value] = Counter()
        self.pairs: set[tuple[Value, Value]] = set()

    def add(self, cell: Cell, hollow: bool = False) -> None:
        """A hollow trial moves no row, so it counts only for its fault and for empty batches."""
        if hollow:
            cell = {k: v for k, v in cell.items() if k == FAULT or (k, v) == (BATCHES, "empty")}
        self.values.update(cell.items())
        self.pairs.update(itertools.combinations(sorted(cell.items()), 2))

    def new_pairs(self, value: Value, cell: Cell) -> int:
        pairs = ((min(value, other), max(value, other)) for other in cell.items())
        return sum(pair not in self.pairs for pair in pairs)


def coverage(
    dimensions: Sequence[Dimension],
    minimum: MinimumCoverage,
    tried: Tried,
    failed: Tried,
    trials: int,
    inconclusive: int,
) -> SoakCoverage:
    """The `coverage` of a soak's verdict. `trials` counts the inconclusive ones too."""
    possible = [(one.name, name) for one in dimensions for name in one.choices]
    short = [value for value in possible if tried.values[value] < minimum.each]
    known = set(possible)
    pairs_tried = sum(one in known and other in known for one, other in tried.pairs)
    pairs_possible = sum(_pairs(*two) for two in itertools.combinations(dimensions, 2))
    missed = []
    if trials - inconclusive < minimum.trials:
        missed.append(f"{counted(trials - inconclusive, 'trial')} of the {minimum.trials:,} needed")
    if _is_below(len(possible) - len(short), minimum.values, len(possible)):
        few = "no trial" if minimum.each == 1 else f"fewer than {minimum.each} trials"
        axis, name = min(short, key=lambda value: len("".join(value)))
        missed.append(f"{len(short)} of {len(possible)} values had {few}, such as {axis} = {name}")
    if _is_below(pairs_tried, minimum.pairs, pairs_possible):
        share = f"{minimum.pairs:.0%}"
        missed.append(f"{pairs_tried:,} of {pairs_possible:,} pairs were tried, under {share}")
    if inconclusive > minimum.inconclusive * trials:
        share = f"{minimum.inconclusive:.0%}"
        missed.append(f"{inconclusive:,} of {counted(trials, 'trial')} said nothing, over {share}")
    return SoakCoverage(
        met=not missed,
        missed=missed,
        values_tried=sum(value in tried.values for value in possible),
        values_possible=len(possible),
        pairs_tried=pairs_tried,
        pairs_possible=pairs_possible,
        table=[
            CoveredValue(
                axis=one.name,
                value=name,
                trials=tried.values[one.name, name],
                failed=failed.values[one.name, name],
                skipped=name in one.skipped,
            )
            for one in dimensions
            for name in (*one.choices, *one.skipped)
        ],
    )


def _is_below(count: int, share: float, total: int) -> bool:
    """Allows for the rounding error of a share such as 80%."""
    return count < share * total - 1e-9


def _pairs(one: Dimension, other: Dimension) -> int:
    """How many pairs of values two axes have. Some may rule each other out, so it is a bound."""
    if one.name == CASE:
        return len(other.cases) * len(other.choices)
    return len(one.choices) * len(other.choices) if one.cases & other.cases else 0
