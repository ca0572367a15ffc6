import pytest

TWO, EIGHT = "vllm serve a/b -dp 2", "vllm serve a/b -dp 8"
END = "vllm.v1.engine.exceptions.EngineDeadError: see above"


def awaits(rank, awaited):
    return f"Warning: DeepEP timeout for barrier, rank {rank}, dst_rank {awaited}"


def watchdog(rank, sequence=40, operation="ALLREDUCE", size=64):
    return (
        f"[rank{rank}]:[E203 04:05:06.1 ProcessGroupNCCL.cpp:9] [Rank {rank}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={size}, "
        f"NumelOut={size}, Timeout(ms)=600000) ran for 600001 milliseconds before timing out."
    )


def named(found):
    return [(suspect.kind, *suspect.ranks) for suspect in found.suspects]


@pytest.mark.parametrize(
    ("edges", "suspects"),
    [
        ([(0, 1), (1, 9), (9, 10), (2, 1)], [("rank", 10)]),
        ([(0, 3), (1, 5), (2, 5)], [("rank", 5), ("rank", 3)]),
        ([(4, 7), (4, 12)], [("rank", 12), ("rank", 7)]),
        ([(r % 2, r) for r in range(8, 12)], [("node", 8, 9, 10, 11), *(("rank", r) for r in range(8, 12))]),
        ([(3, 11), (3, 19), (0, 3)], [("rail", 11, 19), ("rank", 3), ("rank", 11), ("rank", 19)]),
        ([(3, 11), (11, 3), (0, 3)], [("rail", 3, 11)]),
        ([(3, 11), (11, 19)], [("rank", 19)]),
        ([(0, 1), (1, 0)], []),
    ],
)  # fmt: skip
def test_chains_are_followed_to_their_ends(diagnose, edges, suspects):
    assert named(diagnose(*(awaits(*edge) for edge in edges))) == suspects


def test_a_rank_that_timed_out_itself_ranks_last(diagnose):
    host = "[rank5]: RuntimeError: DeepEP error: CPU recv timeout"
    found = diagnose(awaits(0, 5), awaits(1, 5), awaits(2, 3), host)
    assert (found.reporters, named(found)) == ([0, 1, 2, 5], [("rank", 3), ("rank", 5)])


def test_the_origin_behind_a_silent_forwarder_is_a_suspect(diagnose):
    found = diagnose("DeepEP dispatch NVL receiver timeout, channel: 0, RDMA: 0, nvl: 1, src RDMA: 1, src nvl: 6, start: 0, end: 0")  # fmt: skip
    assert (found.awaited, named(found)) == ([6], [("rank", 6), ("rank", 14)])


def test_node_local_ranks_become_global_only_with_proof(diagnose):
    line = "DeepEP timeout check failed: rank = 1, thread = 3, value = 1024)"
    found = diagnose(f"[pod/ep-1/main] {line}")
    assert (found.reporters, found.awaited, found.suspects) == ([], [], [])
    assert [(e.rank, e.awaited, e.place) for e in found.waits] == [(1, 3, "pod/ep-1/main")]
    assert diagnose(f"[1,17]<stdout>:{line}").awaited == [19]
    assert diagnose("python -m sglang.launch_server --tp 8", line).awaited == [3]
    assert diagnose("python -m sglang.launch_server --tp 16", line).awaited == []
    assert diagnose("vllm serve a/b -tp 8", line).awaited == []
    two_servers = [f"python -m sglang.launch_server --tp {size}" for size in (8, 16)]
    assert diagnose(*two_servers, line).awaited == []


def test_one_v2_line_gives_the_size_that_another_leaves_out(diagnose):
    bare = "DeepEP Gin barrier timeout, tag: 6, scaleout: 2, scaleup: 1, thread: 1, signal: 4, target: 5"
    sized = "DeepEP hybrid notify (GPU reduction) timeout, scale-out: 0/3, scale-up: 0/4, thread: 2"
    assert diagnose(bare, sized).awaited == [5]
    assert any("8 is assumed" in caveat for caveat in diagnose(bare).caveats)


@pytest.mark.parametrize(
    ("lines", "suspects"),
    [
        ([watchdog(0), watchdog(1, 39), watchdog(2)], [1]),
        ([watchdog(0), watchdog(1, 9000), watchdog(2, 9000)], []),
        ([watchdog(0), watchdog(1), watchdog(2, size=65)], [2]),
        ([watchdog(0), watchdog(1, operation="BROADCAST"), watchdog(2)], [1]),
        ([watchdog(0), watchdog(1, size=65)], []),
        ([watchdog(r, operation="ALLTOALL_BASE", size=64 + (r == 1)) for r in range(4)], []),
        ([EIGHT, *(watchdog(r) for r in range(8) if r != 5), END], [5]),
        ([*(watchdog(r) for r in range(8) if r != 5), END], []),
        ([watchdog(r) for r in (2, 9, 14)], []),
        ([EIGHT, *(watchdog(r) for r in range(7)), END], [7]),
        ([EIGHT, *(watchdog(r) for r in range(7))], []),
    ],
)
def test_watchdog_lines_are_compared(diagnose, lines, suspects):
    assert named(diagnose(*lines)) == [("rank", rank) for rank in suspects]


def test_a_rank_that_never_enqueued_the_collective(diagnose):
    counters = "[rank{0}]: [PG ID 0 PG GUID 0(default_pg) Rank {0}] Last enqueued NCCL work: {1}, last completed NCCL work: 39."
    found = diagnose(watchdog(0), counters.format(0, 40), counters.format(1, 39))
    assert named(found) == [("rank", 1)]


def test_silence_proves_nothing_once_ray_has_folded_lines(diagnose):
    lines = [watchdog(rank) for rank in range(8) if rank != 5]
    found = diagnose(EIGHT, *lines, lines[0] + " [repeated 2x across cluster]", END)
    assert found.suspects == []
    assert "silence proves nothing" in found.caveats[0]


def test_a_printer_is_blamed_only_if_others_are_seen_to_be_spared(diagnose):
    fault = "[rank{}]: RuntimeError: CUDA error: an illegal memory access was encountered"
    assert named(diagnose(TWO, fault.format(1), watchdog(0))) == [("rank", 1)]
    assert named(diagnose(fault.format(1), watchdog(0))) == []
    assert named(diagnose(EIGHT, fault.format(1), watchdog(0))) == []
    assert named(diagnose(TWO, fault.format(1))) == []
    assert named(diagnose(TWO, fault.format(0), fault.format(1), watchdog(0))) == []


def test_a_line_with_no_rank_from_another_host_is_another_printer(diagnose):
    fault = "RuntimeError: CUDA error: an illegal memory access was encountered"
    assert (
        named(diagnose(TWO, f"[pod/a/m] [rank1]: {fault}", f"[pod/b/m] {fault}", watchdog(0))) == []
    )


def test_a_rank_that_may_only_have_waited_is_not_blamed(diagnose):
    trap = "[rank1]: RuntimeError: CUDA error: unspecified launch failure"
    peer = "[rank1]: RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink"
    deepep = "python -m sglang.launch_server --tp 2 --moe-a2a-backend deepep"
    assert named(diagnose(TWO, trap, watchdog(0))) == [("rank", 1)]
    assert named(diagnose(deepep, trap, watchdog(0))) == []
    assert named(diagnose(TWO, peer, watchdog(0))) == []


def barrier(rank, prefix=""):
    return f"{prefix}DeepEP timeout check failed: rank = {rank}, thread = 5, value = 1024)"


def test_a_prefix_that_several_ranks_share_is_a_nodes(diagnose):
    assert diagnose(*(barrier(rank, "[1,1]<stdout>:") for rank in range(4))).awaited == []


def test_a_nodes_own_log_places_its_barrier_lines(diagnose):
    def traps(*ranks):
        return [f"[rank{r}]: RuntimeError: CUDA error: unspecified launch failure" for r in ranks]

    lines = [barrier(0), barrier(1)]
    assert named(diagnose(*lines, *traps(8, 9))) == [("rank", 13)]
    assert named(diagnose(*lines, *traps(8, 9, 0))) == []
    assert named(diagnose(*lines, *traps(8, 10))) == []


def test_ranks_of_a_later_expert_group_become_global(diagnose):
    found = diagnose(f"[1,19]<stdout>:{awaits(3, 5)}")
    assert (found.reporters, found.awaited) == ([19], [21])


def test_two_servers_waits_are_not_chained(diagnose):
    found = diagnose(f"[pod/prefill-0/m] {awaits(0, 1)}", f"[pod/decode-0/m] {awaits(0, 2)}")
    assert named(found) == []
    assert any("several groups" in caveat for caveat in found.caveats)


def test_no_node_is_blamed_for_lines_that_ray_folded(diagnose):
    lines = [awaits(0, rank) for rank in range(8, 12)]
    found = diagnose(*lines, lines[0] + " [repeated 99x across cluster]")
    assert {suspect.kind for suspect in found.suspects} == {"rank"}
    assert all("Ray folded" in suspect.reason for suspect in found.suspects)


def test_sends_and_receives_are_no_disagreement(diagnose):
    calls = [watchdog(0, operation="SEND"), *(watchdog(r, operation="RECV") for r in (1, 2))]
    assert named(diagnose(*calls)) == []


def test_a_subgroups_rank_is_not_taken_for_a_global_one(diagnose):
    lines = (watchdog(r, 40 - (r == 5)).partition(":")[2] for r in range(8))
    found = diagnose(*(line.replace("[Rank", "[PG ID 2 PG GUID 7 Rank") for line in lines))
    assert named(found) == []
    assert "waits for its rank 5" in found.notes[-1]


def counters(rank, group, group_rank, enqueued):
    return f"[rank{rank}]: [PG ID 1 PG GUID {group} Rank {group_rank}] last enqueued work: {enqueued}, last completed work: 3"


def test_another_groups_counters_blame_nobody(diagnose):
    others = (counters(rank, "0(default_pg)", rank, 3) for rank in range(2))
    assert named(diagnose(watchdog(0), *others)) == []


def test_a_group_with_one_rank_on_each_node(diagnose):
    lines = [counters(0, 9, 0, 40), counters(8, 9, 1, 39)]
    assert named(diagnose(watchdog(0), *lines)) == [("rank", 8)]


@pytest.mark.parametrize(
    ("line", "awaited"),
    [
        ("DeepEP RDMA sender coordinator timeout, channel: 1, IB: 0, nvl 3, dst IB: 1, tail: 4, tokens to send: 5", [11]),
        ("DeepEP RDMA sender coordinator timeout, channel: 1, IB: 0, nvl 3, dst IB: 1, tail 4, num_tokens_to_send 0", []),
        ("DeepEP dispatch forwarder timeout (RDMA meta), channel: 1, RDMA: 0, NVL: 3, source RDMA: 1, meta: 0, 0, 0, 0", [11]),
        ("DeepEP zcopy combine forwarder (RDMA check) timeout, channel: 1, RDMA: 0, nvl: 3, dst RDMA: 2, head: 0", [19]),
        ("Warning: NIXL-EP timeout for dispatch receive, rank 3, local_expert_idx 0, src_rank 7", [7]),
        ("[1,3]<stdout>:DeepEP timeout check failed: 1 (rank = 3, thread=2)", []),
    ],
)  # fmt: skip
def test_formats_of_other_versions_and_forks(diagnose, line, awaited):
    found = diagnose(line)
    assert (found.reporters, found.awaited) == ([3], awaited)


def test_the_receiver_of_a_wrong_size_is_not_blamed(diagnose):
    line = "[rank1]: what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 2668 vs 4."
    assert named(diagnose(TWO, line, watchdog(0))) == []


@pytest.mark.parametrize(
    ("heading", "suspects"),
    [("Root Cause (first observed failure):", [("rank", 10)]), ("Failures:", [])],
)
def test_torchrun_names_the_rank_that_was_killed(diagnose, heading, suspects):
    summary = ["[0]:", "  time      : 2026-02-03_04:05:06", "  host      : node-1"]
    summary += ["  rank      : 10 (local_rank: 2)", "  exitcode  : -9 (pid: 49)"]
    found = diagnose("failed (exitcode: -9) local_rank: 2 (pid: 49)", heading, *summary)
    assert (found.failure.kind, named(found)) == ("process_died", suspects)


def test_a_silent_rank_comes_before_those_that_timed_out_one_collective_behind(diagnose):
    lines = [watchdog(rank, 40 + (rank != 1)) for rank in (0, 1, 2, 4, 5, 6, 7)]
    assert named(diagnose(EIGHT, *lines, END)) == [("rank", 3), ("rank", 1)]
    assert named(diagnose(*lines)) == []
