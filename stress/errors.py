"""The errors that reach a user as a message. Any other exception is a bug in epstress."""

import difflib
from collections.abc import Iterable


class BadInput(Exception):
    """The user's file, flag or destination cannot be used. Exit code 2."""


class CannotStart(Exception):
    """The input is fine, but this machine or cluster lacks something. The run is inconclusive."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `word`, or all of them if none is near."""
    names = sorted(set(valid))
    near = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.55)
    near = near or [name for name in names if len(word) > 2 and word.lower() in name]
    return f"Did you mean '{near[0]}'?" if near else f"Valid: {', '.join(names)}."
