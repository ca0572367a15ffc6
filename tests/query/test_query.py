import csv
import io
import json
import os
import shutil

import pytest
from click.testing import CliRunner

from stress.cli.query import command
from stress.errors import BadInput
from stress.history.records import FailureRow, PhaseRow, TrafficRow
from stress.query.tables import columns
from stress.triage.diagnose.diagnosis import triage
from stress.triage.failures_table import write_failures
from tests.history.folders import FORMAT_1, write_run
from tests.history.test_store import s3  # noqa: F401
from tests.running import ROOT, epstress


def query(results, *arguments, **options):
    line = ["--results", str(results), *arguments]
    return CliRunner().invoke(command, line, catch_exceptions=False, **options)


def rows(results, sql, *keys):
    found = json.loads(query(results, sql, "--json").stdout)["rows"]
    return [tuple(row[key] for key in keys or row) for row in found]


def test_runs_are_found_at_any_depth_once_and_equal_ids_do_not_mix(tmp_path):
    for soak, failure in (("it's [a]*", None), ("b", "stall")):
        write_run(tmp_path / soak, "soak", hosts=(), type="soak")
        shutil.rmtree(tmp_path / soak / "soak/runs")
        write_run(tmp_path / soak / "soak/trials", "000001", failure=failure)
    (tmp_path / "a-latest").symlink_to(tmp_path / "b")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    sql = "select folder, kind from runs left join failures using (folder) order by 1"
    assert rows(tmp_path, sql) == [
        ("b/soak/trials/000001", "stall"),
        ("it's [a]*/soak/trials/000001", None),
    ]
    sql = "select type, count(document ->> 'format') from verdicts group by 1 order by 1"
    assert rows(tmp_path, sql) == [("run", 2), ("soak", 2)]


def test_runs_in_an_object_store_are_read_and_no_secret_is_shown(s3):  # noqa: F811
    write_run(s3.uri("bucket/queried/soak/trials"), "1", failure="stall")
    sql = "select folder, kind from failures"
    assert rows(s3.uri("bucket/queried"), sql) == [("soak/trials/1", "stall")]
    with pytest.raises(BadInput, match=r"^s3://bucket/none\?[^@]*no such folder"):
        query(s3.uri("bucket/none"), sql)


def test_a_partial_copy_is_named_and_what_triage_wrote_is_read(tmp_path):
    for name in ("no-runs", "no-verdict"):
        write_run(tmp_path, name, failure="stall")
    shutil.rmtree(tmp_path / "no-runs/runs")
    (tmp_path / "no-verdict/verdict.json").unlink()
    write_failures(triage(ROOT / "examples/timeout.log"), str(tmp_path), "log")
    sql = "select distinct folder, source from failures order by 1"
    assert rows(tmp_path, sql) == [("log", "log"), ("no-runs", "watchdog")]
    assert json.loads(query(tmp_path, sql, "--json").stdout)["skipped"] == [
        f"{tmp_path}/no-runs: it lacks the tables runs",
        f"{tmp_path}/no-verdict: it has tables but no verdict.json",
    ]


def test_a_time_in_nanoseconds_is_given_to_the_microsecond():
    sql = "select timestamp_ns '2020-01-01 00:00:00.123456789'"
    assert rows(FORMAT_1, sql) == [("2020-01-01T00:00:00.123456",)]


def test_a_run_that_cannot_be_read_is_left_out_aloud(tmp_path):
    write_run(tmp_path, "good")
    write_run(tmp_path, "newer", format=99)
    done = query(tmp_path, "select folder from runs", "--json")
    assert json.loads(done.stdout)["rows"] == [{"folder": "good"}]
    assert "format 99" in done.stderr and "newer" in json.loads(done.stdout)["skipped"][0]


def test_timeouts_follow_the_host_and_tell_an_injected_one_apart(tmp_path):
    write_run(tmp_path, "1", failure="stall", culprit=("rank", [1]))
    write_run(tmp_path, "2", failure="ep_timeout", culprit=("node", [0]), hosts=("b", "a"))
    write_run(tmp_path, "3", failure="stall", culprit=("rank", [2]), injected=True)
    write_run(tmp_path, "4", failure="stall", culprit=("link", [0, 2]))
    write_run(tmp_path, "5", failure="wrong_result", culprit=("rank", [0]))
    keys = ("host", "runs", "timeouts", "blamed", "blamed_with_no_fault", "end_of_blamed_link")
    assert rows(tmp_path, "Timeouts_By_Node", *keys) == [
        ("b", 5, 4, 2, 2, 0),
        ("c", 4, 3, 1, 0, 1),
        ("a", 5, 4, 0, 0, 1),
    ]


def test_launch_failures_count_runs_and_not_ranks_or_reruns(tmp_path):
    echo = FailureRow(kind="launch_failure", message="", source="exception")
    write_run(tmp_path, "rerun")
    write_run(tmp_path, "2", torch="2.9", failure="launch_failure")
    write_run(tmp_path / "2", "rerun", torch="2.9", failure="launch_failure")
    write_run(tmp_path, "3", torch="2.9", failure="ep_timeout", rows=[echo, echo], injected=True)
    assert rows(tmp_path, "launch-failures-by-version") == [
        ("torch", "2.9", 2, 2, 1, 1),
        ("torch", "2.8", 1, 0, 0, 0),
    ]


def test_the_slowest_link_comes_first_whichever_way_round_its_hosts_were(tmp_path):
    def sent(src, dst, cycles):
        waits = {"dispatch_wait_cycles": cycles, "combine_wait_cycles": 0}
        sizes = {"rows": 10, "dispatch_bytes": 1, "combine_bytes": 2}
        return TrafficRow(time_s=0, src_rank=src, dst_rank=dst, **sizes, **waits)

    write_run(tmp_path, "1", rows=[sent(0, 1, 10), sent(2, 0, 900), sent(1, 1, 5000)])
    write_run(tmp_path, "2", hosts=("c", "b", "a"), rows=[sent(2, 0, 100)], slow_links=[[0, 1]])
    write_run(tmp_path, "3", rows=[sent(2, 1, 0)], failure="stall", culprit=("link", [1, 2]))
    keys = ("host_a", "host_b", "runs", "found_slow", "blamed", "wait_cycles_per_row", "bytes")
    assert rows(tmp_path, "slowest-links", *keys) == [
        ("b", "c", 2, 1, 1, 0, 3),
        ("a", "c", 2, 0, 0, 50, 6),
        ("a", "b", 1, 0, 0, 1, 3),
    ]


def test_latency_weighs_each_summary_by_its_calls_and_counts_no_call_twice(tmp_path):
    calls = [("summary", 3, 1e-3), ("summary", 1, 5e-3), ("slowest", 1, 5e-3)]
    common = {"rank": 0, "phase": "dispatch", "enter_s": 0, "clock": "host"}
    made = [PhaseRow(**common, detail=d, count=n, duration_s=s) for d, n, s in calls]
    write_run(tmp_path, "1", rows=made)
    assert rows(tmp_path, "latency-by-run", "calls", "mean_us") == [(4, pytest.approx(2000))]


def test_text_from_a_log_stays_text(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "\tx", 'a,"b"\r\nc', "[red]\x1b[2J'; drop table runs"]
    made = [FailureRow(kind="unknown", message=text, source="log", time_s=-1.5) for text in texts]
    write_run(tmp_path, "1", rows=made)
    sql = 'select message as "=m", time_s from failures'
    assert rows(tmp_path, sql, "=m") == [(text,) for text in texts]
    saved = query(tmp_path, sql, "--csv").stdout_bytes.decode()
    cells = [f"'{text}" for text in texts[:4]] + [texts[4], texts[5].replace("\x1b", r"\x1b")]
    assert list(csv.reader(io.StringIO(saved, newline=""))) == [
        ["'=m", "time_s"],
        *([cell, "-1.5"] for cell in cells),
    ]
    lines = query(tmp_path, "-", input=sql).stdout.splitlines()
    assert len(lines) == 2 + len(texts) and lines[-1].startswith(r"[red]\x1b[2J")


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    write_run(tmp_path, "1")
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = epstress("query", "select chr(181) as unit", "--results", tmp_path, env=env)
    assert (done.returncode, done.stdout.split()[-1]) == (0, r"\xb5")


def test_every_kind_of_value_is_json(tmp_path):
    write_run(tmp_path, "1", hosts="a")
    sql = """select started_at, versions, 1 as n, 2 as n, 'nan'::double, 2::hugeint, 1.5,
        interval 90 second, {'a': [1]} from runs join ranks using (folder)"""
    moment = "2026-01-02T03:04:05+00:00"
    assert rows(tmp_path, sql) == [(moment, {"torch": "2.8"}, 1, 2, None, 2, 1.5, 90, {"a": [1]})]


def test_a_table_says_when_it_is_cut_and_csv_is_not(tmp_path):
    write_run(tmp_path, "1")
    assert "ends at 1,000 rows" in query(tmp_path, "from range(1001)").stderr
    assert not query(tmp_path, "from range(1000)").stderr
    assert len(query(tmp_path, "from range(25000)", "--format=CSV").stdout.split()) == 25_001


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("timeout-by-nodes", "Did you mean 'timeouts-by-node'"),
        ("selct 1", "syntax error"),
        ("select hots from ranks", r"(?s)host.*query --columns"),
        (" ; ", "empty"),
        ("select '\udcff'", "not UTF-8"),
        ("select reason::int from runs", "made up"),
        ("copy runs to 'OUT/x.csv'", "reads the runs alone"),
        ("install 'OUT/x.duckdb_extension'", "no extension"),
        ("set autoinstall_known_extensions = true", "locked"),
    ],
)
def test_bad_sql_is_bad_input_and_nothing_is_written_or_installed(tmp_path, sql, message):
    write_run(tmp_path, "1")
    with pytest.raises(BadInput, match=message):
        query(tmp_path, sql.replace("OUT", str(tmp_path)))
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_csv_holds_nothing_that_a_terminal_acts_on(tmp_path):
    write_run(tmp_path, "1")
    codes = [0, 7, 8, 13, 27, 127, 0x9B, 0x202E]
    text = " || 'x' || ".join(f"chr({code})" for code in codes)
    sql = f"""select {text} as "\x1b]0;", [{text}], map([{text}], [1]), 'é' || chr(160)"""
    saved = query(tmp_path, sql, "--csv").stdout_bytes.decode().replace("\r\n", "")
    assert not set(map(chr, codes)) & set(saved)
    assert r"\x1bx\x7fx\x9b" in saved and saved.endswith("é\xa0")


def test_an_empty_folder_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="holds no run"):
        query(tmp_path, "runs")


def test_the_manual_has_every_column_as_the_schema_has_it():
    page = (ROOT / "docs/tables.md").read_text()
    missing = [
        f"{one['table']}: {line}"
        for one in columns()
        if one["column"] not in ("run_id", "format", "folder")
        for line in [
            f"| `{one['column']}` | {one['type']} | {one['unit'] or ''} | {one['meaning']} |"
        ]
        if line not in page.partition(f"## `{one['table']}`")[2].partition("\n## ")[0]
    ]
    assert not missing, "\n".join(missing)
    assert all(one["unit"] for one in columns() if one["type"] == "double")
