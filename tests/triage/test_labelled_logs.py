"""Whole logs in the libraries' formats. The labels in `expected.json` are model-labelled."""

import json
from pathlib import Path

import pytest
from stress.triage.diagnose.diagnosis import triage

LOGS = Path(__file__).with_name("logs")
LABELS = json.loads((LOGS / "expected.json").read_text())
# Whom these accuse, although their labels have no awaited rank.
ALSO_SUSPECTED = {"deepep-gin-signal.log": [18], "deepgemm-nvlink-barrier.log": [2]}


def test_every_log_has_a_label():
    assert {path.name for path in LOGS.glob("*.log")} == set(LABELS)


@pytest.mark.parametrize("name", LABELS)
def test_a_log_comes_out_as_labelled(name):
    found, label = triage(LOGS / name), LABELS[name]
    assert (found.failure and found.failure.kind) == label["kind"]
    assert set(found.consequences) >= set(label["consequences"])
    for field in label.keys() & {"reporters", "awaited"}:
        assert getattr(found, field) == label[field]
    suspected = [rank for suspect in found.suspects for rank in suspect.ranks]
    awaited = [] if name.startswith("pyspy") else label.get("awaited", [])
    assert suspected == ALSO_SUSPECTED.get(name, awaited)
