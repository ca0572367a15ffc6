"""A value that does not fit its column costs as little as it can, and never supports a pass."""

import json

import pyarrow.parquet as pq
import pytest

from stress.history.records import FailureRow, RankRow
from stress.history.store import Store
from stress.history.writer import HistoryWriter


def written(tmp_path, verdict, **rank):
    writer = HistoryWriter(Store(str(tmp_path), "r"), "r")
    writer.put_verdict({"verdict": "inconclusive"})
    writer.start()
    writer.replace(RankRow, [RankRow(rank=0, node=0, local_rank=0, **rank)])
    writer.replace(FailureRow, [FailureRow(kind="stall", message="kept", source="watchdog")])
    writer.put_verdict({"verdict": verdict})
    complete = writer.close()
    assert pq.read_table(tmp_path / "r/failures")["message"].to_pylist() == ["kept"]
    return complete, writer.error, json.loads((tmp_path / "r/verdict.json").read_text())["verdict"]


def test_anything_in_a_place_for_text_is_stored_as_text(tmp_path):
    assert written(tmp_path, "pass", versions={"nccl": 22703, 1: [2]}) == (True, None, "pass")
    stored = pq.read_table(tmp_path / "r/ranks")["versions"].to_pylist()
    assert stored == [[("nccl", "22703"), ("1", "[2]")]]


@pytest.mark.parametrize(("verdict", "stored"), [("pass", "inconclusive"), ("fail", "fail")])
def test_a_part_that_cannot_be_encoded_spares_the_others(tmp_path, verdict, stored):
    complete, error, found = written(tmp_path, verdict, pid=2**70)
    assert (complete, found) == (False, stored)
    assert error.startswith("ranks/part-000000.parquet could not be encoded")
