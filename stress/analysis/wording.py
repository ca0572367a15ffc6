"""Lists of ranks and nodes as people read them."""

import itertools
from collections.abc import Iterable

_MAX_RUNS = 8


def numbered(noun: str, numbers: Iterable[int | None]) -> str:
    """`rank 5`, or `ranks 0-4, 6, 7`."""
    ordered = sorted({number for number in numbers if number is not None})
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(parts) > _MAX_RUNS:
        parts[_MAX_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"{noun}{'' if len(ordered) == 1 else 's'} {', '.join(parts)}"


NOTHING_LEARNT = "a fault caused the failure, so it says nothing of any real cause"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_of(nodes: int, ranks: int) -> str:
    return f"{counted(nodes, 'node')} x {counted(ranks // nodes, 'rank')}"
