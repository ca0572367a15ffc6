import pytest

ERROR = "Error: Failed to initialize the TMA descriptor"


def flashinfer(shape, strides, address="0x7f0000000000"):
    return f"{ERROR} due to invalid argument\ntmaFormat: 9 dim: 4 gmem: {address}\nShape: {shape} 77\nStride: {strides} 33"


def cutlass(shape, strides):
    return f"format         9\ndim            2\ngmem_address   0x7f0000000000\nglobalDim      ({shape},1,1,1)\nglobalStrides  (2,{strides},0,0,0)\n{ERROR} 1"


WRAPPED = 192 * 100_000 * 128 - 2**32


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (flashinfer("192 100000 128 1", f"49152 384 {2**61 + 2 * WRAPPED}"), ["wrapped int32", f"became {WRAPPED}", "from 87382"]),
        (cutlass("64,8", 2**64 - 32), ["wrapped int32: -16 elements"]),
        (cutlass("64,0", 128), ["has 0 elements"]),
        (flashinfer("128 32 1 9", "256 24 8192"), ["24 is not a multiple of 16"]),
        (flashinfer("128 32 1 9", "256 32 8192", "0x7f0000000008"), ["not aligned"]),
        (flashinfer("128 32 1 9", "256 32 8192"), ["within TMA's limits"]),
        (f"{ERROR} 700", ["an earlier kernel had faulted"]),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", ["earlier error"]),
        ("NVRM: Xid (PCI:0000:1b:00): 45, pid=7, caused by previous Xid 74", ["Xid 74 is an NVLink error"]),
        ("NCCL WARN NET/IB : Got completion from peer 192.0.2.1<4> with error 12, opcode 0", ["retries exceeded"]),
        ("Failed: Assertion error a.cpp:9 'x.size(0) <= num_max_dispatch_tokens_per_rank'", ["capacity"]),
    ],
)  # fmt: skip
def test_what_is_decoded(diagnose, text, words):
    notes = " ".join(diagnose(text).notes)
    assert [word for word in words if word not in notes] == []


def test_a_large_stride_that_is_no_negative_int32_is_not_called_one(diagnose):
    assert diagnose(cutlass("64,8", 2**41)).notes == [
        f"The stride {2**41} is over TMA's limit of 2^40 bytes."
    ]


def test_a_transport_that_did_not_start_is_recalled(diagnose):
    found = diagnose(
        "/src/host/transport/transport.cpp:nvshmemi_transport_init:282: init failed for transport: IBGDA",
        "Segmentation fault (core dumped)",
    )
    assert "IBGDA did not start" in found.notes[0]


def test_the_peer_that_failed_completions_share_is_named(diagnose):
    line = "h:1:2 [{}] p2p.cc:9 NCCL WARN NET/IB: Got completion from peer 192.0.2.7<4000> with status=12 opcode=0"
    assert "192.0.2.7 (3)" in diagnose(*map(line.format, range(3))).notes[-1]
