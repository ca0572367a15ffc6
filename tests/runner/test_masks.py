"""A mask is the library's own word. Only a loss that an agent saw excuses the missing data."""

import pytest

from stress.analysis.masks import unjustified_masks
from stress.markers import position as at
from stress.markers.position import Point, Stage
from stress.markers.status import RankStatus
from tests.running import scenario

KILL = {
    "faults": [{"kind": "kill", "rank": 1, "step": 4}],
    "expect": {"failure": "process_died", "culprit": {"rank": 1}},
}


def masking(run, options, **changes):
    return run(
        backend="tests.runner.masking:Masking",
        backend_options=options,
        topology={"ranks_per_node": 1},
        model={"layers": 1},
        **changes,
    )


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"maskers": [0], "mask_from": -2}, None),
        ({"maskers": [0, 1], "mask_from": 2}, 2),
        ({"maskers": [0], "mask_from": 5, "enable_shrink": True}, 5),
        ({"maskers": [0], "mask_from": 3, "mask_until": 3, "tells_once": True}, 3),
    ],
)
def test_masking_a_sound_peer_fails_and_does_not_accuse_it(run, options, step):
    result = masking(run, options)
    failure, culprit = result["failure"], result["culprit"]
    assert (result["verdict"], result.finding) == ("fail", ("wrong_result", []))
    assert (failure["mismatch"], failure["step"], failure["rank"]) == ("masked", step, 0)
    assert "masked rank 1" in failure["message"]
    assert set(culprit["suspects"]) <= set(options["maskers"])


@pytest.mark.parametrize("shrinks", [True, False])
def test_a_later_death_does_not_excuse_an_earlier_mask(run, shrinks):
    result = masking(run, {"maskers": [0], "mask_from": 1, "enable_shrink": shrinks}, **KILL)
    assert (result["verdict"], result["failure"]["mismatch"]) == ("fail", "masked")


def test_a_mask_does_not_pass_for_the_wrong_data_that_a_fault_was_to_cause(run):
    result = masking(
        run,
        {"maskers": [0], "mask_from": 1},
        faults=[{"kind": "corrupt", "rank": 1, "step": 3}],
        expect={"failure": "wrong_result"},
    )
    assert (result["verdict"], result["wrong_data"]["mismatch"]) == ("fail", "masked")


def test_masking_a_dead_peer_passes(run):
    result = masking(run, {"enable_shrink": True}, **KILL)
    assert result["verdict"] == "pass", result["reason"]
    assert result["survival"] == {"lost": [1], "masked": [1], "steps_completed": 6, "problem": None}


def test_a_timed_run_ends_although_the_lost_rank_never_began_a_step(run):
    result = masking(
        run,
        {"enable_shrink": True},
        workload={"steps": None, "duration": "0.2s"},
        faults=[{"kind": "kill", "rank": 1, "phase": "warmup"}],
        expect=KILL["expect"],
    )
    assert result["verdict"] == "pass", result["reason"]
    assert result["survival"]["steps_completed"] > 0


def test_a_survivor_that_waits_for_ever_ends_the_run(run):
    options = {"enable_shrink": True, "waits": True}
    result = masking(run, options, deadlines={"step": "1.5s"}, **KILL)
    assert (result["verdict"], result["reason"]) == ("fail", "rank 0 did not go on to the end")
    assert (result.finding, result["consequences"]) == (("process_died", [1]), ["stall"])


def step(number, layer, point):
    return at.pack(Stage.STEPS, number, layer, point)


@pytest.mark.parametrize(
    ("masked_at", "peer_at", "wrong"),
    [
        # The peer's last rows may have been on their way when it was lost.
        (step(3, 0, Point.EXPERTS_ENTER), step(3, 0, Point.COMBINE_ENTER), False),
        (step(3, 0, Point.EXPERTS_ENTER), step(3, 0, Point.COMBINE_EXIT), True),
        (step(3, 1, Point.COMBINE_EXIT), step(4, 0, Point.DISPATCH_ENTER), False),
        (step(3, 1, Point.COMBINE_EXIT), step(4, 0, Point.DISPATCH_EXIT), True),
        (at.pack(Stage.WARMUP, 1, 0, Point.COMBINE_EXIT), at.pack(Stage.STEPS), False),
        (at.stage_exit(Stage.STEPS), step(5, 1, Point.COMBINE_EXIT), False),
        (at.stage_exit(Stage.STEPS), at.stage_exit(Stage.STEPS), True),
    ],
)
def test_a_mask_is_wrong_once_the_peer_has_ended_a_later_call(masked_at, peer_at, wrong):
    statuses = [RankStatus(0, masked=(1,), masked_at=(masked_at,)), RankStatus(1, position=peer_at)]
    assert len(list(unjustified_masks(scenario(), statuses, lost=()))) == wrong
    assert len(list(unjustified_masks(scenario(), statuses, lost=(), sound=[1]))) == 1
    assert not list(unjustified_masks(scenario(), statuses, lost=[1]))
