import json
from functools import partial

import pytest

from stress.analysis.stacks import diagnose_stacks
from stress.analysis.stacks_text import parse_stacks

C10D = "(torch/distributed/distributed_c10d.py:10)"
FORWARD = ["execute_model (vllm/v1/worker/gpu_worker.py:5)"]
DISPATCH = ["dispatch (deep_ep/buffer.py:3)", "prepare (fused_moe/deepep_ht.py:7)", *FORWARD]
COMBINE = ["combine (deep_ep/buffer.py:9)", "finalize (fused_moe/deepep_ht.py:8)", *FORWARD]
BATCH_SYNC = [f"all_reduce {C10D}", "_run_ar (vllm/v1/worker/dp_utils.py:2)", *FORWARD]
STEP_END = [f"all_reduce {C10D}", "sync_dp_state (vllm/config/parallel.py:8)"]
TP = [f"all_reduce {C10D}", "tensor_model_parallel_all_reduce (communication_op.py:1)", *FORWARD]
EPLB = [f"batch_isend_irecv {C10D}", "rebalance (eplb/eplb_manager.py:1)", *FORWARD]
GPU = ["synchronize (torch/cuda/streams.py:2)", *FORWARD]
OWN = ["forward (models/moe.py:4)", *FORWARD]
OWN_TOO = ["attend (models/moe.py:9)", *FORWARD]
COMPILE = ["build (flashinfer/jit/core.py:4)", *FORWARD]
IDLE = ["dequeue (shm_broadcast.py:1)", "worker_busy_loop (multiproc_executor.py:2)"]
CORE_WAITS = ["dequeue (shm_broadcast.py:1)", "get_response (multiproc_executor.py:3)"]
CORE_OWN = ["schedule (vllm/v1/core/sched/scheduler.py:3)"]
RECEIVE = ["recv_pyobj (zmq/sugar/socket.py:1)", "recv_requests (scheduler.py:4)"]
BROADCAST = [f"broadcast {C10D}", "recv_requests (scheduler.py:9)"]
MLP_SYNC = [f"all_gather_into_tensor {C10D}", "prepare_mlp_sync_batch_raw (dp_attn.py:9)"]


def dump(title, frames, pid=1, **notes):
    lines = [f"Process {pid}: {title}", f"Seen by epstress: {json.dumps(notes)}" if notes else ""]
    lines += [f'Thread {pid} (idle): "MainThread"', *(f"    {frame}" for frame in frames)]
    return "\n".join(lines) + "\n"


def job(*stacks, title="VLLM::Worker_DP{0}_EP{0}", **notes):
    return "".join(dump(title.format(n), s, 10 + n, **notes) for n, s in enumerate(stacks) if s)


def twice(*stacks, **notes):
    return job(*stacks, at_s=0, **notes) + job(*stacks, at_s=3, **notes)


def judged(text, **options):
    finding = diagnose_stacks(parse_stacks(text), **options)
    return finding.motion, finding.awaited, finding.culprits


@pytest.mark.parametrize(
    ("stacks", "awaited", "culprits"),
    [
        ([DISPATCH, OWN], [1], [1]),
        ([DISPATCH, BATCH_SYNC, IDLE, DISPATCH], [2], [2]),
        ([GPU, COMPILE, COMPILE, GPU], [1, 2], [1, 2]),
        ([BATCH_SYNC, EPLB, BATCH_SYNC], [1], [1]),
        ([BATCH_SYNC, STEP_END], [1], [1]),
        ([BATCH_SYNC, STEP_END, STEP_END], [0], [0]),
        # Each of these ranks could be a victim, of lost data or of a peer's kernel.
        ([COMBINE, DISPATCH, COMBINE], [1], []),
        ([BATCH_SYNC, GPU, BATCH_SYNC], [1], []),
        ([GPU, GPU, OWN], [2], []),
        ([GPU, GPU, IDLE], [2], []),
        # Nobody stands apart.
        ([DISPATCH, DISPATCH], [], []),
        ([DISPATCH, COMBINE], [], []),
        ([COMBINE, STEP_END], [], []),
        ([GPU, GPU, BATCH_SYNC], [], []),
        ([OWN, OWN, OWN, BATCH_SYNC], [], []),
        ([OWN, OWN_TOO, DISPATCH, DISPATCH], [], []),
        ([BATCH_SYNC, None, BATCH_SYNC, EPLB], [], []),
    ],
)
def test_who_is_named_in_a_job_that_stands_still(stacks, awaited, culprits):
    assert judged(twice(*stacks)) == ("stalled", awaited, culprits)


def test_lost_data_explains_a_rank_that_looks_a_step_ahead():
    assert judged(twice(BATCH_SYNC, STEP_END, resending=True)) == ("stalled", [], [])


def test_a_rank_whose_gpu_is_free_does_not_wait_for_it():
    assert judged(twice(GPU, GPU, OWN, gpu_busy=False)) == ("stalled", [2], [2])
    assert judged(twice(BATCH_SYNC, BATCH_SYNC, OWN, gpu_busy=True)) == ("stalled", [2], [])


def test_a_job_whose_ranks_pass_collectives_moves():
    assert judged(job(DISPATCH, OWN) + job(COMBINE, OWN)) == ("moving", [], [])


def test_a_rank_that_spins_through_its_own_code_is_no_progress():
    text = job(DISPATCH, OWN, at_s=0, wakeups=5) + job(DISPATCH, OWN_TOO, at_s=3, wakeups=5)
    assert judged(text) == ("stalled", [1], [1])
    # Without a count of wakeups, the other rank may be in the dispatch of a later layer.
    assert judged(job(DISPATCH, OWN) + job(DISPATCH, OWN_TOO)) == ("unknown", [], [])


def test_the_same_collective_of_a_later_layer_is_progress():
    text = job(DISPATCH, OWN, at_s=0, wakeups=5) + job(DISPATCH, OWN_TOO, at_s=3, wakeups=50)
    assert judged(text) == ("moving", [], [])


def test_idle_jobs_are_called_idle():
    sglang = "sglang::scheduler_TP{0}"
    assert judged(twice(IDLE, IDLE)) == ("idle", [], [])
    assert judged(job(RECEIVE, BROADCAST, BROADCAST, title=sglang)) == ("idle", [], [])
    assert judged(job(RECEIVE, MLP_SYNC, MLP_SYNC, title=sglang)) == ("unknown", [], [])


def test_one_sample_of_two_ranks_names_one_only_if_the_stall_is_known():
    assert judged(job(DISPATCH, OWN)) == ("unknown", [], [])
    assert judged(job(DISPATCH, OWN), known_stalled=True) == ("stalled", [1], [1])


@pytest.mark.parametrize("copies", [1, 5])
def test_pasted_dumps_say_who_stands_apart_but_name_no_culprit(copies):
    finding = diagnose_stacks(parse_stacks(job(DISPATCH, OWN, DISPATCH) * copies))
    assert (finding.awaited, finding.culprits, finding.is_proven) == ([1], [], False)
    assert finding.summary.startswith("In these dumps, rank 1 is")


def test_a_dump_whose_title_was_cut_off_is_read():
    text = dump("x", DISPATCH, pid=7) + dump("x", COMBINE, pid=8)
    samples = parse_stacks(line for line in text.splitlines() if "Process" not in line)
    assert [(one.pid, one.main.frames[0].name) for one in samples] == [
        (7, "dispatch"),
        (8, "combine"),
    ]


def torchrun(*stacks, wakeups=(5, 5), **notes):
    text = "".join(
        dump("python", frames, 10 + rank, rank=rank, at_s=at_s, wakeups=count, **notes)
        for at_s, count in zip((0, 3), wakeups, strict=True)
        for rank, frames in enumerate(stacks)
    )
    return diagnose_stacks(parse_stacks(text))


def test_a_rank_that_feeds_the_others_may_only_wait_for_input():
    accepts, fed = ["accept (socket.py:9)", "serve (app.py:3)"], [f"broadcast {C10D}"]
    finding = torchrun(accepts, fed, fed)
    assert (finding.motion, finding.awaited) == ("unknown", [])
    assert "idle server" in finding.summary
    assert finding.positions[1].where.endswith("called by serve (app.py:3)")
    assert torchrun(fed, accepts, fed).culprits == [1]
    assert torchrun(accepts, BATCH_SYNC, BATCH_SYNC).culprits == [0]


def test_it_says_why_it_cannot_tell():
    assert "No rank was seen to wait" in torchrun(OWN, OWN).summary
    assert "slow rank" in torchrun(TP, OWN, TP, wakeups=(5, 11)).summary
    assert "No rank's stack" in torchrun([], [], status="sleeping").summary


def test_an_engine_core_speaks_for_its_idle_workers():
    titles = [f"VLLM::Worker_DP{n // 2}_TP{n % 2}_EP{n}" for n in range(4)]
    titles += ["VLLM::EngineCore_DP0", "VLLM::EngineCore_DP1"]
    for core, reason in ((CORE_OWN, "own_code"), (STEP_END, "skipped_forward")):
        stacks = [BATCH_SYNC, BATCH_SYNC, IDLE, IDLE, CORE_WAITS, core]
        text = "".join(map(partial(dump, status="sleeping"), titles, stacks))
        finding = diagnose_stacks(parse_stacks(text * 2))
        assert (finding.culprits, finding.reason) == ([2, 3], reason)


def test_an_idle_replica_is_not_blamed_for_the_hang_of_another():
    titles = [f"VLLM::Worker_DP{n // 2}_TP{n % 2}" for n in range(4)]
    assert judged("".join(map(dump, titles, [TP, TP, IDLE, IDLE])) * 2) == ("stalled", [], [])


def test_two_jobs_are_not_compared():
    text = job(DISPATCH, DISPATCH, DISPATCH) + dump("VLLM::Worker_DP0_EP0", IDLE, pid=99)
    assert judged(text) == ("unknown", [], [])


def test_a_job_that_is_stopped_as_a_whole_has_no_culprit():
    assert judged(twice(DISPATCH, OWN, status="stopped")) == ("stalled", [], [])


@pytest.mark.parametrize(
    "saved",
    [
        lambda line: f"sglang-1  | {line}",
        lambda line: f"2026-01-02T03:04:05.678Z stdout F {line}\r",
        lambda line: f"> {line.strip()}",
        lambda line: line.replace("(", "(\x1b[36m").replace(")", "\x1b[0m)"),
        lambda line: f"{line}\n        Arguments:\n            x: 1" if ".py" in line else line,
    ],
)
def test_a_dump_reads_the_same_however_it_was_saved(saved):
    text = job(DISPATCH, DISPATCH, OWN)
    stacks = [sample.threads for sample in parse_stacks("\n".join(map(saved, text.splitlines())))]
    assert stacks == [sample.threads for sample in parse_stacks(text)]
    assert len(stacks) == 3


def test_native_frames_show_a_wait_that_python_does_not():
    native = ["0x7f01 (libc.so.6)", "c10d::ProcessGroupGloo::RecvWork::wait (libtorch_cpu.so)"]
    assert judged(twice([*native, *OWN], [*native, *OWN], OWN)) == ("stalled", [2], [2])


def test_ranks_that_always_wait_for_their_gpus_are_not_hung_while_they_send():
    assert judged(twice(GPU, GPU, fabric_bytes=10**9)) == ("unknown", [], [])
    assert judged(twice(GPU, GPU, fabric_bytes=0)) == ("stalled", [], [])


def test_an_engine_core_and_workers_that_wait_for_each_other_are_not_idle():
    titles = ["VLLM::EngineCore", "VLLM::Worker_TP0", "VLLM::Worker_TP1"]
    assert judged("".join(map(dump, titles, [CORE_WAITS, IDLE, IDLE])) * 2) == ("stalled", [], [])


def test_most_ranks_on_one_unknown_line_are_taken_to_wait():
    assert judged(job(OWN, OWN, COMPILE)) == ("stalled", [2], [])
    assert judged(job(OWN, OWN_TOO, OWN)) == ("stalled", [1], [])


def test_a_rank_that_is_held_in_the_kernel_is_said_to_be():
    text = job(DISPATCH, status="sleeping") + job(None, OWN, status="uninterruptible")
    finding = diagnose_stacks(parse_stacks(text * 2))
    assert finding.caveats == ["A driver or a file system holds rank 1 in the kernel."]
