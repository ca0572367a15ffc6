"""Short soaks with real ranks."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

from stress.campaign.soak.loading import load_campaign, out_of, soak_folder
from stress.cli.soak import command
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.runner.interrupt import Interrupt
from tests.campaign.soak.soaking import campaign, ledger, run_soak, stored
from tests.history.test_store import s3  # noqa: F401

PAIR = {"topology": {"ranks_per_node": 1}, "workload": {"steps": 2, "max_tokens_per_rank": 32}}


def test_a_bug_at_a_boundary_is_one_finding_and_a_lethal_fault_is_none(cluster, tmp_path):
    base = {**PAIR, "backend": "tests.campaign.planted:AltersAtCapacity"}
    edges = campaign(base=base, batches={"full": 1, "one_full": 1, "below_full": 1})
    result = run_soak(cluster, tmp_path, edges, trials=4)
    assert result == stored(tmp_path / "s")
    (finding,) = result["findings"]
    assert (finding["signature"], finding["count"]) == ("wrong_result (altered) in dispatch", 2)
    assert finding["replay"] == f"epstress run {tmp_path}/s/trials/{finding['first_trial']}"
    failed = {row["value"]: row["failed"] for row in result["coverage"]["table"]}
    assert (result["verdict"], failed) == ("fail", {"full": 1, "one_full": 1, "below_full": 0})

    result = run_soak(
        cluster, tmp_path, campaign(base=PAIR, faults={"kill": 1}), run_id="k", trials=2
    )
    assert [entry["result"] for entry in ledger(tmp_path / "k")] == ["clean", "contained", "clean"]
    assert result["verdict"] == "pass"


def test_a_stop_or_a_kill_at_any_point_loses_no_trial_and_counts_none_twice(cluster, tmp_path):
    loaded, folder = campaign(base=PAIR), tmp_path / "s"

    class InTheSecondTrial(Interrupt):
        def check(self):
            if not self.reason and (folder / "trials/s-000001/verdict.json").exists():
                shutil.copytree(folder / "ledger", tmp_path / "ledger")
                shutil.copy(folder / "verdict.json", tmp_path)
                self.reason = "interrupted by SIGTERM"
            super().check()

    result = run_soak(cluster, tmp_path, loaded, interrupt=InTheSecondTrial(), trials=2)
    assert (result["verdict"], result["outcome"], result["trials"]) == (
        "inconclusive",
        "interrupted",
        1,
    )
    with pytest.raises(BadInput, match="exists already"):
        run_soak(cluster, tmp_path, loaded, trials=2)
    with pytest.raises(BadInput, match="not end it sooner"):
        run_soak(cluster, tmp_path, loaded, resume=True, trials=1)
    assert run_soak(cluster, tmp_path, load_campaign(str(folder)), resume=True)["verdict"] == "pass"
    assert [entry["run_id"] for entry in ledger(folder)] == ["s-000000", "s-000001.2"]
    assert all("torch" in entry["versions"] for entry in ledger(folder))

    # What SIGKILL leaves when the second trial has ended and has not yet been counted.
    shutil.copytree(tmp_path / "ledger", folder / "ledger", dirs_exist_ok=True)
    shutil.copy(tmp_path / "verdict.json", folder)
    done = CliRunner().invoke(command, [str(folder), "--resume", "--json"], standalone_mode=False)
    assert (done.return_value, json.loads(done.stdout)["trials"]) == (0, 2)
    assert [entry["run_id"] for entry in ledger(folder)] == ["s-000000", "s-000001.2"]
    assert len(list(folder.glob("trials/*"))) == 3


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_finding_outlasts_a_full_disk_or_its_loss_is_told(cluster, tmp_path, monkeypatch, code):
    base = {**PAIR, "backend": "tests.campaign.planted:AltersAtCapacity"}
    loaded, folder = campaign(base=base, batches={"full": 1}), tmp_path / "s"
    write = Path.write_bytes

    def until_the_second_trial(path, data):
        if path.is_relative_to(folder) and (folder / "trials/s-000001/verdict.json").exists():
            raise OSError(code, os.strerror(code))
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        patch.setattr(Path, "write_bytes", until_the_second_trial)
        result = run_soak(cluster, tmp_path, loaded, trials=3, store_away_s=0)
    assert (result["verdict"], result["trials"]) == ("fail", 2)
    assert any("do not resume" in said for said in result["warnings"]) == (code == errno.EIO)
    assert len(list(folder.glob("trials/*"))) == 2

    result = run_soak(cluster, tmp_path, loaded, resume=True)
    first = "s-000001" if code == errno.ENOSPC else "s-000001.2"
    assert result["findings"][0]["first_trial"] == first
    assert any("s-000001 has no end" in said for said in result["warnings"]) == (code == errno.EIO)
    assert not list(folder.glob(".*"))


def test_a_soak_at_a_uri_is_resumed_and_held_against_its_baseline(cluster, s3, tmp_path):  # noqa: F811
    loaded = campaign(base=PAIR)
    run_soak(cluster, s3.uri("bucket/soaks"), loaded, trials=1)
    folder = soak_folder(s3.uri("bucket/soaks/s"))
    result = run_soak(cluster, out_of(folder), load_campaign(folder.as_out), resume=True, trials=2)
    assert (result["verdict"], result["trials"], result["resumes"]) == ("pass", 2, 1)
    assert "torch" in result["versions"]
    assert b"hunter2" not in s3.read("bucket/soaks/s/verdict.json")

    result = run_soak(cluster, tmp_path, loaded, trials=2, baseline=Folder.open(folder.as_out))
    assert (result["verdict"], result["baseline"]["scenarios"]) == ("inconclusive", 2)
    assert "speed was not judged" in result["reason"]
    with pytest.raises(BadInput, match="give --baseline"):
        run_soak(cluster, tmp_path, loaded, resume=True)


def test_a_node_that_is_lost_between_trials_or_in_one_is_one_finding(cluster, tmp_path):
    agents = []

    def after_a_trial(line):
        if "trial 0" in line or "trial 2" in line:
            agents.extend(cluster.fleet.call("execute", {1: (os.getpid,)}, 60).values())
        if "trial 0" in line:
            os.kill(agents.pop(), signal.SIGKILL)

    class InTheFourthTrial(Interrupt):
        def check(self):
            trial = tmp_path / "s/trials/s-000003"
            if agents and (trial / "verdict.json").exists() and stored(trial)["steps_completed"]:
                os.kill(agents.pop(), signal.SIGKILL)

    loaded = campaign(base=PAIR, faults={"delay": {"duration": "6s", "step": 1}})
    result = run_soak(cluster, tmp_path, loaded, after_a_trial, InTheFourthTrial(), trials=4)
    (finding,) = result["findings"]
    assert (finding["signature"], finding["trials"]) == ("lost_node", ["s-000001", "s-000003"])
    assert finding["message"].startswith("node 1 ")
    assert [entry["result"] for entry in ledger(tmp_path / "s")] == ["clean", "failed"] * 2


def test_a_library_that_leaks_in_its_ranks_is_found(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("stress.campaign.soak.resource_monitor.SAMPLE_EVERY_S", 0)
    monkeypatch.setattr("stress.analysis.drift.MIN_SAMPLES", 5)
    base = {
        **PAIR,
        "backend": "tests.campaign.soak.leaking:LeaksDescriptors",
        "model": {"layers": 1},
    }
    slow = {"delay": {"duration": "100ms", "step": 0, "until_step": 29}}
    leaky = campaign(
        base=base, vary={"workload.steps": [30]}, faults=slow, drift={"file_descriptors": 4}
    )
    result = run_soak(cluster, tmp_path, leaky, trials=2)
    assert [f["signature"] for f in result["findings"]] == [
        "drift (file_descriptors) within a trial"
    ]


def test_a_back_end_that_no_longer_starts_after_a_lethal_fault_is_a_finding(cluster, tmp_path):
    broken = tmp_path / "broken"
    backend = "tests.campaign.soak.leaking:StopsStarting"
    base = {**PAIR, "backend": backend, "backend_options": {"broken": str(broken)}}
    loaded = campaign(base=base, faults={"none": 1, "kill": 99})
    kills = []

    def after_a_trial(line):
        kills.append("contained" in line)
        if sum(kills) == 2:
            broken.touch()

    result = run_soak(cluster, tmp_path, loaded, after_a_trial, duration_s=3600)
    (finding,) = result["findings"]
    assert (result["verdict"], finding["signature"]) == ("fail", "not_recovered")
    assert finding["after_lethal"] == 1 and "the device is gone" in finding["message"]


def test_a_back_end_that_is_missing_ends_the_soak_with_no_accusation(cluster, tmp_path):
    missing = campaign(base={**PAIR, "backend": "no_such_package:Exchange"})
    result = run_soak(cluster, tmp_path, missing, duration_s=3600)
    seen = [result[key] for key in ("verdict", "outcome", "trials", "findings")]
    assert seen == ["inconclusive", "not_started", 0, []]
    assert "no_such_package" in result["reason"]


def test_a_fault_that_is_not_allowed_is_refused_before_anything_is_made(cluster, tmp_path):
    fault = {"inject": ["true"], "heal": ["true"], "duration": "1s"}
    with pytest.raises(BadInput, match="--allow-commands"):
        run_soak(cluster, tmp_path, campaign(faults={"none": 99, "command": fault}), trials=1)
    assert not list(tmp_path.iterdir())
