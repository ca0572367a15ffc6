import gzip
import json
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from stress.history.parquet import schema_of
from stress.history.records import FailureRow
from stress.scenario.loading import load_scenario

TIMEOUT = "Warning: DeepEP timeout for dispatch receive, rank 1, local_expert_idx 0, src_rank 6\n"
TRAP = "[rank1]: RuntimeError: CUDA error: unspecified launch failure\n"


def triage(*arguments, stdin=b"", python=()):
    command = [sys.executable, *python, "-m", "stress", "triage", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=60)


def test_json_a_scenario_and_the_table_from_a_folder(tmp_path):
    logs = tmp_path / "logs"
    (logs / "node-0").mkdir(parents=True)
    (logs / "node-0" / "out.gz").write_bytes(gzip.compress(f"up\n{TIMEOUT}".encode()))
    (logs / "err.log").write_text(TRAP)
    (logs / "core").write_bytes(b"\x7fELF CUDA out of memory")
    os.mkfifo(logs / "pipe")
    scenario = tmp_path / "aimed.yaml"
    done = triage(logs, "--json", "--scenario", scenario, "--out", tmp_path, "--run-id", "t1")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["failure"]["kind"], found["failure"]["phase"]) == ("ep_timeout", "dispatch")
    assert found["consequences"] == ["launch_failure"]
    assert (found["reporters"], found["awaited"]) == ([1], [6])
    assert "core dump" in found["caveats"][0]
    hunt = load_scenario(found["scenario"])
    assert (hunt.faults, hunt.hunt[0], hunt.workload.routing.rank) == ([], "ep_timeout", 6)
    table = pq.read_table(f"{found['path']}/failures")
    assert table.schema.names == schema_of(FailureRow).names
    assert table.select(["kind", "rank", "first", "awaited", "line"]).to_pylist() == [
        {"kind": "ep_timeout", "rank": 1, "first": True, "awaited": [6], "line": 2},
        {"kind": "launch_failure", "rank": 1, "first": False, "awaited": [], "line": 1},
    ]


def test_a_drill_injects_the_symptom(tmp_path):
    triage("-", "--drill", "--scenario", tmp_path / "a.yaml", stdin=TIMEOUT.encode())
    drill = load_scenario(tmp_path / "a.yaml")
    assert (drill.faults[0].rank, drill.hunt) == (6, None)


def test_standard_input_with_nothing_heavy_imported():
    done = triage("-", stdin=gzip.compress(TIMEOUT.encode()), python=("-X", "importtime"))
    assert b"rank 1 -> rank 6  (<stdin>:1)" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "re2" in imported
    assert not imported & {"torch", "ray", "pyarrow", "pydantic", "numpy"}


def test_a_healthy_log_exits_0_and_gets_no_scenario(tmp_path):
    done = triage("-", "--json", "--scenario", tmp_path / "a.yaml", stdin=b"all is well\n")
    found = json.loads(done.stdout)
    assert (done.returncode, found["failure"], found["scenario"]) == (0, None, None)
    assert not (tmp_path / "a.yaml").exists()


def test_control_sequences_in_a_log_or_its_name_never_reach_the_terminal(tmp_path):
    log = tmp_path / "a\x1b[2J\n.log"
    log.write_bytes(TRAP.strip().encode() + b" \x1b]52;c;AAAA \x1bc \x08\x07 \xc2\x9b2J\n")
    done = triage(tmp_path, "--scenario", tmp_path / "a.yaml")
    text = (done.stdout + done.stderr).decode() + (tmp_path / "a.yaml").read_text()
    assert "launch_failure" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["{}/missing.log"], "no such file"),
        (["-", "--drill"], "--scenario is missing"),
        (["{}/empty"], "holds no files"),
        (["{}/a.zip"], "unpack it first"),
        (["{}/bad.gz"], "bad.gz"),
        (["--scenario", "{}/a.log", "{}/a.log"], "one of the logs"),
        (["--scenario", "{}/a.log", "-"], "not a YAML file"),
        (["--scenario", "{}/missing/a.yaml", "{}/a.log"], "cannot be written"),
        (["--out", "{}/a.log", "{}/a.log"], "cannot be written"),
        (["--out", "{}", "--run-id", "../x", "{}/a.log"], "--run-id"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, arguments, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.log").write_text(TRAP)
    (tmp_path / "a.zip").write_bytes(b"PK\x03\x04")
    (tmp_path / "bad.gz").write_bytes(b"\x1f\x8b not really")
    done = triage(*(argument.format(tmp_path) for argument in arguments))
    assert (done.returncode, words in done.stderr.decode()) == (2, True), done.stderr
    assert (tmp_path / "a.log").read_text() == TRAP
