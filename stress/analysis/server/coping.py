"""How a server bore its failure, and whether that is within `expect.server`."""

import itertools
from collections.abc import Iterator, Sequence

from stress.history.records import HealthRow
from stress.history.results.server import Coping
from stress.scenario.server import ExpectedCoping


def health_wrong_s(checks: Sequence[HealthRow], start_s: float, end_s: float) -> float:
    """For how long within that outage /health answered 200. An answer holds until the next."""
    edges = itertools.pairwise([*(check.time_s for check in checks), end_s])
    return sum(
        max(0.0, min(end_s, until_s) - max(start_s, from_s))
        for check, (from_s, until_s) in zip(checks, edges, strict=True)
        if check.status == 200
    )


def health_down_s(checks: Sequence[HealthRow]) -> float:
    """For how long /health did not answer 200."""
    pairs = itertools.pairwise(checks)
    return sum(then.time_s - check.time_s for check, then in pairs if check.status != 200)


def unmet_bounds(expected: ExpectedCoping, coping: Coping, a_process_died: bool) -> Iterator[str]:
    if expected.health_wrong is not None and coping.health_wrong_s > expected.health_wrong:
        yield f"health_wrong is {expected.health_wrong:g} s, and was {coping.health_wrong_s:.1f} s"
    for key in ("hung_requests", "silent_failures", "leftovers"):
        most, seen = getattr(expected, key), getattr(coping, key)
        count = len(seen) if isinstance(seen, list) else seen
        if most is not None and count > most:
            yield f"{key} is {most}, and there were {count}"
    if expected.exit_code is not None:
        codes = [code for code in coping.exit_codes if code is not None]
        for code in codes:
            if code == 0 if expected.exit_code == "nonzero" else code != expected.exit_code:
                yield f"exit_code is {expected.exit_code}, and the server exited with {code}"
        if a_process_died and not codes:
            yield f"exit_code is {expected.exit_code}, and the server did not exit"
    if expected.recovery is not None:
        if coping.recovery_s is None:
            yield f"recovery is {expected.recovery:g} s, and the server did not recover"
        elif coping.recovery_s > expected.recovery:
            yield f"recovery is {expected.recovery:g} s, and took {coping.recovery_s:.1f} s"
