"""`epstress report` on folders that are whole, moved, cut short and damaged."""

import itertools
import json
import shutil
import sys

import pytest
from pyarrow import fs

from stress.report.results import open_result
from tests.history.test_store import s3  # noqa: F401
from tests.report.histories import History


@pytest.fixture
def stall(tmp_path):
    return History(tmp_path / "stall").last_rounds().frozen(2).write()


def rewrite(folder, **changes):
    file = folder / "verdict.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("fail", 1), ("inconclusive", 3)])
def test_json_is_the_file_and_the_exit_code_its_verdict(report, stall, tmp_path, verdict, code):
    rewrite(stall, verdict=verdict)
    got, out, err = report(stall.as_uri(), "--json", "--html", tmp_path / "new" / "page.html")
    assert (got, json.loads(out)) == (code, json.loads((stall / "verdict.json").read_text()))
    assert "rank 2 on node 1" in err
    assert "Rank 2 on node 1" in (tmp_path / "new" / "page.html").read_text()


def test_a_folder_that_was_moved_is_replayed_from_where_it_is(report, stall, tmp_path):
    moved = shutil.move(stall, tmp_path / "some where")
    assert f"epstress run '{moved}'" in report(moved / "verdict.json")[1]


def test_a_run_killed_before_any_table_still_has_a_page_and_a_trace(report, traced, tmp_path):
    folder = History(tmp_path / "killed").write()
    shutil.rmtree(folder / "ranks")
    rewrite(folder, verdict="inconclusive", outcome="interrupted", first_step_s=None)
    assert report(folder, "--html", tmp_path / "page.html")[0] == 3
    page = (tmp_path / "page.html").read_text()
    assert "Cut short after 20 steps" in page
    assert "Clean for" not in page
    assert {event["ph"] for event in traced(folder)} == {"M"}


def test_a_campaign_of_a_later_release_gets_a_summary_and_no_page(report, stall, tmp_path):
    head = {"format": 1, "run_id": "a", "verdict": "fail", "reason": "found it", "type": "bisect"}
    (tmp_path / "verdict.json").write_text(json.dumps(head))
    code, out, _ = report(tmp_path)
    assert code == 1 and out.startswith("FAIL  found it")
    code, _, err = report(tmp_path, "--html", tmp_path / "page.html")
    assert code == 2 and f"such as {stall}" in err


def test_fields_and_words_of_a_later_release_are_kept(report, stall):
    failure = json.loads((stall / "verdict.json").read_text())["failure"]
    rewrite(stall, later={"a": 1}, failure=failure | {"kind": "gremlins", "later": [2]})
    written = json.loads((stall / "verdict.json").read_text())
    code, out, err = report(stall, "--json")
    assert (code, json.loads(out)) == (1, written) and "gremlins in dispatch" in err
    assert open_result(str(stall)).result.as_json() == written


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"format": 2}, "Upgrade epstress"),
        ({"verdict": "fine"}, "damaged: verdict"),
        ({"faults": None}, "damaged: faults"),
        ({"rerun": 3}, "damaged: rerun"),
        ({"ranks": 5}, "do not divide"),
        ({"culprit": None}, "come together"),
        ({"hardware": {}}, "has no 'xids'"),
    ],
)
def test_a_verdict_that_cannot_be_trusted_is_bad_input(report, stall, changes, said):
    rewrite(stall, **changes)
    code, _, err = report(stall)
    assert code == 2 and said in err


@pytest.mark.parametrize("flag", ["--html", "--trace"])
def test_a_damaged_part_is_named_and_the_others_are_shown(report, stall, tmp_path, flag):
    report(stall, flag, tmp_path / "whole")
    (stall / "phases" / "part-000001.parquet").write_bytes(b"PAR1 and no more than PAR1")
    code, out, err = report(stall, flag, tmp_path / "damaged")
    assert code == 1 and "part-000001.parquet" in err and "rank 2" in out
    whole, damaged = ((tmp_path / name).read_text() for name in ("whole", "damaged"))
    (said,) = set(damaged.splitlines()) - set(whole.splitlines())
    assert "part-000001.parquet" in said


def test_a_part_that_was_cut_short_is_named_without_a_page(report, stall):
    (stall / "traffic" / "part-000000.parquet").write_bytes(b"PAR1")
    assert "traffic/part-000000.parquet" in report(stall)[2]


def test_an_earlier_file_is_kept_if_the_new_one_cannot_be_made(report, stall, tmp_path):
    (stall / "failures").rename(tmp_path / "aside")
    (stall / "failures").write_text("not a folder")
    (tmp_path / "kept").write_text("earlier")
    assert report(stall, "--trace", tmp_path / "kept")[0] == 2
    assert (tmp_path / "kept").read_text() == "earlier"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["aside", "kept", "stall"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("{}/verdict.json", "own history"),
        ("{}/verdict.json/page.html", "cannot be written"),
        ("{}", "is a directory"),
        ("s3://bucket/page.html", "local file"),
    ],
)
def test_a_destination_that_will_not_do_is_refused(report, stall, name, said):
    code, _, err = report(stall, "--html", name.format(stall))
    assert code == 2 and said in err


def test_only_the_page_needs_the_chart_library(report, stall, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert report(stall, "--trace", tmp_path / "trace.json")[0] == 1
    code, _, err = report(stall, "--html", tmp_path / "page.html")
    assert code == 2 and "pip install plotly\n" in err


def test_the_trace_has_each_call_once_on_its_ranks_thread(traced, tmp_path):
    history = History(tmp_path / "run").last_rounds(2).summary(0, "combine", 1.0, 1.1, 2e-3)
    for detail in ("first", "slowest"):
        history.call(0, "dispatch", 1.0, 2.0, detail=detail, step=0)
    history.call(0, "dispatch", 1.5, 2.5, detail="first", step=0, microbatch=1)
    events = traced(history.frozen(2).write())
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    calls = [event for event in events if event["ph"] == "X"]
    assert len(calls) == 4 * 6 + 2 + 3
    unfinished = {names[e["tid"]]: e["dur"] for e in calls if "unfinished" in e["name"]}
    assert unfinished == pytest.approx({f"rank {rank}": 3e6 for rank in (0, 1, 3)}, rel=1e-4)
    for tid in names:
        own = [(e["ts"], e["ts"] + e["dur"]) for e in calls if e["tid"] == tid]
        assert all(end <= start + 0.01 for (_, end), (start, _) in itertools.pairwise(own))
    instants = {e["name"]: names.get(e["tid"]) for e in events if e["ph"] == "i"}
    assert instants == {"injected freeze fired": "rank 2 (culprit)", "first cause: stall": None}
    counters = {e["name"]: e["args"]["us"] for e in events if e["ph"] == "C"}
    assert counters == {"combine p50": 2000, "combine max": 6000}


def test_a_run_in_a_bucket_gives_the_same_trace_and_shows_no_password(report, traced, stall, s3):  # noqa: F811
    fs.copy_files(str(stall), "bucket/stall", destination_filesystem=s3.files)
    assert traced(s3.uri("bucket/stall")) == traced(stall)
    page = stall.parent / "page.html"
    code, out, err = report(s3.uri("bucket/stall"), "--html", page)
    assert code == 1 and "epstress run 's3://bucket/stall" in out
    assert "hunter2" not in out + err + page.read_text()


def test_a_page_says_which_tables_are_lost(report, stall, tmp_path):
    page = tmp_path / "page.html"
    report(stall, "--html", page)
    assert "has lost" not in page.read_text()
    shutil.rmtree(stall / "failures")
    assert report(stall, "--html", page)[0] == 1
    assert "has gaps: failures." in page.read_text()
    assert "Nothing wrong" not in page.read_text()
