"""Each rank fault, on real Gloo ranks under real agents."""

import pytest

FIRST_AND_OTHER = [0, 3]
PHASES = ["dispatch", "experts", "combine"]
QUICK = {"step": "1.5s"}


def fault(kind, rank, **more):
    place = {} if more.get("phase") in ("init", "warmup") else {"step": 3, "layer": 1}
    return [{"kind": kind, "rank": rank, **place, **more}]


def events(result):
    return [row["event"] for row in sorted(result.rows("faults"), key=lambda row: row["time_s"])]


@pytest.mark.parametrize("rank", FIRST_AND_OTHER)
@pytest.mark.parametrize("phase", ["init", "warmup", *PHASES])
def test_kill_is_a_death_and_its_echoes_are_not_the_cause(run, rank, phase):
    expect = {"failure": "process_died", "culprit": {"rank": rank}, "phase": phase}
    result = run(faults=fault("kill", rank, phase=phase), expect=expect)
    assert (result["verdict"], result.finding) == ("pass", ("process_died", [rank]))
    assert [row["rank"] for row in result.rows("failures", first=True)] == [rank]
    assert result.rows("ranks", rank=rank)[0]["exit_code"] == -9
    assert events(result) == ["armed", "fired", "undone"]


@pytest.mark.parametrize(
    ("kind", "rank", "phase"),
    [
        ("freeze", 0, "dispatch"),
        ("freeze", 3, "combine"),
        ("hang", 0, "combine"),
        ("hang", 1, "experts"),
        ("hang", 2, "dispatch"),
    ],
)
def test_freeze_and_hang_are_stalls_at_the_culprits_place(run, kind, rank, phase):
    result = run(faults=fault(kind, rank, phase=phase), deadlines=QUICK)
    assert (result["verdict"], result.finding) == ("fail", ("stall", [rank]))
    failure = result["failure"]
    assert (failure["step"], failure["layer"], failure["phase"]) == (3, 1, phase)
    assert failure["detected_after_s"] >= 1.5
    assert result["steps_completed"] == 3
    assert result["culprit"]["nodes"] == [rank // 2]
    assert events(result) == ["armed", "fired", "undone"]
    victim = (rank + 1) % 4
    assert result.rows("phases", rank=victim, detail="last", exit_s=None)
    assert "rounds.py" in result.log(victim)


@pytest.mark.parametrize(
    ("kind", "rank", "phase", "deadline"),
    [
        ("freeze", 0, "init", "startup"),
        ("hang", 2, "init", "startup"),
        ("hang", 1, "warmup", "warmup"),
    ],
)
def test_a_stall_before_the_steps_has_its_own_deadline(run, kind, rank, phase, deadline):
    run().assert_clean()  # So that importing torch is not part of the short deadline.
    result = run(faults=fault(kind, rank, phase=phase), deadlines={deadline: "2s"})
    assert result.finding == ("stall", [rank])
    assert (result["failure"]["phase"], result["failure"]["step"]) == (phase, None)
    assert f"deadlines.{deadline}" in result["failure"]["message"]


def test_two_frozen_ranks_are_both_named(run):
    result = run(faults=fault("freeze", 0) + fault("hang", 3), deadlines=QUICK)
    assert result.finding == ("stall", [0, 3])
    # Each log ends with its rank's stack, also that of the rank that can take no signal.
    assert all("injector.py" in result.log(rank) for rank in (0, 3))
    assert all("loop.py" in result.log(rank) for rank in range(4))


def test_a_hang_is_placed_while_two_batches_overlap(run):
    workload = {"overlap": "two_batch"}
    result = run(faults=fault("hang", 1, phase="experts"), workload=workload, deadlines=QUICK)
    assert result.finding == ("stall", [1])
    assert result["failure"]["phase"] == "experts"


def test_the_librarys_timeout_does_not_blame_the_rank_that_reports_it(run):
    run().assert_clean()
    result = run(faults=fault("hang", 2), backend_options={"timeout": "3s"})
    assert result.finding == ("collective_timeout", [2])
    assert result["failure"]["rank"] != 2


def test_lingering_records_the_librarys_timeout_as_an_effect(run):
    deadlines = {"step": "1.5s", "linger": "30s"}
    result = run(faults=fault("freeze", 2), backend_options={"timeout": "4s"}, deadlines=deadlines)
    assert result.finding == ("stall", [2])
    assert "collective_timeout" in result["consequences"]


@pytest.mark.parametrize("rank", FIRST_AND_OTHER)
@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_corrupt_send_buffer_names_the_row_and_its_sender(run, rank, phase):
    result = run(faults=fault("corrupt", rank, phase=phase))
    assert result.finding == ("wrong_result", [rank])
    failure = result["failure"]
    assert (failure["step"], failure["layer"], failure["phase"]) == (3, 1, phase)
    assert (failure["sender"], failure["mismatch"]) == (rank, "altered")
    assert failure["row"] >= 0
    assert result["steps_completed"] == 3
    assert events(result) == ["armed", "fired", "undone"]


@pytest.mark.parametrize(("dtype", "bit"), [("bf16", 0), ("bf16", 1001), ("fp8", 9), ("fp8", 1030)])
def test_a_flipped_received_bit_is_located(run, dtype, bit):
    result = run(faults=fault("corrupt", 1, side="received", bit=bit), model={"dtype": dtype})
    assert result.finding == ("wrong_result", [1])
    assert (result["failure"]["bit"], result["failure"]["buffer"]) == (bit, "received")


def test_a_flipped_sum_is_the_receivers(run):
    result = run(faults=fault("corrupt", 2, side="received", phase="combine"))
    assert result.finding == ("wrong_result", [2])
    assert result["failure"]["buffer"] == "combined"


def test_a_row_that_changed_between_two_ranks_accuses_neither(run):
    result = run(faults=fault("corrupt", 1, side="received", from_rank=2))
    assert result["failure"]["sender"] == 2
    assert (result["culprit"]["kind"], result["culprit"]["suspects"]) == ("unknown", [1, 2])


def test_wrong_data_in_the_very_last_round_is_not_a_pass(run):
    result = run(faults=fault("corrupt", 0, step=5, side="received", phase="combine"))
    assert (result["verdict"], result["failure"]["kind"]) == ("fail", "wrong_result")


@pytest.mark.parametrize(
    ("rank", "phase", "step"),
    [
        (0, "dispatch", 3),
        (3, "dispatch", 5),
        (1, "experts", 3),
        (0, "combine", 5),
        (2, "combine", 3),
    ],
)
def test_skip_names_the_rank_that_skipped(run, rank, phase, step):
    result = run(faults=fault("skip", rank, phase=phase, step=step))
    assert (result["verdict"], result["culprit"]["ranks"]) == ("fail", [rank])
    assert (result["failure"]["step"], result["failure"]["phase"]) == (step, phase)


@pytest.mark.parametrize("kind", ["delay", "freeze", "hang"])
def test_a_short_fault_is_clean_and_undone(run, kind):
    result = run(faults=fault(kind, 1, duration="400ms"))
    result.assert_clean()
    times = {row["event"]: row["time_s"] for row in result.rows("faults")}
    assert times["undone"] - times["fired"] >= 0.4


def test_a_delay_repeats_until_its_last_step(run):
    result = run(faults=fault("delay", 1, duration="200ms", until_step=5))
    times = {row["event"]: row["time_s"] for row in result.rows("faults")}
    assert times["undone"] - times["fired"] >= 0.6


@pytest.mark.parametrize(
    "changes",
    [
        {"faults": fault("kill", 1, step=6)},
        {"faults": fault("corrupt", 1), "workload": {"tokens_per_rank": [4, 0, 4, 4]}},
    ],
)
def test_a_fault_that_never_fires_is_inconclusive(run, changes):
    result = run(**changes, expect={"failure": "process_died"})
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "clean")
    assert "never fired" in result["reason"]
    assert events(result) == ["armed"]


def test_a_failure_with_another_culprit_than_expected_fails(run):
    result = run(
        faults=fault("kill", 1), expect={"failure": "process_died", "culprit": {"rank": 2}}
    )
    assert result["verdict"] == "fail"
