"""Whatever a back end returns, raises or prints, and whenever a signal comes."""

import signal

import pytest

from stress.analysis.exception_origin import origin_in
from stress.launch.fleet import Fleet
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.targets.synthetic import alarms, failure_classifier
from stress.targets.synthetic.rank.events import exception_event
from stress.triage.decode.rank_output import classify_line
from tests.runner.unruly import TIMEOUT
from tests.running import Result, scenario
from tests.triage.decode.test_signatures import MESSAGES


def unruly(run, does, options=None, **changes):
    return run(
        backend="tests.runner.unruly:Unruly",
        backend_options={"does": does, **(options or {})},
        topology={"ranks_per_node": 1},
        **changes,
    )


def test_versions_of_any_type_and_size_are_stored_as_text(run):
    result = unruly(run, "odd_versions", faults=[{"kind": "kill", "rank": 1, "step": 3}])
    assert result.finding == ("process_died", [1])
    assert result.rows("failures", first=True)[0]["rank"] == 1
    versions = dict(result.rows("ranks", rank=0)[0]["versions"])
    assert (versions["number"], versions["(1, 2)"], versions["none"]) == (
        "22703",
        "\ufffd1.0",
        "None",
    )
    assert "Unprintable" in versions["broken"] and len(versions["huge"]) < 100_000


@pytest.mark.parametrize(
    ("does", "words"),
    [
        ("cannot_start", "CannotStart: the link went away"),
        ("raises_much", "RuntimeError: it broke ?xxx"),
        ("raises_unprintable", "Unprintable"),
    ],
)
def test_any_exception_in_a_step_is_a_failure_of_that_step(run, does, words):
    result = unruly(run, does)
    failure = result["failure"]
    assert (result["verdict"], result["outcome"]) == ("fail", "failed")
    assert (failure["rank"], failure["step"], result["steps_completed"]) == (0, 4, 4)
    assert words in failure["message"] and f"in {does}" in result.log(0)


def ping(depth, cause):
    return pong(depth - 1, cause) if depth else the_origin(cause)


def pong(depth, cause):
    return ping(depth, cause)


def the_origin(cause):
    raise IndexError("x" * 10**6) from cause


@pytest.mark.parametrize(("depth", "cause"), [(0, None), (400, None), (0, OSError("y" * 10**6))])
def test_the_first_traceback_survives_the_shortening_of_a_huge_error(depth, cause):
    with pytest.raises(RuntimeError) as raised:
        try:
            ping(depth, cause)
        except IndexError as error:
            raise RuntimeError("z" * 10**6) from error
    text = exception_event(raised.value, raised.value)["text"]
    assert origin_in(text).function == "the_origin" and len(text) < 400_000


@pytest.mark.parametrize("line", ["x\n", "\r50%", "no CUDA error in chunk 12\n"])
def test_a_flood_of_output_is_no_stall_and_its_end_is_kept(run, line):
    result = unruly(run, "floods", {"line": line}, deadlines={"step": "2s"})
    result.assert_clean()
    assert result.log(0).rstrip().endswith("the end") and len(result.log(0)) < 600_000


@pytest.mark.parametrize("line", ["noise\n", "\r50%"])
def test_a_fatal_line_after_a_flood_is_heard(run, line):
    failure = unruly(run, "floods", {"line": line, "then": TIMEOUT})["failure"]
    assert (failure["kind"], failure["rank"], failure["source"]) == ("ep_timeout", 0, "output")


def test_last_words_after_a_flood_explain_a_death(run):
    result = unruly(run, "aborts_after_a_flood")
    assert result.finding == ("illegal_address", [0])
    assert "illegal memory access" in result.log(0)


def test_printing_for_ever_is_no_progress(run):
    failure = unruly(run, "floods_for_ever", deadlines={"step": "1s"})["failure"]
    assert (failure["kind"], failure["step"]) == ("stall", 4)


def test_the_quick_search_finds_every_known_fatal_line():
    lines = [line for messages in MESSAGES.values() for line in messages]
    fatal = {line for line in lines if classify_line(line) in failure_classifier.FATAL_WHEN_PRINTED}
    assert fatal and fatal <= set(alarms.alarming_lines("\n".join(lines).encode()))
    assert all(list(alarms.alarming_lines(line.encode())) == [line] for line in fatal)


@pytest.mark.parametrize("fault", ["corrupt", "kill"])
def test_a_signal_just_after_a_poll_loses_no_report(cluster, tmp_path, monkeypatch, fault):
    poll = Fleet.poll

    def poll_then_signal(fleet):
        reports = poll(fleet)
        if any(part.observations for report in reports for part in report.ranks):
            signal.raise_signal(signal.SIGINT)
        return reports

    monkeypatch.setattr(Fleet, "poll", poll_then_signal)
    topology = {"nodes": 1, "ranks_per_node": 1}
    wanted = scenario(topology=topology, faults=[{"kind": fault, "rank": 0, "step": 2}])
    cluster.connect()
    with Interrupt() as interrupt:
        result = Result(run_scenario(wanted, Options(out=str(tmp_path)), cluster, interrupt))
    assert interrupt.reason == "interrupted by SIGINT"
    assert (result["verdict"], result["faults"][0]["fired"]) == ("fail", True)
    assert result.rows("failures", first=True)[0]["step"] == 2


def test_a_message_that_begins_with_a_heading_keeps_its_next_line():
    error = RuntimeError("Error in mylib:\n  the heap is corrupted\nmore")
    said = "RuntimeError: Error in mylib: the heap is corrupted"
    assert exception_event(error, error)["summary"] == said
