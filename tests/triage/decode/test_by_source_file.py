"""Invented messages in each library's frame: only the frame and the source file can place them."""

import re

import pytest
from stress.triage.decode.matching import SIGNATURES
from stress.triage.decode.rank_output import classify_line, classify_text
from stress.triage.decode.signatures import by_source_file

ENDS_A_RUN = {"ep_timeout", "ep_assertion", "device_assert", "collective_timeout"}
TEXT = "the widget is purple"


def nccl(source, text=TEXT):
    return f"h:1:2 [0] {source} NCCL WARN {text}"


def raised(file, function, error):
    return f'Traceback (most recent call last):\n  File "/app/{file}", line 7, in {function}\n    f()\n{error}'


# fmt: off
FRAMED = {
    "transport_init": [
        nccl("init.cc:9"),
        nccl("graph/topo.cc:9 (ncclTopoGetSystem)"),
        nccl("transport/net_ib/connect.cc:9"),
        nccl("init.cc:9", "Cuda failure 999 'unknown error'"),
        nccl("open_rail:9", "NET/OFI Unable to paint the widget"),
        nccl("misc/socket.cc:9", "socketStartConnect: Connect to 192.0.2.1<9> failed : No route to host"),
        nccl("setup:9", "NET/OFI Disabling the widget failed: Protocol not available"),
        "/w/src/modules/bootstrap/uid/bootstrap_uid.cpp:paint:9: cannot paint the widget",
        "E0203 04:05:06.123456 77 store_py.cpp:9] Failed to mount the widget",
        "Call to ibv_paint_widget failed with error Invalid argument",
        f"/w/src/host/mem/mem.cpp:nvshmemi_paint:9: {TEXT}",
        f"/w/src/modules/transport/libfabric/libfabric.cpp:9: error status: 3 {TEXT}",
        "[/w/src/host/init/init.cu:9] cuda failed with invalid argument",
        f"RuntimeError: NCCL exception (/w/csrc/kernels/backend/nccl.cu:9): 5 {TEXT}",
        f"RuntimeError: [enforce fail at /w/gloo/transport/tcp/device.cc:9] rv == 0. {TEXT}",
        "RuntimeError: [/w/gloo/transport/tcp/pair.cc:9] bind: the widget is purple",
        f"[E203 04:05:06.1 socket.cpp:9] [c10d] {TEXT}",
        f"torch.distributed.DistStoreError: {TEXT}",
        f"[1.5] [h:9:0] ucp_context.c:9 UCX  ERROR {TEXT}",
        f"[h:9:0:9] rc_iface.c:9 Fatal: {TEXT}",
        f"E0203 04:05:06.123456 77 rdma_context.cpp:9] {TEXT}",
    ],
    "network_error": [
        nccl("transport/net_ib/p2p.cc:9"),
        nccl("include/ibvwrap.h:9", "ibv_post_send() failed with error Bad file descriptor"),
        f"/w/src/host/proxy/proxy.cpp:progress_channels:9: {TEXT}",
        f"RuntimeError: [/w/gloo/transport/tcp/pair.cc:9] {TEXT}",
        f"[1.5] [h:9:0] tcp_ep.c:9 UCX  ERROR {TEXT}",
        "libfabric:9:17::cxi:cq:paint():7<warn> error on the widget",
        f"E0203 04:05:06.123456 77 worker_pool.cpp:9] {TEXT}",
    ],
    "unknown": [nccl("enqueue.cc:9"), f"/w/src/host/coll/barrier/barrier.cpp:paint:9: {TEXT}"],
    "illegal_address": [nccl("init.cc:9", "Cuda failure 700 'an illegal memory access was encountered'")],
}
HARMLESS = [
    nccl("init.cc:9", "NCCL_WIDGET=3 is being ignored"),
    nccl("graph/topo.cc:9", "NCCL_WIDGET: unknown value 'x', defaulting to ALL"),
    nccl("init.cc:9", "commReclaim: comm 0x1 (rank = 0) in abort, error 3"),
    nccl("transport/net_ib/init.cc:9", "NET/IB : Unable to open device mlx5_9"),
    "h:1:2 [0] NCCL INFO NET/OFI Failed to paint the widget",
    "h:1:2 [0] NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34)",
    "h:1:2 [0] NCCL INFO NCCL timeout increased to 30",
    "/w/src/host/transport/transport.cpp:nvshmemi_transport_init:9: init failed for transport: IBGDA",
    "/w/src/modules/transport/ibgda/ibgda.cpp:paint:9: no widget. Skipping transport.",
    "/w/src/modules/transport/ibrc/ibrc.cpp 9 proxy progress on device: 0",
    "/w/src/host/proxy/proxy.cpp:9:5: warning: unused variable",
    "[/w/gloo/transport/tcp/debug_logger.cc:9] ERROR failed to connect, willRetry=1, retry=1",
    "[W203 04:05:06.1 socket.cpp:9] [c10d] The hostname of the client socket cannot be retrieved. err=-3",
    "[1.5] [h:9:0] ucp_context.c:9 UCX  WARN  network device 'mlx5_9:1' is not available",
    "libfabric:9:17::core:core:ofi_hmem_init():7<warn> Failed to initialize hmem iface",
    "I0203 04:05:06.123456 77 rdma_context.cpp:9] RDMA device: mlx5_0, LID: 0",
    "h:1:2 [0] NCCL INFO Failed to register memory with DMA-BUF, error=1. Trying a different way.",
    "h:1:2 [0] NCCL INFO NET/IB: probe: Got completion with error (devIndex=1)",
    "/w/src/modules/bootstrap/uid/bootstrap_uid.cpp:bootstrap_uid_alltoall:9: rank 1 nranks 8 size 4",
    nccl("transport/p2p.cc:9", "rank 0 failed to IPC register userbuff 0x1"),
    nccl("net_fastsocket.cc:9", "Cannot get incoming CPU."),
    "Exit code: 0",
    "Exit Code: 143",
    "[TRT] [E] no such tactic, skipping",
    "fatal: not a git repository",
    "Read timeout [30 s], write timeout [30 s]",
    "WARNING 02-03 04:05:06 [a.py:1] The per-rank token budget exceeds the default; growing the buffer",
]
# fmt: on
UNSEEN = nccl("transport/net.cc:9")
SYSTEM = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed"
COMPLETE = "h:1:3 [1] NCCL INFO comm 0x1 - Init COMPLETE"


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, texts in FRAMED.items() for t in texts])
def test_a_frame_and_a_source_give_the_kind(diagnose, kind, text):
    assert classify_line(text) == kind
    assert diagnose("starting", text).failure.kind == kind
    assert diagnose(f"(Worker pid=7) {text}").failure.kind == kind


@pytest.mark.parametrize("text", HARMLESS)
def test_a_harmless_line_in_the_same_frame(diagnose, text):
    assert classify_line(text) is None
    assert diagnose(text).failure is None


def test_any_programs_error_level_counts_only_for_want_of_more(diagnose):
    line = f"[02/03/2026-04:05:06] [TRT] [E] {TEXT}"
    assert diagnose(line).failure.kind == "unknown"
    assert diagnose(line, "INFO: Application startup complete.").failure is None
    assert diagnose(line, "Killed").failure.kind == "process_died"
    assert diagnose(f"what():  [TM][ERROR] {TEXT}").failure.signature == "uncaught_exception"
    assert classify_line(line) is None


def test_no_frame_can_end_a_live_run():
    assert not ENDS_A_RUN & {row.kind for row in (*by_source_file.CUDA_CALLS, *by_source_file.ROWS)}


def test_every_condition_compiles():
    for row in SIGNATURES:
        for pattern in filter(None, (row.needs, row.unless)):
            assert not re.compile(pattern, re.VERBOSE).search(""), row.name


@pytest.mark.parametrize("end", [SYSTEM, "Segmentation fault", "[rank0]: RuntimeError: no good"])
def test_it_explains_a_vague_end_that_follows(diagnose, end):
    found = diagnose(UNSEEN, end)
    assert (found.failure.kind, found.failure.line) == ("transport_init", 1)
    assert "not a known one" in found.caveats[0]


def test_it_explains_neither_a_known_fault_nor_a_distant_end(diagnose):
    for kind, end in (
        ("out_of_memory", "CUDA out of memory."),
        ("ep_timeout", "DeepEP error: timeout"),
    ):
        assert diagnose(UNSEEN, end).failure.kind == kind
        assert classify_text(f"{UNSEEN}\n{end}") == kind
    assert diagnose(UNSEEN, *["step"] * 200, "Segmentation fault").failure.kind == "process_died"


def test_it_follows_from_a_peer_that_was_lost_before(diagnose):
    lost = nccl("misc/socket.cc:9", "socketProgress: Connection closed by remote peer a<9>")
    assert diagnose(lost, UNSEEN).failure.kind == "network_error"


def test_a_finished_start_clears_it_unless_nccl_returned_an_error(diagnose):
    assert diagnose(UNSEEN, COMPLETE).failure is None
    assert diagnose(UNSEEN, COMPLETE, SYSTEM).failure.kind == "transport_init"


@pytest.mark.parametrize(
    ("file", "function", "error", "kind"),
    [
        ("torch/distributed/rendezvous.py", "_get_env", f"ValueError: {TEXT}", "transport_init"),
        ("deep_ep/buffer.py", "__init__", f"RuntimeError: {TEXT}", "transport_init"),
        ("deep_ep/buffer.py", "__init__", "RuntimeError: CUDA error: unknown", "transport_init"),
        ("deep_ep/buffer.py", "__init__", "TypeError: no such argument", "unknown"),
        ("deep_ep/buffer.py", "dispatch", f"RuntimeError: {TEXT}", "unknown"),
    ],
)
def test_an_exception_is_placed_by_the_code_that_raised_it(diagnose, file, function, error, kind):
    assert diagnose(raised(file, function, error)).failure.kind == kind
