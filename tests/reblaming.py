"""Computes blame again from stored folders, and holds it against their verdicts."""

import json

from stress.analysis.conclusion import conclude
from stress.analysis.stored_evidence import EVIDENCE_NAME, load_evidence


def assert_blame_follows_from_stored_evidence(folder):
    for path in folder.rglob(EVIDENCE_NAME):
        try:
            verdict = json.loads(path.with_name("verdict.json").read_text())
        except (OSError, ValueError):
            # Some tests damage a folder on purpose.
            continue
        if failure := verdict.get("failure"):
            again = conclude(load_evidence(path.read_bytes()))
            assert _first(again.first) == [failure[key] for key in ("kind", "step", "message")]
            assert _culprit(again.culprit) == [
                verdict["culprit"].get(key, [])
                for key in ("kind", "ranks", "nodes", "suspects", "evidence")
            ], path


def _first(row):
    return [row.kind, row.step, row.message]


def _culprit(one):
    return [one.kind, *map(list, (one.ranks, one.nodes, one.suspects, one.evidence))]
