"""What blame makes of the soft NIC's counters, and when it blames the library itself."""

from dataclasses import replace

import pytest

from stress.analysis.blame import blame
from stress.analysis.conclusion import conclude
from stress.analysis.evidence import Evidence
from stress.analysis.fabric import nic_had_paused
from stress.analysis.first_cause import first_cause
from stress.markers import position as at
from stress.markers.position import Point, Schedule, Stage
from stress.markers.status import RankStatus
from stress.softnic.counters import Counters, PortCounters, QueueCounters, Spell
from tests.analysis.test_blame import BEFORE, STALL, WAITING, said
from tests.softnic.bench import Bench, write

# The ranks had stood still for 3 s at the failure, and the counters were read 2 s later.
THROUGHOUT = Spell(seconds=5.0)
AFTERWARDS = Spell(seconds=2.0)
EARLIER = Spell(seconds=60.0, ago_s=5.0)
LEFT = at.pack(Stage.STEPS, 6, 0, Point.DISPATCH_ENTER)
ONE_GPU = dict.fromkeys(range(4), "GPU-0")
MISROUTED = said(1, "wrong_result", buffer="received", senders=[3], mismatch="misrouted")


def queue(source=3, target=1, **counts):
    return QueueCounters(source=source, target=target, qp=0, **{"sent": 9, "received": 9, **counts})


def nic(*queues, **more):
    return Counters(**{"queues": (queue(0, 2), *queues), "quiet_s": 5, "after_failure_s": 2} | more)


def evidence_of(seen, counters, ranks=None, everyone=None, gpus=ONE_GPU):
    usual = {"position": WAITING, "idle_s": 3.0, "steps": 6, **(everyone or {})}
    statuses = tuple(RankStatus(r, **{**usual, **(ranks or {}).get(r, {})}) for r in range(4))
    return Evidence(
        schedule=Schedule(layers=1),
        ranks_per_node=2,
        observations=(seen,),
        first_statuses=statuses,
        statuses=statuses,
        gpus=gpus,
        nic=counters,
    )


def blamed(*arguments, **keywords):
    evidence = evidence_of(*arguments, **keywords)
    culprit = blame(evidence, first_cause(evidence))
    return culprit.kind, list(culprit.ranks)


@pytest.mark.parametrize("seen", [STALL, said(0, "ep_timeout"), MISROUTED])
@pytest.mark.parametrize("damage", [{"received": 8}, {"altered": True}])
def test_a_request_that_was_lost_or_altered_names_its_two_ranks(seen, damage):
    assert blamed(seen, nic(queue(**damage))) == ("link", [1, 3])


def test_a_queue_pair_that_stood_still_with_the_job_names_its_two_ranks():
    assert blamed(STALL, nic(queue(blocked=THROUGHOUT))) == ("link", [1, 3])


@pytest.mark.parametrize("spell", [AFTERWARDS, EARLIER, Spell(seconds=0.75, ago_s=3.0)])
def test_a_wait_that_cannot_have_caused_the_stall_accuses_no_link(spell):
    assert blamed(STALL, nic(queue(blocked=spell))) == ("software", [])


@pytest.mark.parametrize("seen", [STALL, MISROUTED, said(0, "illegal_address")])
def test_with_every_rank_and_link_sound_the_library_is_blamed(seen):
    assert blamed(seen, nic()) == ("software", [])


def test_a_malformed_request_is_the_librarys_and_not_its_links():
    refused = said(None, "network_error", source="nic", senders=[3])
    stopped = queue(blocked=THROUGHOUT, malformed="has the opcode 0x77")
    assert blamed(refused, nic(stopped)) == ("software", [])


@pytest.mark.parametrize(
    "counters", [nic(quiet_s=0.1), Counters(), None], ids=["still moving", "no answer", "real NIC"]
)
def test_the_library_is_not_blamed_for_a_stall_unless_the_links_are_cleared(counters):
    assert blamed(STALL, counters) == ("unknown", [])


def test_one_flipped_bit_may_be_the_receivers_memory():
    flipped = said(
        1, "wrong_result", buffer="received", senders=[3], mismatch="altered", element=4, bit=2
    )
    assert blamed(flipped, nic()) == ("unknown", [])


def test_one_wrong_count_may_be_a_bit_on_any_rank_or_link():
    miscounted = said(1, "wrong_result", buffer="received", mismatch="miscounted")
    assert blamed(miscounted, nic()) == blamed(miscounted, None) == ("unknown", [])
    assert blamed(miscounted, nic(queue(altered=True))) == ("link", [1, 3])


def test_a_kernel_error_in_the_library_is_no_ranks_fault():
    own_gpus = {rank: f"GPU-{rank}" for rank in range(4)}
    assert blamed(said(0, "illegal_address"), None) == ("software", [])
    assert blamed(said(0, "illegal_address"), None, gpus=own_gpus) == ("unknown", [])
    outside = {0: {"position": BEFORE}}
    assert blamed(said(0, "illegal_address"), None, ranks=outside) == ("rank", [0])


def test_a_rank_that_stays_away_is_blamed_whatever_the_counters_say():
    away = {2: {"position": BEFORE}}
    assert blamed(STALL, nic(queue(blocked=THROUGHOUT)), ranks=away) == ("rank", [2])


def test_a_rank_is_not_blamed_for_what_it_does_with_an_altered_request():
    crashed = said(1, "illegal_address")
    outside = {1: {"position": BEFORE}}
    assert blamed(crashed, nic(queue(altered=True)), ranks=outside) == ("unknown", [])


def test_a_real_clusters_evidence_names_a_link_only_by_ports_or_wait_edges():
    def without_queues(counters, *later, **changes):
        evidence = evidence_of(STALL, counters, **changes)
        culprit = conclude(replace(evidence, later_observations=later)).culprit_without_queues
        return culprit.kind, list(culprit.ranks)

    lost, waits = nic(queue(received=8)), said(1, "ep_timeout", awaited=[3])
    assert without_queues(lost) == ("unknown", [])
    assert without_queues(lost, waits) == ("unknown", [])
    assert without_queues(lost, waits, ranks={3: {"position": LEFT}}) == ("link", [1, 3])
    port = PortCounters(rank=3, sent_bytes=1, received_bytes=1, unanswered=THROUGHOUT)
    assert without_queues(nic(ports=(port,))) == ("link", [0, 1, 2, 3])
    assert without_queues(nic(ports=(replace(port, unanswered=AFTERWARDS),))) == ("unknown", [])


@pytest.mark.parametrize(
    ("pauses", "is_the_cause"),
    [
        ((THROUGHOUT,), True),
        ((Spell(seconds=1.0, ago_s=4.0), Spell(seconds=1.0, ago_s=2.5)), True),
        ((EARLIER, AFTERWARDS), False),
    ],
)
def test_a_pause_of_the_nic_counts_only_if_it_came_before_the_failure(pauses, is_the_cause):
    assert nic_had_paused(evidence_of(STALL, nic(pauses=pauses)), STALL) is is_the_cause


def test_the_nic_keeps_a_short_pause_beside_a_longer_one(engine):
    bench = Bench(engine)
    bench.post(0, 2, 0, write(0, 0, 8))
    for pause_s in (2.0, 5.0):
        bench.now_s += pause_s
        bench.run()
    pauses = bench.fabric.counters(bench.now_s + 1).pauses
    assert [(round(one.seconds), round(one.ago_s)) for one in pauses] == [(2, 6), (5, 1), (1, 0)]
