"""First cause and culprit on tiny histories, with the cases that are hard to stage for real."""

import pytest

from stress.analysis.blame import blame
from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import first_cause
from stress.history.records import FailureRow
from stress.markers import position as at
from stress.markers.position import Point, Schedule, Stage
from stress.markers.status import RankStatus

WAITING, BEFORE, IN_EXPERTS = (
    at.pack(Stage.STEPS, 5, 0, point)
    for point in (Point.COMBINE_ENTER, Point.EXPERTS_EXIT, Point.EXPERTS_ENTER)
)
SOURCES = {"stall": "watchdog", "process_died": "exit", "wrong_result": "check"}


def said(rank, kind, step=5, **more):
    more.setdefault("source", SOURCES.get(kind, "exception"))
    node = None if rank is None else rank // 2
    return FailureRow(rank=rank, node=node, kind=kind, step=step, layer=0, message=kind, **more)


def found(*observations, ranks=None, everyone=None, **more):
    """The first cause's kind, and the ranks blamed or, as a set, suspected."""
    usual = {"position": WAITING, "idle_s": 3.0, "steps": 5, "rows": 100, **(everyone or {})}
    statuses = tuple(RankStatus(r, **{**usual, **(ranks or {}).get(r, {})}) for r in range(4))
    evidence = Evidence(
        schedule=Schedule(layers=1),
        ranks_per_node=2,
        observations=observations,
        first_statuses=statuses,
        statuses=statuses,
        **more,
    )
    first = first_cause(evidence)
    culprit = blame(evidence, first)
    return first.kind, set(culprit.suspects) if culprit.kind == "unknown" else list(culprit.ranks)


STALL = said(None, "stall")


def test_a_death_outranks_the_echoes_that_were_heard_before_it():
    assert found(said(0, "network_error"), said(3, "process_died")) == ("process_died", [3])


def test_a_rank_with_last_words_is_not_said_to_have_had_none():
    words = "rank 0 was killed by SIGABRT after: Fatal Python error: Aborted"
    death = FailureRow(rank=0, node=0, kind="process_died", message=words, source="exit")
    statuses = (RankStatus(0), RankStatus(1))
    seen = {"observations": (death,), "first_statuses": statuses, "statuses": statuses}
    culprit = blame(Evidence(schedule=Schedule(layers=1), ranks_per_node=2, **seen), death)
    assert culprit.evidence == (words, "no earlier error of rank 0 explains that")


def test_a_rank_whose_gpu_may_be_held_by_side_traffic_is_not_accused():
    gpus = dict.fromkeys(range(4), "GPU-0")
    held = {"position": BEFORE, "side_traffic_open": True}
    assert found(STALL, ranks={3: held}, gpus=gpus) == ("stall", {3})
    assert found(STALL, ranks={3: {"position": BEFORE}}, gpus=gpus) == ("stall", [3])
    assert found(STALL, ranks={3: held}) == ("stall", [3])


def silent(node, seconds):
    return {"silent_nodes": frozenset({node}), "silence_s": {node: seconds}, "deadline_s": 3.0}


@pytest.mark.parametrize("seconds", [2.5, 60])
def test_what_an_agent_saw_outranks_another_agents_silence(seconds):
    quiet = silent(0, seconds)
    assert found(said(3, "process_died"), **quiet) == ("process_died", [3])
    assert found(STALL, ranks={3: {"position": BEFORE}}, **quiet) == ("stall", [3])
    assert found(STALL, ranks={3: {"process_state": "T"}}, **quiet) == ("stall", [3])


def test_silence_accuses_once_it_has_lasted_as_long_as_the_job_would_wait():
    assert found(STALL, **silent(0, 2.5)) == ("stall", {0, 1, 2, 3})
    assert found(STALL, ranks={0: {"position": BEFORE}}, **silent(0, 3.5)) == ("stall", [0, 1])
    timeout = said(2, "collective_timeout")
    assert found(timeout, everyone={"idle_s": 2.2}, **silent(0, 2.5))[1] == [0, 1]


def test_a_rank_that_dies_just_before_its_agent_is_part_of_its_nodes_death():
    agent = FailureRow(node=1, kind="process_died", message="", source="heartbeat")
    seen = said(3, "process_died"), agent
    assert found(*seen, silent_nodes=frozenset({1})) == ("process_died", [2, 3])


def test_a_rank_that_dies_after_its_own_timeout_is_a_victim():
    seen = (said(0, "ep_timeout"), said(0, "launch_failure"), said(0, "process_died"))
    assert found(*seen, ranks={2: {"position": BEFORE}}) == ("ep_timeout", [2])


def test_a_trap_after_a_long_wait_is_a_timeout_whose_line_was_lost():
    ranks = {2: {"position": BEFORE}}
    assert found(said(0, "launch_failure"), ranks=ranks, everyone={"idle_s": 100}) == (
        "launch_failure",
        [2],
    )


def test_a_kernel_error_outranks_the_timeouts_that_it_sets_off_on_a_shared_gpu():
    seen = (said(3, "ep_timeout"), said(3, "launch_failure"), said(2, "illegal_address"))
    assert found(*seen) == ("illegal_address", [2])


def test_a_gap_outranks_the_death_of_its_victim():
    seen = (said(0, "process_died"), said(1, "dp_batch_mismatch", source="markers"))
    assert found(*seen) == ("dp_batch_mismatch", [1])


def test_a_hot_rank_that_is_still_in_its_experts_is_not_accused():
    assert found(STALL, ranks={1: {"position": IN_EXPERTS, "rows": 400}}) == ("stall", {1})
    assert found(STALL, ranks={1: {"position": IN_EXPERTS}}) == ("stall", [1])


def test_a_rank_is_given_the_time_that_its_far_larger_batch_takes_and_no_more():
    ranks, tokens = {1: {"position": BEFORE}}, (0, 60_000, 0, 0)
    assert found(STALL, ranks=ranks, tokens=tokens, token_s=1e-4) == ("stall", {1})
    assert found(STALL, ranks=ranks, tokens=tokens, token_s=1e-6) == ("stall", [1])


def test_of_several_timeouts_the_one_in_the_earliest_call_is_first():
    seen = tuple(said(r, "ep_timeout", phase=p) for r, p in enumerate(["combine", "dispatch"]))
    statuses = tuple(RankStatus(rank, position=WAITING) for rank in range(2))
    shared = {"schedule": Schedule(layers=1), "ranks_per_node": 2, "observations": seen}
    assert first_cause(Evidence(**shared, first_statuses=statuses, statuses=statuses)) is seen[1]


def test_a_rank_that_the_driver_holds_is_innocent():
    ranks = {0: {"position": BEFORE, "held_at": 6}, 1: {"position": BEFORE}}
    assert found(STALL, ranks=ranks) == ("stall", [1])


def test_a_rank_that_was_only_passing_between_calls_is_not_absent():
    ranks = {1: {"position": BEFORE, "idle_s": 0.01}}
    assert isinstance(found(said(0, "collective_timeout"), ranks=ranks)[1], set)


@pytest.mark.parametrize("everyone", [{}, {"position": BEFORE}, {"process_state": "T"}])
def test_what_is_true_of_every_rank_accuses_none(everyone):
    assert found(STALL, everyone=everyone) == ("stall", {0, 1, 2, 3})


def test_the_same_error_on_several_ranks_accuses_none():
    assert found(said(0, "ep_assertion"), said(2, "ep_assertion")) == ("ep_assertion", {0, 2})


def test_an_early_error_accuses_none_while_others_have_not_come_as_far():
    ranks = {0: {"position": at.pack(Stage.WARMUP), "raised": True}}
    seen = said(0, "ep_assertion", step=None)
    assert found(seen, ranks=ranks, everyone={"position": at.pack(Stage.INIT)})[1] == {0}


def test_on_a_shared_gpu_the_rank_that_holds_the_memory_is_blamed():
    gpus, seen = dict.fromkeys(range(4), "GPU-0"), said(0, "out_of_memory")
    small = {"gpu_bytes": 2**28}
    assert found(seen, gpus=gpus, everyone=small, ranks={3: {"gpu_bytes": 2**36}})[1] == [3]
    assert found(seen, gpus=gpus, everyone=small)[1] == {0, 1, 2, 3}


def test_wrong_data_waits_for_the_senders_recheck_and_ignores_later_echoes():
    received = said(0, "wrong_result", buffer="received", sender=3, senders=[3])
    echo = said(1, "wrong_result", buffer="combined", senders=[0])
    own = said(3, "wrong_result", buffer="sent", sender=3, senders=[3])
    assert found(echo, received, own, everyone={"steps": 6}) == ("wrong_result", [3])
    assert found(echo, received, everyone={"steps": 6}) == ("wrong_result", {0, 3})


def test_wrong_data_of_an_earlier_step_outranks_a_death():
    wrong = said(0, "wrong_result", step=4, buffer="sent", sender=0, senders=[0])
    assert found(said(2, "process_died"), wrong) == ("wrong_result", [0])


def test_a_rank_that_masked_a_waiting_peer_is_a_suspect_too():
    gone_on = {"position": at.stage_exit(Stage.STEPS), "masked": (1,)}
    assert found(STALL, ranks={0: gone_on}) == ("stall", {0, 1, 2, 3})


@pytest.mark.parametrize(("ran_s", "blamed"), [(0.0, [0, 2]), (1.0, [2]), (2.9, [2])])
def test_a_stop_counts_only_if_it_lasted_a_deadline(ran_s, blamed):
    ranks = {0: {"process_state": "T", "ran_s": ran_s}, 2: {"position": BEFORE}}
    assert found(STALL, ranks=ranks, deadline_s=3.0) == ("stall", blamed)
