"""A finding that the soak's folder could not take never lets a resume pass."""

import errno
import shutil

import pytest

from stress.campaign.soak.ledger import Problem, TrialOutcome
from stress.campaign.soak.plan import SoakPlan
from stress.campaign.soak.recorder import SoakRecorder
from stress.history.store import Store
from stress.runner.run import Options
from tests.campaign.soak.soaking import campaign, ledger, run_soak
from tests.campaign.soak.test_judging import count

STALL = Problem(signature="stall in dispatch", kind="stall", message="rank 1 stood still")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """The drivers' temporary directory. Without it, a resume is as if on another machine."""
    (tmp_path / "machine").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "machine"))
    return tmp_path / "machine"


def driver(out, **plan):
    loaded = campaign(vary={"model.dtype": ["bf16", "fp8"]}, coverage={})
    return SoakRecorder(
        SoakPlan(loaded=loaded, trials=2, **plan), Options(out=str(out), run_id="s"), None
    )


def resumed(out, **plan):
    """The result of a resume in which every trial is clean."""
    record = driver(out, resume=True, **plan)
    count(record)
    count(record, "fp8")
    document = record.result(None)
    assert record.save(document) is None
    record.close()
    return document.as_json()


def lose_a_finding(out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, "the store is away")

    record = driver(out)
    count(record, word=TrialOutcome.FAILED, problems=(STALL,))
    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", refuse)
        assert "the store is away" in record.save(record.result(None))


def test_a_resume_on_the_same_machine_takes_the_finding_over_for_good(
    tmp_path, machine, monkeypatch
):
    lose_a_finding(tmp_path, monkeypatch)
    for _ in range(2):
        document = resumed(tmp_path, assume_killed=True)
        assert document["verdict"] == "fail"
        assert [finding["message"] for finding in document["findings"]] == [STALL.message]
        assert not list(machine.iterdir())


def test_a_finding_that_was_kept_only_in_part_is_a_doubt(tmp_path, machine, monkeypatch):
    lose_a_finding(tmp_path, monkeypatch)
    (kept,) = machine.iterdir()
    kept.write_bytes(b"")
    assert resumed(tmp_path, assume_killed=True)["verdict"] == "inconclusive"


def test_a_resume_elsewhere_passes_only_on_the_users_word(tmp_path, machine, monkeypatch):
    lose_a_finding(tmp_path, monkeypatch)
    shutil.rmtree(machine)
    for _ in range(2):
        document = resumed(tmp_path)
        assert document["verdict"] == "inconclusive" and "--assume-killed" in document["reason"]
    assert resumed(tmp_path, assume_killed=True)["verdict"] == "pass"


def test_a_driver_that_was_killed_here_or_ended_in_order_leaves_no_doubt(tmp_path, machine):
    driver(tmp_path)
    assert resumed(tmp_path)["verdict"] == "pass"
    shutil.rmtree(machine)
    assert resumed(tmp_path)["verdict"] == "pass"


def test_an_uncounted_pass_with_a_damaged_part_is_run_again(cluster, tmp_path):
    loaded, folder = campaign(base={"topology": {"ranks_per_node": 1}}), tmp_path / "s"
    run_soak(cluster, tmp_path, loaded, trials=1)
    # This is what a kill leaves between the end of a trial and its count.
    shutil.rmtree(folder / "ledger")
    (folder / "verdict.json").unlink()
    driver_plan = SoakPlan(loaded=loaded, trials=1, resume=True)
    SoakRecorder(driver_plan, Options(out=str(tmp_path), run_id="s"), None)
    (folder / "trials/s-000000/ranks/part-000000.parquet").write_bytes(b"PAR1")
    result = run_soak(cluster, tmp_path, loaded, resume=True)
    assert [entry["run_id"] for entry in ledger(folder)] == ["s-000000.2"]
    assert any("ranks/part-000000.parquet" in warning for warning in result["warnings"])
