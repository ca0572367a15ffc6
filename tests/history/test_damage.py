"""A damaged part costs its own rows and no others, and is named."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stress import api
from stress.history.parquet import encode
from stress.history.reader import Folder
from stress.history.records import PhaseRow
from stress.history.writer import HistoryWriter
from tests.history.folders import write_run
from tests.query.test_query import query

PART = "phases/part-000001.parquet"
DAMAGE = {
    "cut short": lambda part: part.write_bytes(part.read_bytes()[:900]),
    "empty": lambda part: part.write_bytes(b""),
    "zeroed within": lambda part: part.write_bytes(b"PAR1" + bytes(600) + part.read_bytes()[604:]),
    "of other types": lambda part: pq.write_table(pa.table({"rank": ["one"]}), part),
    "missing": lambda part: part.unlink(),
}


@pytest.fixture(params=DAMAGE)
def results(tmp_path, request):
    for name in ("damaged", "whole"):
        store = write_run(tmp_path, name)
        for rank in range(3):
            row = PhaseRow(rank=rank, detail="summary", phase="dispatch", enter_s=0, clock="host")
            store.put(f"phases/part-{rank:06d}.parquet", encode(PhaseRow, name, [row]))
    DAMAGE[request.param](tmp_path / "damaged" / PART)
    return tmp_path


def test_the_api_gives_the_other_rows_and_warns(results):
    with pytest.warns(UserWarning, match=f"damaged/{PART}"):
        table = api.load(results / "damaged").table("phases")
    assert table["rank"].to_pylist() == [0, 2]


def test_one_flipped_bit_in_a_value_is_found_by_the_checksum(tmp_path):
    row = PhaseRow(rank=0, detail="summary", phase="a phase to find", enter_s=0, clock="host")
    part = encode(PhaseRow, "run", [row])
    assert part.count(b"to find") == 1
    write_run(tmp_path, "run").put("phases/part-000000.parquet", part.replace(b"find", b"fine"))
    with pytest.warns(UserWarning, match="phases/part-000000.parquet"):
        assert not len(api.load(tmp_path / "run").table("phases"))
    document = json.loads(query(tmp_path, "select phase from phases", "--json").stdout)
    assert (document["rows"], len(document["skipped"])) == ([], 1)


@pytest.mark.parametrize("copies", [1, 5000])
def test_a_query_answers_from_the_other_parts_and_runs(results, copies):
    done = query(results, f"select folder, rank from phases, range({copies})", "--json")
    document = json.loads(done.stdout)
    due = [("damaged", 0), ("damaged", 2), ("whole", 0), ("whole", 1), ("whole", 2)]
    assert sorted(tuple(row.values()) for row in document["rows"]) == sorted(due * copies)
    (skipped,) = document["skipped"]
    assert f"damaged/{PART}" in skipped and skipped in done.stderr


@pytest.mark.parametrize("lost", ["phases/part-000001.parquet", "failures/part-000000.parquet"])
def test_a_tables_last_or_only_part_is_missed_too(tmp_path, lost):
    history = HistoryWriter(write_run(tmp_path, "run"), "run")
    for rank in range(2):
        row = PhaseRow(rank=rank, detail="summary", phase="dispatch", enter_s=0, clock="host")
        history.append([row])
        history.flush()
    history.start()
    assert history.close() and not Folder.open(str(tmp_path / "run")).check_parts()
    (tmp_path / "run" / lost).unlink()
    with pytest.warns(UserWarning, match=f"{lost}: this part is missing"):
        api.load(tmp_path / "run").table(lost.partition("/")[0])
    assert "run" in "".join(json.loads(query(tmp_path, "from runs", "--json").stdout)["skipped"])
    (tmp_path / "run" / "parts.json").write_text("{")
    (said,) = [one for one in Folder.open(str(tmp_path / "run")).check_parts() if "json" in one]
    assert said.endswith("parts.json: damaged, so a missing part may go unseen")


def test_a_damaged_verdict_costs_only_its_own_trial(tmp_path):
    write_run(tmp_path, "series", type="repeat")
    for name in ("cut", "whole"):
        write_run(tmp_path / "series" / "trials", name)
    (tmp_path / "series/trials/cut/verdict.json").write_text('{"format"')
    with pytest.warns(UserWarning, match="cut/verdict.json"):
        assert [trial.run_id for trial in api.load(tmp_path / "series").trials()] == ["whole"]
