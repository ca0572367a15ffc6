from collections import Counter

from stress.traffic.server_load import planned_requests, trace_left_out
from tests.serving import server_scenario


def scenario(duration, seed=0, **requests):
    workload = {"duration": duration, "requests": requests}
    return server_scenario(seed=seed, server={"command": "x"}, workload=workload)


def times(*arguments, **requests):
    return [request.at_s for request in planned_requests(scenario(*arguments, **requests))]


def test_the_rate_counts_seconds_and_the_seed_decides():
    drawn = times("100s", rate=10)
    assert 900 < len(drawn) < 1100 and drawn == sorted(drawn) and len(set(drawn)) > 850
    assert drawn == times("100s", rate=10) != times("100s", 1, rate=10)


def test_bursts_come_at_their_seconds():
    assert Counter(times("11s", rate=0, burst={"size": 3, "every": 5})) == {0: 3, 5: 3, 10: 3}


def test_a_quiet_spell_holds_its_requests_back_and_loses_none():
    drawn = times("20s", rate=10, quiet={"every": "10s", "duration": "4s"})
    assert len(drawn) == len(times("20s", rate=10)) and drawn.count(10) > 20
    assert not [at_s for at_s in drawn if 6 <= at_s < 10 or 16 <= at_s < 20]


def test_a_trace_keeps_its_times_and_says_what_came_too_late():
    loaded = scenario("2s", rate=0, trace={"rows": "0,5,6 1250,7,8 2000,9,9"}, dp_ranks=[3, 1])
    assert list(planned_requests(loaded)) == [(0, 5, 6, 3, None), (1.25, 7, 8, 1, None)]
    assert trace_left_out(loaded) == 1
