"""The evidence of a failed run as a file in its folder, from which blame can be computed again."""

import dataclasses
import gzip
import json
from typing import Any

from pydantic import TypeAdapter

from stress.analysis.evidence import Evidence

EVIDENCE_NAME = "evidence.json.gz"


def dump_evidence(evidence: Evidence) -> bytes:
    # Unlike pydantic's, this encoder takes any text that a back end may have printed.
    return gzip.compress(json.dumps(dataclasses.asdict(evidence), default=_as_json).encode())


def load_evidence(data: bytes) -> Evidence:
    return TypeAdapter(Evidence).validate_python(json.loads(gzip.decompress(data)))


def _as_json(value: Any) -> Any:
    """A set, or a number of NumPy's."""
    return sorted(value) if isinstance(value, frozenset) else value.item()
