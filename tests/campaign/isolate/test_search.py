import itertools
import random

import pytest

from stress.campaign.isolate.campaign import link_of
from stress.campaign.isolate.conclusion import conclude
from stress.campaign.isolate.search import GroupTrial, pair_rounds, search
from tests.campaign.made_up import run_result


def names(count):
    return [f"n{index}" for index in range(count)]


def isolate(count, step_s, max_rounds=None, link=lambda group: ""):
    """`step_s` gives a group's step time, False for a failure or None for no start."""

    def run_round(groups):
        hosts = [host for group in groups for host in group]
        assert len(hosts) == len(set(hosts))
        results = [(group, step_s(group)) for group in groups]
        return [GroupTrial(g, s and True, s or None, link(g), "why") for g, s in results]

    trials = list(search(names(count), run_round, 2.0, max_rounds))
    return conclude(names(count), trials, 2.0), trials


def drained(conclusion):
    return [finding.hosts for finding in conclusion.drain]


@pytest.mark.parametrize("count", range(1, 12))
def test_every_pair_meets_once_in_the_fewest_rounds(count):
    rounds = pair_rounds(names(count))
    pairs = [pair for pairs in rounds for pair in pairs]
    assert sorted(pairs) == sorted(itertools.combinations(names(count), 2))
    assert len(rounds) == (count - 1 + count % 2 if count > 1 else 0)


def test_a_healthy_cluster_is_tried_once():
    conclusion, trials = isolate(4, lambda group: 0.01 * len(group) ** 3)
    assert (conclusion.verdict, len(trials), conclusion.pairs_tested) == ("pass", 10, 6)


@pytest.mark.parametrize("node_s", [False, 0.1])
@pytest.mark.parametrize("link_s", [False, 0.1])
@pytest.mark.parametrize("alone_too", [False, True])
def test_one_bad_node_and_one_bad_link_anywhere_among_four(node_s, link_s, alone_too):
    for node in names(4):
        for link in itertools.combinations([host for host in names(4) if host != node], 2):

            def step_s(group, node=node, link=link):
                if node in group and (alone_too or len(group) == 2):
                    return node_s
                return link_s if group == link else 0.01

            conclusion, _ = isolate(4, step_s)
            assert (conclusion.verdict, drained(conclusion)) == ("fail", [(node,), link])
            assert conclusion.suspects == []


@pytest.mark.parametrize("seed", range(20))
def test_one_round_on_a_large_cluster_finds_bad_nodes_and_spares_their_partners(seed):
    bad = set(random.Random(seed).sample(names(32), 3))
    conclusion, _ = isolate(32, lambda g: False if len(g) == 2 and bad & set(g) else 0.01, 1)
    assert {host for (host,) in drained(conclusion)} == bad
    assert conclusion.pairs_tested < 40


@pytest.mark.parametrize("seed", range(50))
def test_noise_accuses_nobody(seed):
    noise = random.Random(seed)
    conclusion, _ = isolate(
        6, lambda _: 0.01 * (5 if noise.random() < 0.05 else noise.uniform(1, 1.9))
    )
    assert conclusion.verdict == "pass"


def test_a_cluster_that_gets_busy_for_good_accuses_nobody():
    calls = itertools.count()
    conclusion, _ = isolate(4, lambda _: 0.01 if next(calls) < 8 else 0.1)
    assert conclusion.verdict == "pass"


def test_nvlink_pairs_do_not_make_rdma_pairs_slow():
    def link(group):
        return "nvlink" if len({int(host[1]) // 2 for host in group}) == 1 else "network"

    conclusion, _ = isolate(4, lambda g: 0.001 if link(g) == "nvlink" else 0.01, link=link)
    assert conclusion.verdict == "pass"


@pytest.mark.parametrize("size", [1, 2])
def test_what_fails_everywhere_drains_nothing(size):
    conclusion, _ = isolate(4, lambda group: False if len(group) >= size else 0.01)
    assert (conclusion.verdict, conclusion.drain) == ("fail", [])
    assert "suspect the image" in conclusion.reason


def test_two_nodes_cannot_tell_an_end_from_the_link():
    conclusion, _ = isolate(2, lambda group: len(group) == 1 and 0.01)
    assert (conclusion.verdict, conclusion.drain) == ("fail", [])
    assert [one.hosts for one in conclusion.suspects] == [("n0", "n1")]


def test_a_single_failure_is_a_suspect_and_never_a_pass():
    calls = itertools.count()
    conclusion, trials = isolate(4, lambda _: next(calls) != 5 and 0.01)
    assert (conclusion.verdict, conclusion.drain) == ("fail", [])
    assert [one.hosts for one in conclusion.suspects] == [trials[5].hosts]


def test_what_did_not_start_or_finish_is_inconclusive():
    conclusion, trials = isolate(4, lambda group: None if "n2" in group else 0.01)
    assert (conclusion.verdict, conclusion.untested[0].hosts) == ("inconclusive", ("n2",))
    assert conclude(names(4), trials[:2], 2.0, finished=False).verdict == "inconclusive"


def test_one_node_is_no_pass():
    assert isolate(1, lambda group: 0.01)[0].verdict == "inconclusive"


def test_a_slow_link_whose_first_try_did_not_start_is_not_its_own_yardstick():
    tries = itertools.count()
    conclusion, _ = isolate(
        4, lambda group: 0.01 if group != ("n1", "n2") else 0.1 if next(tries) else None
    )
    assert conclusion.verdict == "inconclusive"
    assert [one.hosts for one in conclusion.untested] == [("n1", "n2")]


def test_a_slow_link_is_not_cleared_by_a_control_that_did_not_start():
    calls = itertools.count()

    def step_s(group):
        first_try = next(calls) < 10
        return 0.1 if group == ("n1", "n2") else 0.01 if first_try else None

    conclusion, _ = isolate(4, step_s)
    assert (conclusion.verdict, drained(conclusion)) == ("fail", [("n1", "n2")])


def test_two_slow_nodes_among_four_are_no_pass():
    conclusion, _ = isolate(4, lambda g: 0.1 if len(g) == 2 and {"n2", "n3"} & set(g) else 0.01)
    assert (conclusion.verdict, conclusion.drain) == ("inconclusive", [])
    assert conclusion.reason.startswith("n0 + n1 ran 10.0 times as fast as most")


@pytest.mark.parametrize(
    ("domains", "gpus", "link"),
    [
        ("0", 0, "local"),
        ("0", 1, "local"),
        ("00", 0, "network"),
        ("01", 16, "network"),
        ("0", 8, "nvlink"),
        ("aa", 8, "nvlink"),
    ],
)
def test_only_gpus_are_joined_by_nvlink(domains, gpus, link):
    placement = [{"host": "a", "nvlink_domain": domain} for domain in domains]
    assert link_of(run_result(gpus=gpus, placement=placement)) == link
