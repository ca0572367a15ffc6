"""Recovers the codes of a run that was stored without them, from the words of that release.

The words here are those in old folders. Do not change them when a message is reworded.
"""

from collections.abc import Sequence

_UNFINISHED = "the driver was killed, could no longer write here, or is still running"
_STUCK = "may still be in force"


def reason_code(reason: str) -> str | None:
    if reason == _UNFINISHED:
        return "unfinished"
    return reason.partition(" ")[0] if reason.startswith("require.") else None


def stuck_faults(warnings: Sequence[str]) -> list[str]:
    return [warning for warning in warnings if _STUCK in warning]
