"""Which failure is the first cause, and in which phase."""

import pytest
from stress.triage.diagnose.diagnosis import triage

TIMEOUT = "Warning: DeepEP timeout for dispatch receive, rank 1, local_expert_idx 0, src_rank 6"
TRAP = "RuntimeError: CUDA error: unspecified launch failure"
HOST_TIMEOUT = "RuntimeError: DeepEP error: timeout (dispatch CPU)"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB."
CLOSED = (
    "RuntimeError: [/src/gloo/transport/tcp/pair.cc:547] Connection closed by peer [192.0.2.1]:4000"
)
DIED = "Worker proc VllmWorker-2 died unexpectedly, shutting down executor."
STALL = "Watchdog timeout (self.watchdog_timeout=300)"
XID = "NVRM: Xid (PCI:0000:1b:00): 79, pid=7, GPU has fallen off the bus."
SUMMARY = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."


def raised(error, *frames, header=""):
    lines = [f"{header}Traceback (most recent call last):"]
    for frame in frames:
        file, _, function = frame.rpartition(":")
        lines += [f'  File "/app/{file or "a.py"}", line 7, in {function}', "    step()"]
    return "\n".join([*lines, error])


BUG = raised("KeyError: 3", "run_scheduler_process", "forward")
HANDLED = raised("ValueError: the prompt is too long", "serving_chat.py:create")


@pytest.mark.parametrize(
    ("cause", "echo", "kind"),
    [
        (TIMEOUT, TRAP, "ep_timeout"),
        (TIMEOUT, f"[rank1]: {TRAP}", "ep_timeout"),
        (f"[rank6]: {ILLEGAL}", TIMEOUT, "illegal_address"),
        (TIMEOUT, STALL, "ep_timeout"),
        (TIMEOUT, CLOSED, "ep_timeout"),
        (OOM, TIMEOUT, "out_of_memory"),
        (DIED, CLOSED, "process_died"),
        (XID, ILLEGAL, "hardware"),
        (BUG, CLOSED, "unknown"),
        (BUG, SUMMARY, "unknown"),
        (STALL, HANDLED, "stall"),
        (OOM, "I thought at first that it was an illegal memory access.", "out_of_memory"),
        ("[Bug]: illegal memory access under load", SUMMARY, "illegal_address"),
    ],
)
def test_the_cause_wins_wherever_it_stands(diagnose, cause, echo, kind):
    assert diagnose(cause, "", echo).failure.kind == kind
    assert diagnose(echo, "", cause).failure.kind == kind


@pytest.mark.parametrize(
    ("one", "other"), [(STALL, DIED), (TIMEOUT, ILLEGAL), (OOM, ILLEGAL), (STALL, BUG)]
)
def test_position_decides_where_either_may_cause_the_other(diagnose, one, other):
    for first, second in ((one, other), (other, one)):
        assert diagnose(first, "", second).failure.kind == diagnose(first).failure.kind


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("[2026-02-03 04:05:06 TP0]", "ERROR 02-03 04:07:00 [core.py:9]"),
        ("[2025-12-31 23:59:00]", "[2026-01-01 00:01:00]"),
        ("2026-02-03T12:00:00+08:00", "2026-02-03T04:05:00Z"),
    ],
)
def test_times_outrank_roles_and_the_order_of_files(tmp_path, early, late):
    (tmp_path / "a.log").write_text(f"{late} {OOM}\n")
    (tmp_path / "b.log").write_text(f"{early} {STALL}\n")
    found = triage(tmp_path)
    assert (found.failure.kind, found.failure.file) == ("stall", str(tmp_path / "b.log"))


def at(time, rank, text):
    return f"[2026-02-03 {time} TP{rank}] {text}"


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([f"[rank6]: {TRAP}", TIMEOUT], "launch_failure"),
        ([TIMEOUT, f"[rank6]: {TRAP}"], "ep_timeout"),
        ([at("04:05:06", 6, TRAP), TIMEOUT, at("04:05:07", 1, TRAP)], "ep_timeout"),
        ([TIMEOUT, at("04:05:07", 1, TRAP), at("04:03:26", 6, TRAP)], "launch_failure"),
        ([at("04:05:06", 6, TRAP), at("04:05:09", 1, HOST_TIMEOUT)], "ep_timeout"),
        ([at("04:03:26", 6, TRAP), at("04:05:09", 1, HOST_TIMEOUT)], "launch_failure"),
        ([TIMEOUT, "Error: Failed to initialize the TMA descriptor 719"], "ep_timeout"),
    ],
)
def test_a_launch_failure_is_the_cause_only_a_whole_timeout_before(diagnose, lines, kind):
    assert diagnose(*lines).failure.kind == kind


def test_hosts_in_different_time_zones(case_of):
    assert case_of(at("12:05:06", 9, OOM), at("04:05:08", 0, CLOSED)).diagnosis.failure.rank == 9


@pytest.mark.parametrize(
    ("time", "kind"),
    [
        ("Mon Jan 26 01:00:00", "stall"),
        ("Fri Feb  6 01:00:00", "stall"),
        ("Tue Feb  3 03:34:00", "hardware"),
        ("Tue Feb  3 12:00:00", "hardware"),
    ],
)
def test_dmesg_holds_the_errors_of_other_jobs(case_of, time, kind):
    found = case_of(f"[{time} 2026] {XID}", at("04:05:06", 0, STALL)).diagnosis
    assert found.failure.kind == kind
    assert "hardware" not in found.consequences


def test_an_order_that_nothing_shows_is_admitted(tmp_path):
    (tmp_path / "a.log").write_text(OOM)
    (tmp_path / "b.log").write_text(ILLEGAL)
    assert any("came first" in caveat for caveat in triage(tmp_path).caveats)


@pytest.mark.parametrize(
    ("frames", "phase"),
    [
        (["scheduler.py:__init__", "capture_one_batch_size", "forward_decode"], "graph_capture"),
        (["execute_dummy_batch", "_dummy_run"], "dummy_batch"),
        (["profile_run", "_dummy_run"], "warmup"),
        (["forward_extend", "deep_ep/buffer.py:internode_combine"], "combine"),
        (["forward_extend", "layers/attention/mla.py:forward"], "prefill"),
        (["prepare_mlp_sync_batch_raw"], "sync"),
        (["load_model"], "init"),
        (["_dummy_run"], "unknown"),
    ],
)
def test_the_phase_and_the_rank_come_from_the_traceback(diagnose, frames, phase):
    failure = diagnose(raised(ILLEGAL, *frames, header="[2026-02-03 04:05:06 TP5] Hit: ")).failure
    assert (failure.phase, failure.rank) == (phase, 5)


def test_another_ranks_frames_are_not_borrowed(diagnose):
    ours = [f"[rank1]: {line}" for line in raised(ILLEGAL, "forward_decode").splitlines()]
    theirs = [f"[rank2]: {line}" for line in raised(CLOSED, "capture").splitlines()]
    mixed = [line for pair in zip(theirs, ours, strict=True) for line in pair]
    assert diagnose(*mixed).failure.phase == "decode"


def test_a_capture_that_ended_is_not_the_phase(diagnose):
    begin, end = "Capture cuda graph begin.", "Capture cuda graph end."
    assert diagnose(begin, ILLEGAL).failure.phase == "graph_capture"
    assert diagnose(begin, end, ILLEGAL).failure.phase == "unknown"


@pytest.mark.parametrize(
    ("error", "frame", "kind"),
    [
        ("RuntimeError: NCCL error: unhandled system error", "ncclCommInitRank", "transport_init"),
        ("RuntimeError: NCCL error: unhandled system error", "ncclAllReduce", "network_error"),
        ("RuntimeError: [gloo/tcp/pair.cc:7] Connection refused", "new_group", "transport_init"),
        ("AssertionError", "deep_ep/buffer.py:dispatch", "ep_assertion"),
        ("RuntimeError: shape '[4, 8]' is invalid", "dp_attention.py:dp_scatter", "dp_batch_mismatch"),
        ("RuntimeError: shape '[4, 8]' is invalid", "linear.py:forward", "unknown"),
        ("MemoryError", "load_weights", "out_of_memory"),
    ],
)  # fmt: skip
def test_frames_decide_what_words_cannot(diagnose, error, frame, kind):
    assert diagnose(raised(error, frame)).failure.kind == kind


def test_an_exception_just_before_a_stall_is_its_cause(diagnose):
    lost = raised("ValueError: cannot deserialize", "serialization.py:deserialize")
    assert diagnose(lost, "", STALL).failure.kind == "unknown"
    assert diagnose(lost, *["serving"] * 200, STALL).failure.kind == "stall"


def test_a_title_that_quotes_the_error_yields_to_the_log(diagnose):
    error = "RuntimeError: NCCL error: unhandled system error"
    failure = diagnose(error, "", raised(f"{error} (see NCCL_DEBUG)", "ncclCommInitRank")).failure
    assert (failure.kind, failure.line) == ("transport_init", 6)


@pytest.mark.parametrize("wrapper", ["ray.exceptions.RayTaskError(RuntimeError): ray::Worker.step()", "torch.multiprocessing.spawn.ProcessRaisedException:"])  # fmt: skip
def test_a_wrapper_is_not_the_error_that_it_carries(diagnose, wrapper):
    inner = raised("RuntimeError: DeepEP error: CPU recv timeout", "dispatch")
    assert diagnose(raised(wrapper, "<module>"), inner).failure.kind == "ep_timeout"


def test_a_report_with_no_log_says_so(diagnose):
    found = diagnose("Every run crashes during CUDA graph capture with CUDA_ERROR_ILLEGAL_ADDRESS.")
    assert (found.failure.kind, found.failure.phase) == ("illegal_address", "graph_capture")
    assert "prose" in found.caveats[0]
