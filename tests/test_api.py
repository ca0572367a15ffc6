"""`stress.api.run`, on the tests' own Ray."""

import contextlib
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stress import api
from stress.runner.interrupt import Interrupt
from tests.history.folders import write_run
from tests.running import ROOT, SMALL


@pytest.fixture
def shared_ray(cluster, monkeypatch):
    monkeypatch.setattr("stress.launch.cluster.Cluster", lambda _: contextlib.nullcontext(cluster))


def test_the_pytest_example_passes(shared_ray, tmp_path):
    runpy.run_path(str(ROOT / "examples/test_release.py"))["test_a_dead_rank_is_named"](tmp_path)


def test_keys_and_overrides_are_run_and_an_unfired_fault_is_not_true(shared_ray, tmp_path):
    changes = {"workload.steps": 2, "faults": [{"kind": "kill", "rank": 0, "step": 9}]}
    result = api.run(SMALL, changes, out=tmp_path, run_id="a", labels={"image": "x"})
    assert (bool(result), result.verdict, result.steps_completed) == (False, "inconclusive", 2)
    assert (result.failure, result.culprit, result.path) == (None, None, str(tmp_path / "a"))
    assert result.table("runs")["labels"].to_pylist() == [[("image", "x")]]
    assert api.load(tmp_path / "a").document == result.document


def test_ctrl_c_saves_the_run_and_then_reaches_the_caller(shared_ray, tmp_path, monkeypatch):
    check = Interrupt.check

    def after_a_signal(interrupt):
        if interrupt.reason is None:
            signal.raise_signal(signal.SIGINT)
        check(interrupt)

    monkeypatch.setattr(Interrupt, "check", after_a_signal)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            api.run(SMALL, out=tmp_path, run_id="a")
    finally:
        signal.signal(signal.SIGINT, before)
    assert "interrupted by SIGINT" in api.load(tmp_path / "a").reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"sed": 1},), "Did you mean 'seed'"),
        (({"seed": {1}},), "text, numbers, lists and mappings"),
        (("skewed", {"workload.steps": -1}), "--set workload.steps=-1"),
        ((Path("no-such.yaml"),), "no such file"),
    ],
)
def test_bad_input_is_raised_and_leaves_no_folder(tmp_path, arguments, message):
    with pytest.raises(api.BadInput, match=message):
        api.run(*arguments, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_rank_that_imports_it_gets_nothing_heavy():
    heavy = "{'ray', 'torch', 'duckdb', 'pyarrow'}"
    program = f"import sys, stress.api; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_text_in_overrides_is_not_read_as_yaml():
    changes = {"name": "fix #12: [x]", "env.A": "a: b", "deadlines.step": "2 min", "seed": "7"}
    made = api._scenario(SMALL, changes)
    seen = (made.name, made.env, made.deadlines.step, made.seed)
    assert seen == ("fix #12: [x]", {"A": "a: b"}, 120, 7)


def test_a_campaigns_table_has_its_trials_rows(tmp_path):
    write_run(tmp_path, "soak", hosts=(), type="soak")
    for name in ("1", "2"):
        write_run(tmp_path / "soak/trials", name, failure="stall")
    assert api.load(tmp_path / "soak").table("failures")["run_id"].to_pylist() == ["1", "2"]
