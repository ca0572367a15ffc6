"""Reads JSON, and refuses a key that is given twice."""

import json
from typing import Any


def parse_json(text: str) -> Any:
    """Raises `ValueError`, also for a key that is given twice."""
    try:
        return json.loads(text, object_pairs_hook=_each_key_once)
    except RecursionError:
        raise ValueError("it nests too deep") from None


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r:.60} is given twice")
        mapping[key] = value
    return mapping
