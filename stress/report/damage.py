"""Warnings about the parts of a history that could not be read."""

from collections.abc import Sequence

_MAX_NAMED = 5


def damage_warnings(damage: Sequence[str]) -> list[str]:
    """`damage` is that of a `Folder`. The first few parts are named, and the rest counted."""
    warnings = [f"rows are left out: {problem}" for problem in damage[:_MAX_NAMED]]
    if more := len(damage) - len(warnings):
        warnings.append(f"{more:,} more of the parts cannot be read")
    return warnings
