import pytest

WAIT = "(EngineCore_DP{} pid=3{}) INFO 02-03 04:{:02}:00 [shm.py:9] No available shared memory broadcast block found in 60 seconds."
SERVES = "INFO 02-03 04:00:00 [loggers.py:9] Engine 000: Avg generation throughput: {} tokens/s"
COMPILED = "INFO 02-03 04:00:00 [monitor.py:9] torch.compile took 9 s in total"
PLACEMENT = "INFO 02-03 04:00:00 [ray_utils.py:9] Waiting for creating a placement group of specs for 10 seconds."
FILLER = ['INFO: "POST /v1/completions HTTP/1.1" 200 OK ' + "x" * 2000] * 600  # over two blocks
STOP = "(APIServer pid=1) INFO 02-03 04:30:00 [launcher.py:9] [shutdown] API server: shutdown triggered"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:9] Connection closed by peer [192.0.2.1]:9"


def waits(count, engine=0):
    return [WAIT.format(engine, engine, minute % 60) for minute in range(count)]


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([SERVES.format(9.1), *waits(2), SERVES.format(0.0)], "stall"),
        ([SERVES.format(9.1), *waits(2), *FILLER], "stall"),
        ([SERVES.format(9.1), *waits(1), *waits(1, engine=1)], None),
        ([*waits(9), SERVES.format(9.1)], None),
        ([*waits(9), *FILLER, SERVES.format(9.1), *FILLER], None),
        ([*waits(1), SERVES.format(9.1), *waits(1)], None),
        ([COMPILED, *waits(4)], None),
        ([COMPILED, *waits(5)], "stall"),
        ([PLACEMENT] * 4, None),
        ([PLACEMENT] * 5, "stall"),
        ([*[PLACEMENT] * 5, COMPILED], None),
        ([*waits(3), STOP, CLOSED], "stall"),
        ([*waits(3), "RuntimeError: DeepEP error: CPU recv timeout"], "ep_timeout"),
    ],
)
def test_waits_are_a_stall_only_if_nothing_follows(diagnose, lines, kind):
    failure = diagnose(*lines).failure
    assert (failure and failure.kind) == kind


def test_the_stall_is_the_last_run_of_waits(diagnose):
    failure = diagnose(*waits(80), SERVES.format(9.1), *waits(3)).failure
    assert (failure.line, failure.count) == (82, 3)
