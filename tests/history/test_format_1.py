"""Every later release reads what the first one wrote."""

import json

import pyarrow.parquet as pq
import pytest
import yaml
from click.testing import CliRunner

from stress import api
from stress.cli.report import command as report
from stress.history.reader import Folder
from stress.query.engine import answer
from stress.query.finding import find_runs
from stress.query.named import NAMED, sql_of
from stress.scenario.loading import dump_scenario, load_scenario
from tests.history.folders import FORMAT_1

TABLES = ("runs", "ranks", "phases", "traffic", "faults", "failures", "nics", "xids")


def ask(sql):
    with answer(sql_of(sql), find_runs(str(FORMAT_1))) as result:
        return [dict(zip(result.columns, row, strict=True)) for row in result.rows]


@pytest.mark.parametrize("name", TABLES)
def test_every_row_and_column_is_read_as_it_was_written(name):
    written = pq.read_table(FORMAT_1 / name)
    assert written.num_rows or name == "xids"
    assert Folder.open(str(FORMAT_1)).table(name, written.column_names).equals(written)
    counts = ", ".join(f'count("{column}") as "{column}"' for column in written.column_names)
    assert ask(f"select {counts} from {name}") == [
        {column: len(written) - written[column].null_count for column in written.column_names}
    ]


def test_its_verdict_is_understood():
    result = api.load(FORMAT_1)
    assert (result.verdict, result.outcome, result.steps_completed) == ("fail", "failed", 4)
    assert (result.failure.kind, result.failure.step, result.failure.phase) == (
        "stall",
        4,
        "dispatch",
    )
    assert (result.culprit.kind, result.culprit.ranks, result.culprit.nodes) == ("rank", [3], [1])
    assert not result and "culprit rank 3" in repr(result)


def test_every_named_query_has_an_answer():
    answers = {name: ask(name) for name in NAMED}
    assert all(answers.values())
    blamed = [(row["nodes"], row["blamed"]) for row in answers["timeouts-by-node"]]
    assert blamed == [([1], 1), ([0], 0)]


def test_it_is_reported(tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    line = [str(FORMAT_1), "--html", str(page), "--trace", str(trace), "--json"]
    done = CliRunner().invoke(report, line, standalone_mode=False, catch_exceptions=False)
    assert done.return_value == 1 and "rank 3 on node 1" in done.stderr
    assert json.loads(done.stdout) == json.loads((FORMAT_1 / "verdict.json").read_text())
    assert "rank 3 is stopped by a signal" in page.read_text()
    events = json.loads(trace.read_text())["traceEvents"]
    assert len({(one["pid"], one["tid"]) for one in events if one["name"] == "dispatch"}) == 4


def holds(now, then):
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_its_scenario_replays_with_every_key_as_it_was():
    then = yaml.safe_load((FORMAT_1 / "scenario.yaml").read_text())
    assert holds(yaml.safe_load(dump_scenario(load_scenario(FORMAT_1))), then)
