"""Errors that a job got over, each beside the same error where it did not."""

import pytest
from stress.triage.decode.rank_output import classify_line

READY = "[2026-02-03 04:05:09] The server is fired up and ready to roll!"
SERVING = "[2026-02-03 04:05:09 TP0] Decode batch, #running-req: 3"
CLOSED = "RuntimeError: [/src/gloo/transport/tcp/pair.cc:547] Connection closed by peer"
OOM = "[2026-02-03 04:09:06 TP0] torch.OutOfMemoryError: CUDA out of memory."
STORE = "[rank1]:[W203 04:05:06.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3)"
STOP = "[2026-02-03 04:06:00] SIGTERM received. Draining requests and shutting down..."


def raised(error, file, function):
    frame = f'  File "/app/{file}", line 7, in {function}'
    return f"Traceback (most recent call last):\n{frame}\n    step()\n{error}"


def answered(status):
    return f'INFO:     192.0.2.1:5 - "POST /v1/completions HTTP/1.1" {status}'


TOO_LONG = raised("ValueError: the prompt is too long", "serving_chat.py", "create")


@pytest.mark.parametrize(
    ("error", "then"),
    [
        (TOO_LONG, answered(400)),
        (raised("ModuleNotFoundError: No module named 'kernels'", "a.py", "<module>"), READY),
        ("AttributeError: 'MessageFactory' object has no attribute 'GetPrototype'", SERVING),
        ("h:1:2 [0] net_ib.cc:1 NCCL WARN NET/IB : mlx5_9:1 Got async event : port error", SERVING),
        ("/src/transport/ibrc/ibrc.cpp:1850: non-zero status: 7 get_device_list failed", READY),
    ],
)
def test_an_error_counts_unless_the_job_goes_on(diagnose, error, then):
    assert diagnose(error).failure
    survived = diagnose(error, then)
    assert survived.failure is None
    assert [seen.relation for seen in survived.evidence] == ["hint"]
    assert diagnose(error, "```", "With the older image:", "```", then).failure
    assert diagnose(error, "server_args=ServerArgs(tp_size=8)", then).failure


def test_an_unknown_transport_warning_counts_only_for_want_of_more(diagnose):
    warning = "libfabric:9:17::efa:domain:efa_domain_open():7<warn> Failed to map a page"
    assert diagnose(warning).failure.kind == "transport_init"
    assert "only a warning" in diagnose(warning).caveats[0]
    assert diagnose(warning, "RuntimeError: NCCL error in: a.cpp:9").failure.line == 1
    assert diagnose(warning, "h:1:2 [0] NCCL INFO comm 0x1 - Init COMPLETE").failure is None
    killed = diagnose(warning, "Killed")
    assert (killed.failure.kind, killed.consequences) == ("process_died", [])
    assert classify_line(warning) is None


def test_a_request_that_broke_the_server_counts(diagnose):
    assert diagnose(TOO_LONG, answered(500), SERVING).failure.kind == "unknown"


def test_other_ranks_serve_on_after_a_fault(diagnose):
    assert diagnose(OOM, SERVING, READY).failure.kind == "out_of_memory"
    assert diagnose(raised("KeyError: 3", "a.py", "transfer_worker"), SERVING).failure


def test_a_failed_transfer_is_no_cause_of_a_later_crash(diagnose):
    lost = "[2026-02-03 04:00:06 TP0] Failed to get kvcache from prefill instance"
    assert diagnose(lost, SERVING).failure.kind == "network_error"
    found = diagnose(lost, SERVING, OOM)
    assert (found.failure.kind, found.consequences) == ("out_of_memory", [])


def test_stopping_a_job_is_no_failure(diagnose):
    stopped = diagnose(SERVING, STOP, CLOSED, "Killed")
    assert stopped.failure is None
    assert "told to stop" in stopped.caveats[-1]
    assert diagnose(CLOSED, STOP, "Killed").failure.kind == "network_error"
    assert diagnose(STOP, OOM, CLOSED).consequences == ["network_error"]


def test_the_stores_warning_counts_only_if_it_goes_on(diagnose):
    assert diagnose(STORE).failure is None
    assert diagnose(*[STORE] * 10).failure.kind == "network_error"


@pytest.mark.parametrize(
    "noise",
    [
        raised("KeyError: '/psm_1a2b'", "multiprocessing/resource_tracker.py", "main"),
        raised("ValueError: I/O operation on closed file.", "logging/__init__.py", "emit"),
        "Exception ignored in atexit callback: <function f>\n"
        + raised("RuntimeError: CUDA error: driver shutting down", "a.py", "f"),
    ],
)
def test_noise_at_exit(diagnose, noise):
    assert diagnose(noise).failure is None


def test_a_sticky_error_is_never_got_over(diagnose):
    line = (
        "Tuning failed: CUDA error: an illegal memory access was encountered. Falling back to eager"
    )
    assert diagnose(line, READY).failure.kind == "illegal_address"


def test_a_traceback_that_the_paste_cut_off_is_a_failure(diagnose):
    cut = raised("", "scheduler.py", "run_scheduler_process")
    assert diagnose(cut).failure.kind == "unknown"
    assert diagnose(cut, SERVING).failure is None
    assert diagnose(cut, "KeyboardInterrupt").failure is None


@pytest.mark.parametrize("prefix", ["\u2502", "Feb 03 04:05:06 router[93]:"])
def test_a_traceback_in_a_terminal_frame_or_the_journal(diagnose, prefix):
    lines = raised("KeyError: 3", "scheduler.py", "run_scheduler_process").splitlines()
    assert diagnose(*(f"{prefix} {line}" for line in lines)).failure.message == "KeyError: 3"
