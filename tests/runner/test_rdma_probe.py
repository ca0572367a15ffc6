"""The RDMA probe's waves and rules on made-up answers. tests/rdma runs them on real verbs."""

from dataclasses import replace

import pytest

from stress.analysis.conclusion import conclude
from stress.analysis.rdma_findings import report_on
from stress.analysis.stored_evidence import dump_evidence, load_evidence
from stress.campaign.isolate import conclusion as isolation
from stress.campaign.isolate.search import GroupTrial, pair_rounds
from stress.machine.nics import Gid
from stress.machine.perftest import Check, run_probes
from stress.machine.rdma_endpoints import Rails
from tests.made_up_fabric import DEAD, GOOD, LOSSY, MUTE, SLOW, rails, stalled, survey_of

HOSTS = [f"n{node}" for node in range(16)]
V4, OTHER_V4 = (Gid(n, f"::ffff:10.0.{n}.1", "RoCE v2", "eth0") for n in (3, 5))
ROCE = {"gid_index": 3, "gid": V4, "other_gid": OTHER_V4, "mtu": 9000}


def found(survey):
    return [(one.kind, one.nodes, one.state) for one in report_on(survey, HOSTS).findings]


def blamed(nodes, survey, **fields):
    culprit = conclude(load_evidence(dump_evidence(stalled(nodes, survey, **fields)))).culprit
    return culprit.kind, culprit.nodes


def between(links, fields, checks=tuple(Check)):
    bad = [set(link) for link in links]
    return lambda a, b, order: fields if {a, b} in bad and order.check in checks else None


def test_a_healthy_fabric_takes_one_transfer_for_each_other_node():
    waves = []
    report = report_on(survey_of([rails(8)] * 9, waves=waves), HOSTS)
    assert (report.findings, report.gaps, report.cleared) == ([], [], 9 * 8 * 8)
    assert len(waves) == 2 + 8
    assert "384 Gb/s in the median" in report.summary


@pytest.mark.parametrize(("fields", "state"), [(DEAD, "dead"), (LOSSY, "lossy"), (SLOW, "slow")])
@pytest.mark.parametrize(
    ("nodes", "links", "culprit"),
    [
        (4, [(1, 2)], ("link", (1, 2))),
        (3, [(0, 1), (1, 2)], ("node", (1,))),
        (4, [(0, 1), (2, 3)], ("unknown", ())),
    ],
)
def test_bad_paths_make_a_link_a_node_or_nobody(fields, state, nodes, links, culprit):
    survey = survey_of([rails(2, **ROCE)] * nodes, between(links, fields))
    assert {one[2] for one in found(survey)} == {state}
    assert blamed(nodes, survey) == culprit


@pytest.mark.parametrize("fields", [DEAD, LOSSY])
def test_a_fabric_that_is_bad_everywhere_singles_out_nothing(fields):
    assert blamed(3, survey_of([rails()] * 3, lambda *_: fields)) == ("unknown", ())
    assert blamed(2, survey_of([rails()] * 2, lambda *_: fields)) == ("link", (0, 1))


def test_one_bad_port_of_eight_names_its_node():
    def result(source, target, order):
        return DEAD if 5 in (source, target) and order.local.port == "mlx5_3:1" else None

    survey = survey_of([rails(8)] * 8, result)
    assert found(survey) == [("node", (5,), "dead")]
    assert "(mlx5_3:1)" in report_on(survey, HOSTS).findings[0].reason


def test_a_port_that_is_down_needs_no_probe():
    survey = survey_of([rails(), rails(active=False)], lambda *_: pytest.fail("it was probed"))
    assert found(survey) == [("node", (1,), "dead")]


@pytest.mark.parametrize("fields", [DEAD, LOSSY, SLOW, MUTE])
@pytest.mark.parametrize("check", [Check.REACH, Check.TRANSFER])
def test_one_bad_probe_accuses_nobody(fields, check):
    once = [fields]

    def result(source, target, order):
        return once.pop() if once and (source, target, order.check) == (1, 2, check) else None

    report = report_on(survey_of([rails(**ROCE)] * 3, result), HOSTS)
    assert (once, report.findings, report.cleared) == ([], [], 6)


@pytest.mark.parametrize("fields", [MUTE, {**SLOW, "busy": True}, {**GOOD, "bytes_per_s": None}])
def test_a_probe_that_says_nothing_neither_accuses_nor_clears(fields):
    report = report_on(survey_of([rails()] * 3, between([(1, 2)], fields)), HOSTS)
    assert (report.findings, report.cleared) == ([], 4)
    assert report.gaps[0].startswith("nothing is settled for 2 RDMA paths, such as n1")


def test_a_link_is_not_named_while_all_links_of_one_end_may_be_bad():
    def result(source, target, order):
        return {(1, 2): DEAD, (0, 1): MUTE}.get(tuple(sorted((source, target))))

    assert blamed(3, survey_of([rails()] * 3, result)) == ("unknown", ())


def test_a_slow_link_that_could_not_have_kept_the_ranks_waiting_is_not_blamed():
    survey = survey_of([rails()] * 3, between([(1, 2)], SLOW))
    assert blamed(3, survey, needed_bytes_per_s=1e6) == ("unknown", ())


def test_paths_are_compared_by_their_share_of_the_line_rate():
    narrow = Rails(endpoints=(replace(rails().endpoints[0], rate_gbps=25),))
    survey = survey_of(
        [rails()] * 3 + [narrow],
        lambda *way: {**GOOD, "bytes_per_s": 3e9} if 3 in way[:2] else None,
    )
    assert found(survey) == []


@pytest.mark.parametrize(
    ("fields", "checks", "state"),
    [
        (DEAD, [Check.REACH], "wrong_gid"),
        (DEAD, [Check.TRANSFER], "wrong_mtu"),
        ({"answered": True, "bytes_per_s": 1e7, "resent": 9}, [Check.TRANSFER], "wrong_mtu"),
    ],
)
def test_a_wrong_setting_is_named_and_no_hardware_is_blamed(fields, checks, state):
    survey = survey_of([rails(**ROCE)] * 3, between([(1, 2)], fields, checks))
    assert found(survey) == [("link", (1, 2), state)]
    assert blamed(3, survey) == ("unknown", ())


def test_gids_of_two_families_cannot_talk():
    v6 = rails(**{**ROCE, "gid": Gid(3, "fd00::1", "RoCE v2", "eth0")})
    assert found(survey_of([rails(**ROCE), v6, rails(**ROCE)])) == [("node", (1,), "wrong_gid")]


def test_a_node_that_falls_silent_is_not_taken_for_a_dead_link():
    survey = survey_of(
        [rails()] * 3,
        lambda source, target, order: DEAD if target == 2 else None,
        silent=lambda function, node: function is run_probes and node == 2,
    )
    report = report_on(survey, HOSTS)
    assert (report.findings, report.cleared) == ([], 2)
    assert report.gaps[0] == "RDMA was not probed on n2: it did not answer"


def test_what_there_was_no_time_for_is_not_cleared():
    report = report_on(survey_of([rails(2)] * 3, budget_s=0), HOSTS)
    assert (report.cleared, report.gaps) == (0, ["there was no time to probe 12 RDMA paths"])


def test_there_is_no_survey_without_a_port():
    assert survey_of([Rails(gap="there is no RDMA port", has_ports=False)] * 2) is None


@pytest.mark.parametrize(
    ("plan", "paths"),
    [({}, 12), ({"across_rails": True}, 24), ({"domains": ["a", "a", "b"]}, 8)],
)
def test_only_the_pairs_of_ports_in_use_are_probed(plan, paths):
    assert report_on(survey_of([rails(2)] * 3, **plan), HOSTS).cleared == paths


def test_a_node_with_fewer_ports_is_paired_by_name():
    survey = survey_of([rails(3), Rails(endpoints=rails(3).endpoints[1:])])
    assert {path.ends[0].port == path.ends[1].port for path in survey.paths} == {True}
    assert survey.gaps == {0: "no other node has a port to pair with mlx5_0:1"}


@pytest.mark.parametrize(
    ("failing", "links", "checks", "drain", "suspects"),
    [
        # NCCL and DeepEP can ride out one bad rail, so no trial need fail.
        ([], [(1, 2)], tuple(Check), [("n1", "n2")], []),
        ([("n1", "n2")], [], (), [("n1", "n2")], []),
        ([("n1", "n2")], [(1, 2)], [Check.TRANSFER], [], [("n1", "n2")]),
        ([("n1", "n2")], [(1, 0), (1, 2), (1, 3)], tuple(Check), [("n1",)], []),
    ],
)
def test_isolate_joins_its_trials_and_the_probe(failing, links, checks, drain, suspects):
    hosts = HOSTS[:4]
    groups = [(host,) for host in hosts] + [pair for pairs in pair_rounds(hosts) for pair in pairs]
    trials = [GroupTrial(g, g not in failing, 0.01, attempt=n) for g in groups for n in range(2)]
    probed = report_on(survey_of([rails()] * 4, between(links, DEAD, checks)), hosts).findings
    result = isolation.conclude(hosts, trials, 2.0, probed=probed)
    assert [[one.hosts for one in some] for some in (result.drain, result.suspects)] == [
        drain,
        suspects,
    ]
    assert result.verdict == "fail"
