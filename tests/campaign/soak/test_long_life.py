"""One set of ranks gets a share of the soak."""

import shutil

from stress.campaign.shrink.campaign import Failed
from stress.campaign.soak.loading import load_campaign
from stress.campaign.soak.long_life import LongLife
from stress.runner.interrupt import Interrupt
from tests.campaign.soak.soaking import campaign, ledger, run_soak

PAIR = {"topology": {"ranks_per_node": 1}, "workload": {"steps": 2}}


def roles(folder):
    return [(entry["role"], entry["result"]) for entry in ledger(folder)]


def test_pre_release_compiles_and_gives_one_set_of_ranks_two_hours():
    space = load_campaign("pre-release").space
    workload = LongLife.of(space, space.soak.duration).scenario.workload
    assert (workload.steps, workload.duration, workload.cuda_graph) == (None, 7200, True)
    assert space.soak.faults["compile"].weight > 0


def test_only_the_long_life_meets_a_counter_that_wraps(cluster, tmp_path):
    base = {**PAIR, "backend": "tests.campaign.soak.wrapping:CountsInFourBits"}
    # The reference trial is always run, and the life then ends with its failure.
    loaded = campaign(base=base, long_life="100%")
    interrupt = Interrupt()

    def stop_after_it(line):
        interrupt.reason = "interrupted by SIGTERM" if "trial 1 " in line else None

    result = run_soak(cluster, tmp_path, loaded, stop_after_it, interrupt, duration_s=600)
    assert roles(tmp_path / "s") == [("reference", "clean"), ("long_life", "failed")]
    (finding,) = result["findings"]
    assert (result["verdict"], finding["first_trial"]) == ("fail", "s-000001")
    # Two of the 15 sound calls were in warm-up, and the step of the 16th is not complete.
    assert result["longest_life"]["dispatches"] == 12
    assert Failed.read(result["path"]).scenario.workload.duration == 600


def test_a_life_that_a_killed_driver_had_not_counted_is_not_taken_for_a_draw(cluster, tmp_path):
    loaded, folder = campaign(base=PAIR, long_life="1%"), tmp_path / "s"

    def keep_the_folder(line):
        if "trial 0 " in line:
            shutil.copy(folder / "verdict.json", tmp_path)

    first = run_soak(cluster, tmp_path, loaded, keep_the_folder, trials=1)
    assert first["replay"].endswith("--trials 1")
    (part,) = folder.glob("ledger/*.jsonl")
    part.write_text(part.read_text().splitlines(keepends=True)[0])
    shutil.copy(tmp_path / "verdict.json", folder)
    result = run_soak(cluster, tmp_path, loaded, resume=True)
    assert roles(folder) == [("reference", "clean"), ("long_life", "clean")]
    assert (result["verdict"], result["longest_life"]) == ("pass", first["longest_life"])
    assert result["longest_life"]["dispatches"] == max(one["dispatches"] for one in ledger(folder))
    assert len(list(folder.glob("trials/*"))) == 2
