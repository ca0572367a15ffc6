import json
import shutil

import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from stress import api
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.records import FORMAT
from stress.history.store import Store
from tests.history.folders import FORMAT_1, write_run


@pytest.mark.parametrize("spell", [str, lambda p: f"{p}/", lambda p: f"{p}/verdict.json"])
def test_a_run_is_opened_by_path_or_uri_and_knows_where_it_is_now(spell):
    for location in (FORMAT_1, FORMAT_1.as_uri()):
        folder = Folder.open(spell(location))
        assert (folder.location, folder.name) == (str(FORMAT_1.resolve()), "format-1")
        assert folder.verdict["path"] != folder.location


def test_columns_and_rows_can_be_chosen():
    table = Folder.open(str(FORMAT_1)).table("faults", ["rank"], ds.field("event") == "fired")
    assert table.to_pylist() == [{"rank": 3}]


def test_what_a_killed_driver_leaves_is_read(tmp_path):
    store = write_run(tmp_path, "cut")
    store.put("ranks/.part-000001.parquet.7.tmp", b"PAR1 half")
    folder = Folder.open(store.location)
    assert folder.table("ranks").num_rows == 3
    assert folder.table("phases").num_rows == 0 and "p99_s" in folder.table("phases").column_names
    assert folder.read("logs/rank-0.log") is None


def test_a_column_that_an_older_run_lacks_is_null(tmp_path):
    write_run(tmp_path, "old")
    part = tmp_path / "old/ranks/part-000000.parquet"
    pq.write_table(pq.read_table(part).drop_columns(["host"]), part)
    assert Folder.open(str(tmp_path / "old")).table("ranks")["host"].to_pylist() == [None] * 3


def test_a_reopened_store_keeps_its_files_and_its_trials_are_listed_in_order(tmp_path):
    write_run(tmp_path, "soak", type="soak")
    with pytest.raises(BadInput, match="exists already"):
        Store(str(tmp_path), "soak")
    Store(str(tmp_path), "soak", existing=True).put("trials/3/logs/no-verdict-yet", b"")
    for name in "21":
        write_run(tmp_path / "soak/trials", name, failure="stall" if name == "2" else None)
    trials = api.load(tmp_path / "soak").trials()
    assert [(trial.run_id, bool(trial)) for trial in trials] == [("1", True), ("2", False)]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("verdict.json", b'{"format": 1, "ver', "verdict.json: damaged"),
        ("verdict.json", b"\xff\xfe\x00", "verdict.json: damaged"),
        ("verdict.json", b"[]", "epstress did not write this"),
        ("verdict.json", b'{"format": 1}', "has no 'run_id'"),
        ("verdict.json", json.dumps({"format": FORMAT + 1}).encode(), "Upgrade epstress"),
    ],
)
def test_a_damaged_or_newer_run_is_bad_input(tmp_path, name, data, message):
    shutil.copytree(FORMAT_1, tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(data)
    with pytest.raises(BadInput, match=message):
        api.load(tmp_path / "run").table("faults")


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "name is empty"),
        (f"{FORMAT_1}-not", "no such folder"),
        (f"{FORMAT_1}/scenario.yaml", "is a file"),
        (str(FORMAT_1.parent), "not a run. It holds runs, such as .*format-1"),
        ("nosuch://name:hunter2@x/y", "^nosuch://x/y: cannot be read(?!.*hunter2)"),
    ],
)
def test_what_is_no_run_is_named_as_such(location, message):
    with pytest.raises(BadInput, match=message):
        Folder.open(location)


@pytest.mark.parametrize("name", ["", "isolate.json"])
def test_the_folder_of_an_isolation_is_loaded_with_its_trials(tmp_path, name):
    isolation = {"format": 1, "run_id": "hosts", "verdict": "fail", "reason": "drain 1 node"}
    (tmp_path / "isolate.json").write_text(json.dumps(isolation))
    write_run(tmp_path, "0000-a", hosts="a")
    write_run(tmp_path, "0001-b", hosts="b", failure="stall")
    result = api.load(tmp_path / name)
    assert (bool(result), result.reason, result.failure) == (False, "drain 1 node", None)
    assert [trial.verdict for trial in result.trials()] == ["pass", "fail"]
    assert result.table("ranks")["host"].to_pylist() == ["a", "b"]
