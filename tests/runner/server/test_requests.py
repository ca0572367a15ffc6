"""What the client makes of each way in which a server can answer. A stand-in gives the answers."""

import itertools
import random

import pytest

from stress.launch.cluster import Cluster
from stress.report.html.render import render
from stress.report.results import open_result
from tests.running import merged
from tests.serving import free_port, run_server
from tests.targets.server.stand_in import StandIn, serving

QUICK = {"step": "2s"}


@pytest.fixture
def stand_in():
    return StandIn(gap_s=0.005)


@pytest.fixture
def load(stand_in, tmp_path):
    with serving(stand_in) as url:
        base = {"server": {"url": f"{url}/v1/", "dp_size": 2}}
        yield lambda **changes: run_server(Cluster("local"), tmp_path, **merged(base, changes))


def after_the_calibration(stand_in, shift):
    stand_in.shift = lambda rank: shift(rank) if ("0", 16, False) in stand_in.seen else 0.0


def test_every_request_has_its_row_and_idle_ranks_stay_idle(load, stand_in):
    requests = {"rate": 0, "burst": {"size": 40}, "dp_ranks": [1], "cancel": 0.5, "output": 30}
    result = load(workload={"requests": requests})
    result.assert_clean()
    rows = result.rows("requests", role="load")
    assert len(rows) == 40 == sum(result["server"]["requests"].values())
    assert {row["ending"] for row in rows} == {"completed", "cancelled"}
    for row in rows:
        is_whole = row["output_tokens"] == 30 and row["ttft_s"] > 0 and row["max_gap_s"] > 0
        assert (row["dp_rank"], is_whole) == (1, row["ending"] == "completed")
    last_s = max(row["end_s"] for row in rows)
    canaries = result.rows("requests", role="canary")
    assert {row["dp_rank"] for row in canaries if row["due_s"] < last_s} == {1}
    assert {row["dp_rank"] for row in canaries} == {0, 1}
    assert len(result.rows("requests")) >= len(stand_in.seen)
    assert {row["status"] for row in result.rows("health")} == {200}


@pytest.mark.parametrize(
    ("behaviour", "ending", "is_silent"),
    [
        ("error_event", "error_event", True),
        ("short", "truncated", True),
        ("own_count", "truncated", True),
        ("garbage", "malformed", True),
        ("endless", "malformed", True),
        ("error", "error", False),
        ("disconnect", "disconnected", False),
    ],
)
def test_a_request_that_ends_badly_fails_the_run(load, stand_in, behaviour, ending, is_silent):
    stand_in.behaviour = behaviour
    result = load()
    assert (result["verdict"], result["culprit"]["kind"]) == ("fail", "unknown")
    assert f"ended as {ending}" in result["failure"]["message"]
    assert (result["server"]["coping"]["silent_failures"] > 0) == is_silent


def test_comments_in_a_stream_are_no_progress_and_health_is_held_to_its_bound(load, stand_in):
    stand_in.behaviour = "keep_alive"
    expect = {"failure": "stall", "server": {"health_wrong": "2.5s"}}
    result = load(deadlines=QUICK, server={"canary_every": "1h"}, expect=expect)
    assert result["verdict"] == "fail" and "expect.server.health_wrong" in result["reason"]
    coping = result["server"]["coping"]
    assert coping["hung_requests"] == len(result.rows("requests", ending="hung")) > 0
    page = render(open_result(result["path"]))
    assert "Latency and /health over time" in page and "/health said 200 for" in page


@pytest.mark.parametrize("shift", [0.02, 1.0, float("nan")])
def test_a_rank_whose_answers_have_changed_is_a_wrong_result(load, stand_in, shift):
    after_the_calibration(stand_in, lambda rank: shift if rank == "1" else 0.0)
    result = load(deadlines=QUICK, workload={"requests": {"dp_ranks": [0]}})
    assert (result["verdict"], result["failure"]["kind"]) == ("fail", "wrong_result")
    assert "DP rank 1" in result["failure"]["message"]


def test_a_fault_takes_no_credit_for_a_stall_that_began_before_it(load, stand_in):
    stand_in.behaviour = "keep_alive"
    result = load(
        server={"canary_every": "1h"},
        workload={"duration": "10s", "requests": {"rate": 0, "burst": {"size": 2}}},
        deadlines={"step": "4s"},
        faults=[{"kind": "command", "at": "3.7s", "inject": ["true"], "heal": ["true"]}],
        expect={"failure": "stall"},
    )
    assert result["verdict"] == "inconclusive" and "never fired" in result["reason"]


def test_a_wrong_answer_after_an_expected_stall_is_no_pass(load, stand_in):
    stand_in.behaviour = "keep_alive"
    after_the_calibration(stand_in, lambda rank: 1.0 if rank == "1" else 0.0)
    changes = {"workload": {"requests": {"dp_ranks": [0]}}, "server": {"canary_every": "1h"}}
    result = load(deadlines={"step": "2s"}, expect={"failure": "stall"}, **changes)
    assert (result["verdict"], result["wrong_data"]["kind"]) == ("fail", "wrong_result")


@pytest.mark.parametrize(("shift", "said"), [(-1, "ranks 0 and 1"), (float("nan"), "no numbers")])
def test_a_rank_that_is_wrong_from_the_start_is_not_its_own_reference(load, stand_in, shift, said):
    stand_in.shift = lambda rank: shift if rank == "1" else 0.0
    result = load()
    assert said in result["failure"]["message"] and result["server"]["coping"]["recovery_s"] is None


def test_one_noisy_rank_does_not_widen_the_tolerance_unnoticed(load, stand_in):
    drawn = random.Random(1)
    stand_in.shift = lambda rank: 0.15 * (rank == "1" and drawn.random() < 0.3)
    result = load()
    assert result["verdict"] == "inconclusive" and "DP rank 1's answers waver" in result["reason"]


def test_an_outage_counts_from_the_last_token_and_not_from_the_error(load, stand_in):
    stand_in.behaviour = "late_error"
    workload = {"requests": {"rate": 0, "burst": {"size": 2}}}
    result = load(workload=workload, server={"canary_every": "1h"})
    assert result["server"]["coping"]["watched_s"] > 1


def test_health_that_is_down_while_requests_succeed_is_wrong_too(load, stand_in):
    stand_in.health = lambda: 503 if stand_in.seen else 200
    result = load(workload={"duration": "1.5s"}, expect={"server": {"health_wrong": 0}})
    assert result["verdict"] == "fail" and "while it served" in result["reason"]


def test_one_answer_that_is_a_little_off_is_inconclusive(load, stand_in):
    shifts = itertools.chain([0.02], itertools.repeat(0.0))
    after_the_calibration(stand_in, lambda rank: next(shifts))
    result = load(workload={"requests": {"dp_ranks": [0]}})
    assert result["verdict"] == "inconclusive" and "right when asked again" in result["reason"]


@pytest.mark.parametrize(("noise", "verdict"), [(0.02, "pass"), (2.0, "inconclusive")])
def test_the_tolerance_follows_the_noise_until_it_could_hide_anything(
    load, stand_in, noise, verdict
):
    drawn = random.Random(1)
    stand_in.shift = lambda rank: -drawn.uniform(0, noise)
    result = load()
    assert result["verdict"] == verdict, result["reason"]
    assert noise / 2 < result["server"]["canaries"]["noise"] <= noise


def test_a_refused_long_context_is_no_pass(load):
    result = load(faults=[{"kind": "long_context", "rank": 1, "at": 0, "tokens": 6000}])
    assert result["verdict"] == "inconclusive" and "the prompt is too long" in result["reason"]
    assert [row["dp_rank"] for row in result.rows("requests", role="long_context")] == [1]


@pytest.mark.parametrize(
    ("server", "said"), [({"dp_size": 8}, "no such DP rank"), ({"engine": "sglang"}, "is vllm")]
)
def test_a_scenario_that_does_not_fit_the_server_is_inconclusive(load, server, said):
    result = load(server=server)
    assert result["verdict"] == "inconclusive" and said in result["reason"]


def test_a_key_is_asked_for_by_name_and_then_used(load, stand_in, monkeypatch):
    stand_in.key = "sesame"
    assert "EPSTRESS_API_KEY" in load()["reason"]
    monkeypatch.setenv("EPSTRESS_API_KEY", "sesame")
    load().assert_clean()


def test_a_server_that_is_not_there_is_inconclusive(tmp_path):
    server = {"url": f"http://127.0.0.1:{free_port()}"}
    result = run_server(Cluster("local"), tmp_path, server=server, deadlines={"startup": "1s"})
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert "deadlines.startup" in result["reason"]
