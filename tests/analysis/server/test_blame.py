"""Each source of blame on a server, and the cases in which it must keep silent."""

from dataclasses import replace

import pytest

from stress.analysis.conclusion import conclude
from stress.analysis.evidence import Evidence, NetworkPath
from stress.analysis.server_evidence import (
    AuditedCall,
    EngineMarkers,
    LongPrompt,
    ServerEvidence,
    ServerProcess,
    ServerRank,
)
from stress.analysis.stored_evidence import dump_evidence, load_evidence
from stress.history.records import FailureRow
from stress.machine.probe import Probe
from stress.markers.position import Schedule
from stress.markers.status import RankStatus
from tests.running import scenario

STALL = FailureRow(kind="stall", message="no token", source="watchdog")
DEATH = FailureRow(kind="process_died", message="ended", source="exit", time_s=1.0)
WRONG = FailureRow(kind="wrong_result", message="off", source="check")
CUT = (NetworkPath(source=0, target=1, addresses=("a", "b"), probes=(Probe(reachable=False),)),)


def markers(syncs=10, dispatches=20, combines=20, begun=20, ended=20, inside=None):
    return EngineMarkers(
        syncs=syncs,
        dispatches=dispatches,
        combines=combines,
        dummy_batches=0,
        layers_begun=begun,
        layers_ended=ended,
        inside=inside,
    )


BETWEEN_STEPS = markers()
IN_SYNC = markers(syncs=11, inside="sync")
IN_DISPATCH = markers(syncs=11, dispatches=21, begun=21, inside="dispatch")


def blamed(observations, ranks=({}, {}), processes=({}, {}), paths=(), silence_s=None, **keys):
    statuses = tuple(map(RankStatus, range(len(ranks))))
    server = ServerEvidence(
        ranks=tuple(ServerRank(**{"dp_rank": at, **own}) for at, own in enumerate(ranks)),
        processes=tuple(
            ServerProcess(**{"title": f"worker {at}", "node": 0, "ranks": (at,), **own})
            for at, own in enumerate(processes)
        ),
        **{"stood_still": True, **keys},
    )
    evidence = Evidence(
        schedule=Schedule.of(scenario()),
        ranks_per_node=len(ranks) // 2,
        observations=tuple(observations),
        first_statuses=statuses,
        statuses=statuses,
        deadline_s=5.0,
        paths=paths,
        silent_nodes=frozenset(silence_s or ()),
        silence_s=silence_s or {},
        server=server,
    )
    conclusion = conclude(load_evidence(dump_evidence(evidence)))
    return conclusion.first.kind, conclusion.culprit.kind, list(conclusion.culprit.ranks)


def marked(*each):
    return [{"markers": one} for one in each]


def logged(kind, rank=None):
    return FailureRow(kind=kind, rank=rank, message="said", source="log")


def test_the_first_to_die_is_named_though_its_peer_complained():
    processes = ({"died_s": 1.3}, {"died_s": 1.0})
    seen = [DEATH, logged("network_error", 0)]
    assert blamed(seen, processes=processes) == ("process_died", "rank", [1])


@pytest.mark.parametrize(
    "processes",
    [({"died_s": 1.01}, {"died_s": 1.0}), ({"died_s": 2.0}, {}, {"died_s": 1.0, "ranks": ()})],
)
def test_deaths_together_or_after_the_api_server_name_nobody(processes):
    assert blamed([DEATH], processes=processes)[1] == "unknown"


@pytest.mark.parametrize("kind", ["stall", "ep_timeout", "collective_timeout"])
def test_a_rank_that_dies_complaining_is_a_victim(kind):
    seen = [DEATH, logged(kind, 0)]
    assert blamed(seen, processes=({"died_s": 1.0}, {}), log_suspects=(0,))[1] == "unknown"
    assert blamed(seen, processes=({"died_s": 1.0}, {"stopped_s": 5.0})) == (kind, "rank", [1])


@pytest.mark.parametrize(("lost_a_peer", "ranks"), [((0,), [1]), ((1,), []), ((0, 1), [])])
def test_of_two_deaths_together_the_one_that_logged_the_other_is_cleared(lost_a_peer, ranks):
    processes = ({"died_s": 1.016}, {"died_s": 1.0})
    assert blamed([DEATH], processes=processes, lost_a_peer=lost_a_peer)[2] == ranks


def test_the_first_rank_that_a_stopping_server_ends_is_not_named():
    processes = ({"died_s": 1.0}, {"died_s": 1.5})
    assert blamed([DEATH], processes=processes, was_told_to_stop=True)[1] == "unknown"


@pytest.mark.parametrize(("stopped_s", "kind"), [(3.1, "rank"), (1.0, "unknown")])
def test_a_rank_is_frozen_if_it_was_stopped_for_all_of_the_engines_own_timeout(stopped_s, kind):
    processes = ({"died_s": 1.0}, {"died_s": 1.5, "stopped_s": stopped_s})
    assert blamed([DEATH, logged("stall")], processes=processes, longest_wait_s=3.2)[1] == kind


def test_an_error_of_one_rank_alone_names_it():
    seen = [DEATH, logged("out_of_memory", 1)]
    assert blamed(seen, log_suspects=(1,)) == ("out_of_memory", "rank", [1])
    assert blamed(seen)[1] == "unknown"


def test_a_pause_under_the_deadline_takes_no_blame():
    assert blamed([STALL], processes=({"stopped_s": 4.0}, {}))[1] == "unknown"
    killed = ({"stopped_s": 4.0}, {"died_s": 1.0})
    assert blamed([DEATH], processes=killed, silence_s={0: 4.0})[1:] == ("rank", [1])
    assert blamed([STALL], silence_s={0: 5.0})[1:] == ("node", [0])


def test_a_rank_is_absent_only_from_a_server_that_stands_still():
    ranks = marked(IN_SYNC, BETWEEN_STEPS)
    assert blamed([STALL], ranks) == ("stall", "rank", [1])
    assert blamed([STALL], ranks, stood_still=False)[1] == "unknown"


def test_a_cut_link_outranks_a_rank_that_it_left_behind():
    assert blamed([STALL], marked(IN_SYNC, BETWEEN_STEPS), paths=CUT)[1] == "link"


@pytest.mark.parametrize(
    "ranks",
    [
        marked(IN_SYNC, IN_SYNC),
        marked(IN_SYNC, IN_DISPATCH),
        marked(BETWEEN_STEPS, BETWEEN_STEPS),
        # One of these two may wait for the other in a collective that has no marker.
        marked(IN_SYNC, IN_SYNC, BETWEEN_STEPS, BETWEEN_STEPS),
        [{"markers": IN_SYNC}, {"markers": BETWEEN_STEPS, "on_gpu": True}],
    ],
)
def test_markers_that_do_not_single_out_a_rank_name_none(ranks):
    assert blamed([STALL], ranks)[1] == "unknown"


@pytest.mark.parametrize(("dp_rank", "kind"), [(1, "unknown"), (None, "unknown"), (0, "rank")])
def test_a_rank_that_may_be_busy_with_a_long_prompt_is_not_accused(dp_rank, kind):
    prompts = (LongPrompt(tokens=130_000, dp_rank=dp_rank),)
    assert blamed([STALL], marked(IN_SYNC, BETWEEN_STEPS), long_prompts=prompts)[1] == kind


@pytest.mark.parametrize(
    ("victim", "skipper"),
    [
        (IN_SYNC, markers(dispatches=21, begun=21, inside="dispatch")),
        (IN_DISPATCH, markers(syncs=11, dispatches=21, begun=22, ended=21, inside="dispatch")),
        (markers(ended=19, inside="combine"), markers(syncs=11, combines=19, inside="sync")),
    ],
)
def test_a_call_that_was_left_out_outranks_its_victims_death(victim, skipper):
    assert blamed([DEATH], marked(victim, skipper), ({"died_s": 1.0}, {}))[1:] == ("rank", [1])


def test_a_wrong_answer_is_blamed_on_a_rank_only_if_its_own_rows_came_unchanged():
    rows, others = [[1.0, 2.0]] * 8, [[-1.0, -2.0]] * 8
    same = AuditedCall(received=rows, experts=[[0, 1]] * 8, returned=rows)
    changed = replace(same, returned=others)
    passed_on = replace(changed, received=others)

    def audited(*calls):
        return blamed([WRONG], [{"audits": ((same,), (same,), (now,))} for now in calls])[1:]

    assert audited(same, changed) == ("rank", [1])
    assert audited(same, passed_on) == audited(changed, changed) == ("unknown", [])
    assert audited(same, replace(changed, experts=[[2, 3]] * 8)) == ("unknown", [])
