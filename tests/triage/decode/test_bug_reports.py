"""Shapes that whole bug reports have: an error over several lines, in a wrapper, or in prose."""

import pytest


def raised(function, error, file="app.py"):
    return f'Traceback (most recent call last):\n  File "/w/{file}", line 7, in {function}\n    f()\n{error}'


def nccl_report(warning, function="step", code="ncclInternalError: Internal check failed."):
    head = (
        "torch.distributed.DistBackendError: NCCL error in: a.cpp:9, an error, NCCL version 2.21.5"
    )
    return raised(function, f"{head}\n{code}\nLast error:\n{warning}")


CLOSED = "socketProgress: Connection closed by remote peer a<9>"
WARNED = f"h:1:2 [0] misc/socket.cc:9 NCCL WARN {CLOSED}"
BARE = "RuntimeError: NCCL error: internal error - please report this issue to the NCCL developers"
SIGQUIT = "[2026-02-03 04:05:06] Received sigquit from a child process."
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"

# fmt: off
CASES = {
    "an unseen last warning": ("transport_init", nccl_report("the widget is purple")),
    "a last warning of traffic": ("network_error", nccl_report("ibv_post_send() failed")),
    "a last warning of a call": ("unknown", nccl_report("Reduce : sendbuff is not a valid pointer")),
    "a known last warning": ("out_of_memory", nccl_report("Failed to CUDA calloc 8 bytes")),
    "no last warning": ("unknown", nccl_report("Exception raised from check at a.cpp:9")),
    "a CUDA call in a step": ("unknown", nccl_report("Cuda failure 1 'invalid argument'")),
    "a CUDA call in set-up": ("transport_init", nccl_report("Cuda failure 1 'invalid argument'", "new_group")),
    "a peer lost in a step": ("network_error", WARNED, nccl_report(CLOSED)),
    "a peer lost in set-up": ("transport_init", WARNED, nccl_report(CLOSED, "init_process_group")),
    "a peer lost while connecting": ("transport_init", WARNED, "h:1:2 [0] proxy.cc:9 NCCL WARN Proxy Call to rank 1 failed (Connect)"),
    "an error that unwinds through set-up": ("transport_init", WARNED, "h:1:2 [0] NCCL INFO group.cc:9 -> 6 [Async thread]"),
    "a failed path, whatever follows": ("network_error", "h:1:2 [0] NCCL WARN NET/IB : Got completion from peer a with error 12", "h:1:2 [0] NCCL INFO bootstrap.cc:9 -> 6"),
    "a system error from a call": ("transport_init", "RuntimeError: NCCL error in: a.cpp:9, unhandled system error, NCCL version 2.7.8", "ncclSystemError: System call failed"),
    "a system error from the watchdog": ("network_error", "what():  NCCL error: unhandled system error, NCCL version 2.7.8", "ncclSystemError: System call failed"),
    "a crash after no route": ("transport_init", "h:1:2 [0] NCCL WARN Connect to a<9> failed : No route to host", "", "Segmentation fault"),
    "a crash that refuses connections": ("process_died", "h:1:2 [0] NCCL WARN Connect to a<9> failed : Connection refused", "", "Segmentation fault"),
    "a crash that ends a connect": ("process_died", "h:1:2 [0] proxy.cc:9 NCCL WARN Failed to execute operation Connect from rank 1, retcode 6", "", "Segmentation fault"),
    "a report without its head": ("transport_init", "ncclInternalError: Internal check failed.", "Last error:", "the widget is purple"),
    "another program's last error": (None, "Last error:", "the widget is purple"),
    "a trainer's first collective": ("transport_init", raised("_broadcast_model", BARE)),
    "an unanswered warm-up": ("stall", raised("_wait_and_warmup", "requests.exceptions.ReadTimeout: timed out"), SIGQUIT),
    "a warm-up whose worker failed": ("out_of_memory", "CUDA out of memory.", raised("_wait_and_warmup", "TimeoutError: timed out")),
    "a missing library": ("unknown", "./a: error while loading shared libraries: libb.so", "", "mpirun detected that one or more processes exited"),
    "a kernel's own launch check": ("launch_failure", "RuntimeError: widget kernel (small) launch failed"),
    "a parent's copy of a traceback": ("transport_init", raised("join", "Exception:", "torch/multiprocessing/spawn.py"), "", raised("new_group", BARE)),
    "a sentence that names the error": ("network_error", "An illegal memory access happens", "", "h:1:2 [0] NCCL WARN NET/IB : Got completion with error 4", "", f"[rank0]: {ILLEGAL}"),
    "an exception after Chinese text": ("unknown", "\u51fa\u73b0Exception: no widget"),
    "uneven splits": ("dp_batch_mismatch", "RuntimeError: Split sizes doesn't match total dim 0 size"),
    "DeepEP's counters alone": ("ep_timeout", "Global rank: 6, num_recv_tokens: -1, num_rdma_recv_tokens: -1"),
    "DeepGEMM's assertion": ("unknown", "RuntimeError: Failed: Assertion error csrc/utils/layout.hpp:9 'false'"),
    "a crash after a failed set-up": ("transport_init", raised("ncclCommInitRank", BARE), "Segmentation fault"),
    "the code quoted above its warning": ("transport_init", "ncclSystemError: System call failed", "", "h:1:2 [0] include/shm.h:9 NCCL WARN the widget is purple"),
    "an engine's own kill": ("unknown", SIGQUIT, "Killed", "", "KeyError: 'widget'"),
    "another's kill": ("process_died", "Killed", "", "KeyError: 'widget'"),
    "a launcher's summary": ("unknown", "KeyError: 'widget'", raised("<module>", "subprocess.CalledProcessError: Command 'x' returned 1", "distributed/launch.py")),
    "a child that left its pipe": ("process_died", raised("_recv", "EOFError", "multiprocessing/connection.py")),
    "a compiler that crashed": ("unknown", raised("build", "subprocess.CalledProcessError: Command '['cc']' died with <Signals.SIGSEGV: 11>.")),
    "a class of any name": ("unknown", raised("run_scheduler_process", "torch._dynamo.exc.Unsupported: no"), SIGQUIT),
    "a traceback cut short": ("unknown", "Scheduler hit an exception: " + raised("step", ""), SIGQUIT),
    "a failed check": ("unknown", "[F203 04:05:06.1 a.cu:9] Check failed: ok", "[2026-02-03 04:05:07] Rank 0 scheduler is dead"),
    "the interpreter's end": ("process_died", "Fatal Python error: the widget is purple"),
    "a slip in DP code": ("unknown", raised("prepare_mlp_sync_batch", "TypeError: no argument 'size'")),
    "a slip before a fault": ("unknown", raised("run_scheduler_process", "KeyError: 1"), raised("step", ILLEGAL)),
    "a slip after a fault": ("illegal_address", raised("step", ILLEGAL), raised("run_scheduler_process", "KeyError: 1")),
    "a quoted exception": ("unknown", "We get `ValueError: no widget` at the start."),
    "a quoted 'not'": ("out_of_memory", 'We get "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static"'),
    "a check macro": ("unknown", "CUDA error (a.cu:9): invalid argument"),
    "an unanswered health check": ("stall", "Health check failed. Server couldn't get a response from detokenizer"),
    "an answered health check": (None, "Server couldn't get a response from detokenizer", "Decode batch, #running-req: 1"),
    "an optional all-reduce": (None, "Setup failed: peer access is not supported between these two devices. To silence this, x"),
    "Megatron's check for NaN": ("wrong_result", "RuntimeError: Rank 5, node a, device 5, iteration 9: Unexpected result nan (message='found NaN in local grad norm')"),
    "a logged mention": (None, "2026-02-03 04:05:06 the plugin (ImportError: no widget) is optional"),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_the_first_cause(diagnose, case):
    kind, *lines = CASES[case]
    failure = diagnose(*lines).failure
    assert (failure and failure.kind) == kind


def test_a_prefix_with_a_process_id(diagnose):
    lines = raised("_wait_and_warmup", "requests.exceptions.ReadTimeout: timed out").splitlines()
    found = diagnose(*(f"2026-02-03 04:05:06 ERROR 228 [ TP1 a.py:9] {line}" for line in lines))
    assert found.failure.kind == "stall"


def test_the_last_warning_is_the_evidence(diagnose):
    lines = [f"[rank3]: {line}" for line in nccl_report("the widget is purple").splitlines()]
    failure = diagnose(*lines).failure
    assert (failure.message, failure.line, failure.rank) == ("the widget is purple", len(lines), 3)


def test_an_exception_during_capture_is_not_a_fault_of_capture(diagnose):
    failure = diagnose("Exception: Capture cuda graph failed: shapes differ", SIGQUIT).failure
    assert (failure.kind, failure.phase) == ("unknown", "graph_capture")
