"""Logs in which the obvious reading accuses a healthy rank."""

import io

import pytest
from stress.errors import BadInput
from stress.triage.diagnose.diagnosis import triage

SERVE = "vllm serve a/b -tp 8 -dp 2"
SECOND = f"{SERVE} --data-parallel-size-local 1 --data-parallel-start-rank 1"
OOM = "torch.OutOfMemoryError: CUDA out of memory."
CPU = "RuntimeError: DeepEP error: timeout (dispatch CPU)"
TRAP = "RuntimeError: CUDA error: unspecified launch failure"
REMOTE = range(8, 16)


def waits(ranks, peers, phase="dispatch"):
    line = "Warning: DeepEP timeout for {} receive, rank {}, local_expert_idx 0, src_rank {}"
    return [line.format(phase, rank, peer) for rank in ranks for peer in peers if rank != peer]


def barrier(rank):
    return f"DeepEP timeout check failed: rank = {rank}, thread = 5, value = 1024)"


def watchdog(rank, sequence=7):
    return f"[E203 04:05:06.1 ProcessGroupNCCL.cpp:9] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType=ALLREDUCE, Timeout(ms)=9)"


def named(found):
    return [s.ranks[0] if s.kind == "rank" else s.kind for s in found.suspects]


def says(found, words):
    return any(words in caveat for caveat in found.caveats)


@pytest.fixture
def folder(tmp_path):
    def diagnosed(**files):
        for name, lines in files.items():
            (tmp_path / f"{name}.log").write_text("\n".join(lines) + "\n")
        return triage(tmp_path)

    return diagnosed


@pytest.mark.parametrize(
    ("command", "prefix", "rank"),
    [
        ("vllm serve a/b -tp 8", "(Worker_TP{} pid=9)", 3),
        (SERVE, "(Worker_TP{} pid=9)", None),
        (SERVE, "(Worker_DP0_TP{} pid=9)", 3),
        (SERVE, "(Worker_DP1_TP{} pid=9)", 11),
        (SERVE, "(EngineCore_1 pid=8) (VllmWorker rank={} pid=9)", 11),
        ("", "(EngineCore_1 pid=8) (VllmWorker rank={} pid=9)", None),
        (SECOND, "(Worker_TP{} pid=9)", 11),
        (f"{SERVE} --data-parallel-rank 1", "(Worker_TP{} pid=9)", 11),
        (f"{SERVE} -dpl 1\n{SECOND}", "(Worker_TP{} pid=9)", None),
        ("vllm serve a/b -tp 4 -dp 4 -dpl 2 -dpr 2", "(Worker_TP{} pid=9)", None),
    ],
)
def test_a_tp_index_counts_within_its_replica(diagnose, command, prefix, rank):
    found = diagnose(command, f"{prefix.format(3)} {OOM}", f"{prefix.format(0)} {CPU}")
    assert found.failure.rank == rank
    assert says(found, "TP index") == (rank is None)


def test_each_file_has_its_own_replica(folder):
    head = [f"{SERVE} -dpl 1 -dpr 0", f"(Worker_TP3 pid=9) {CPU}"]
    found = folder(a=head, b=[SECOND, f"(Worker_TP3 pid=9) {OOM}"])
    assert (found.reporters, found.failure.rank) == ([3], 11)


@pytest.mark.parametrize(("command", "suspects"), [(SERVE, []), (SECOND, [13])])
def test_a_tp_index_alone_does_not_place_a_barrier(diagnose, command, suspects):
    traps = [f"(Worker_TP{rank} pid=9) {TRAP}" for rank in (0, 1)]
    assert named(diagnose(command, barrier(0), barrier(1), *traps)) == suspects
    assert named(diagnose(command, f"(Worker_TP0 pid=9) {barrier(0)}")) == suspects


@pytest.mark.parametrize(
    ("lines", "suspects"),
    [
        (waits([3], REMOTE) + waits([0, 1], [3, *REMOTE], "combine"), [3]),
        (waits([3], REMOTE, "combine") + waits([0, 1], [3, *REMOTE]), [3]),
        (waits([3], REMOTE) + waits(REMOTE, [3]) + waits([0, 1], [3], "combine"), [3]),
        (waits([3], REMOTE) + waits(REMOTE, [3]), [3]),
        (waits([2, 3], REMOTE) + waits([0, 1, 4, 5], [2, 3, *REMOTE], "combine"), [2, 3]),
        (waits(range(8), [13]) + waits([13], range(16), "combine"), [13]),
        # Rank 5 died after sending to all but rank 3.
        (waits([3], [5]) + waits([0, 1, 2], [3, 5], "combine"), [5]),
        (waits(range(8), REMOTE), ["node", *REMOTE]),
    ],
)
def test_a_rank_that_is_cut_off_is_told_from_its_peers(diagnose, lines, suspects):
    found = diagnose(*lines)
    assert named(found) == suspects
    assert not says(found, "cycle")


def test_one_ranks_word_does_not_convict_a_node(diagnose):
    found = diagnose(*waits([3], REMOTE))
    assert named(found) == []
    assert says(found, "Only rank 3 waits for node 1")


@pytest.mark.parametrize(
    ("model", "suspects", "caveat"),
    [
        ("moonshotai/Kimi-K2-Instruct", [3], "384 experts"),
        ("deepseek-ai/DeepSeek-V3", [5], "256 experts"),
        ("moonshotai/Kimi-Linear-48B-A3B-Instruct", [], "numbers of experts"),
        ("a/DeepSeek-V3.2-REAP-345B", [], "numbers of experts"),
    ],
)
def test_an_expert_count_is_known_and_disclosed_or_not_used(diagnose, model, suspects, caveat):
    line = "DeepEP notify timeout, rank: 0, thread: 168, count: 0"
    found = diagnose(f"vllm serve {model} -dp 8", line)
    assert named(found) == suspects
    assert says(found, caveat)


@pytest.mark.parametrize(
    ("context", "suspects"),
    [("", []), ("vllm serve a/b -dp 8", []), ("vllm serve a/b -dp 4", [1])],
)
def test_a_bare_nccl_rank_is_global_only_in_the_whole_job(diagnose, context, suspects):
    found = diagnose(context, *map(watchdog, (0, 2, 3)), "EngineDeadError: see above")
    assert named(found) == suspects
    assert says(found, "within a process group") == (not suspects)


@pytest.mark.parametrize(
    ("files", "suspects"),
    [
        ({"prefill": waits([0], [3]), "decode": waits([3], [6])}, []),
        ({"a": waits([0, 1, 2], [3]), "b": waits([3], [6])}, []),
        ({"a": waits([0], [3]), "b": waits([0], [6])}, []),
        ({"a": [*waits([0, 1], [3]), "Application startup complete.", *waits([3], [6])]}, []),
        ({"a": waits([0], [3]), "b": waits([3], [6])}, [6]),
        ({"a": waits([0, 1], [4]), "b": waits([4, 5], [6])}, [6]),
        ({"a": waits([0, 1], [3]) + waits([3], [6]), "b": waits([3], [6])}, [6]),
        ({"a": [*waits([0, 1], [8]), "Application startup complete.", *waits([8], [9])]}, [9]),
    ],
)
def test_only_one_groups_waits_are_chained(folder, files, suspects):
    found = folder(**files)
    assert named(found) == suspects
    assert says(found, "several groups") == (not suspects)


@pytest.mark.parametrize(
    ("later", "suspects"),
    [("02-03 04:06:00", [9]), ("02-03 12:06:00", [9]), ("02-04 04:05:00", [])],
)
def test_runs_are_told_apart_by_time_and_zones_are_not(folder, later, suspects):
    def at(time, lines):
        return [f"INFO {time} [a.py:1] step", *lines, f"ERROR {time} [a.py:1] {TRAP}"]

    found = folder(a=at("02-03 04:05:00", waits([0], [8])), b=at(later, waits([8], [9])))
    assert named(found) == suspects


def test_two_servers_watchdogs_are_not_compared(folder):
    prefill = [f"[rank{rank}]: {watchdog(rank, 8)}" for rank in (0, 1, 2)]
    found = folder(prefill=prefill, decode=[f"[rank3]: {watchdog(3)}"])
    assert (named(found), says(found, "several groups")) == ([], True)


@pytest.mark.parametrize(
    "glued", ["5/100 [00:01<00:20]", "5 / 100", "5it [00:01]", "5MB", "5: text", "5,000 tokens"]
)
def test_digits_of_other_output_name_nobody(diagnose, glued):
    found = diagnose(waits([0], [1])[0] + glued)
    assert (found.reporters, found.awaited) == ([0], [])


@pytest.mark.parametrize("glued", ["Loading: 5/100", " 5/100 [00:01<00:20]", "[rank5]: a"])
def test_other_output_with_a_clear_start_changes_nothing(diagnose, glued):
    assert diagnose(waits([0], [1])[0] + glued).awaited == [1]


def test_text_streams_and_lists_are_read(tmp_path):
    (line,), path = waits([0], [1]), tmp_path / "a.log"
    path.write_text(line)
    with path.open() as text:
        for log in (io.StringIO(line), text, [path], (str(path),), tmp_path.glob("*.log")):
            assert triage(log).awaited == [1]
    with pytest.raises(BadInput, match="closed file"):
        triage(text)


@pytest.mark.parametrize("log", [None, 3, b"text", [None], [["a.log"]]])
def test_what_is_no_log_is_refused(log):
    with pytest.raises(BadInput, match="a path or an open stream"):
        triage(log)
