import pytest

WAIT = "(EngineCore pid=3) INFO 02-03 04:{:02}:50 [shm.py:9] No available shared memory broadcast block found in 60 seconds."
LOADS = "INFO 02-03 04:00:30 [runner.py:9] Starting to load model a"
FILLER = ['INFO: "GET /health HTTP/1.1" 200 OK ' + "x" * 2000] * 600  # over two blocks
FRAME = '(Worker_TP1 pid=4) {} 02-03 04:00:00 [a.py:9]   File "/w/a.py", line 7, in load_model'


def stats(second, tokens=0.0, running=2, cache=4.5, engine=0):
    return (
        f"DEBUG 02-03 04:{second // 60:02}:{second % 60:02} [loggers.py:9] Engine {engine:03}: "
        f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens} tokens/s, "
        f"Running: {running} reqs, Waiting: 0 reqs, GPU KV cache usage: {cache}%"
    )


STILL = [stats(second) for second in range(0, 70, 10)]


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([stats(0, tokens=9.5), *STILL], 2),
        ([*FILLER, *STILL], 601),
        ([*STILL, stats(60, running=0, engine=1)], 1),
        ([stats(0), WAIT.format(0)], 1),
        (STILL[:-1], None),
        ([*STILL, stats(70, tokens=0.1)], None),
        ([*STILL, stats(70, running=0)], None),
        ([*STILL, LOADS], None),
        ([stats(second, running=0) for second in (0, 600)], None),
        ([stats(second, cache=second / 10) for second in range(0, 300, 10)], None),
        ([stats(0), stats(60, engine=1)], None),
        ([stats(0), WAIT.format(30)], None),
        ([stats(0), LOADS, WAIT.format(1)], None),
    ],
)
def test_requests_that_run_for_a_minute_with_no_token_are_a_stall(diagnose, lines, line):
    failure = diagnose(*lines).failure
    assert (failure and (failure.kind, failure.line)) == (line and ("stall", line))


def test_a_later_error_says_more_than_the_standstill(diagnose):
    assert diagnose(*STILL, "DeepEP error: CPU recv timeout").failure.kind == "ep_timeout"


def test_a_piece_of_a_traceback_is_a_failure(diagnose):
    found = diagnose(*[FRAME.format("ERROR")] * 2)
    assert (found.failure.kind, found.failure.phase, found.suspects) == ("unknown", "init", [])
    assert "cut off" in found.caveats[0]


@pytest.mark.parametrize(
    "lines",
    [
        [FRAME.format("WARNING")],
        [FRAME.format("ERROR"), LOADS],
        ["Stack (most recent call last):", FRAME.format("ERROR")],
        ['  File "a.py", line 7, in f', "KeyboardInterrupt"],
        ['  File "a.py", line 7 in f'],  # as `faulthandler` prints on request
    ],
)
def test_other_stacks_are_not(diagnose, lines):
    assert diagnose(*lines).failure is None
