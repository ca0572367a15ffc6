"""The log and the verdict of a job. `tests/lab/test_jobs.py` has the real Jobs API."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stress.errors import CannotStart
from stress.launch.jobs.client import JobState, NoAnswer
from stress.launch.jobs.follow import Follower, NoVerdict, judge, start
from stress.launch.jobs.log import Answer, JobLog, marked

ANSWER = Answer(1, "FAIL  a stall\n\njob exit 0\n")
LOG = "step 1\nother exit 0\nhalf a line" + marked("job", ANSWER) + "Ray's last words\n"


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, len(LOG))), st.integers(1, 30))
def test_each_line_is_shown_once_wherever_the_connection_drops(drops, size):
    shown = []
    log = JobLog("job", shown.append)
    for end in (*drops, len(LOG)):
        for offset in range(0, end, size):
            log.take(LOG[offset : min(offset + size, end)], offset)
    assert shown == ["step 1", "other exit 0", "half a line", "Ray's last words"]
    assert log.answer == ANSWER


@pytest.mark.parametrize(
    ("status", "code", "due"),
    [
        ("SUCCEEDED", 0, 0),
        *(("FAILED", code, code) for code in (1, 2, 3, 4)),
        # It had found a failure by then.
        ("STOPPED", 1, 1),
        ("STOPPED", 0, None),
        # It was killed on its way out.
        ("FAILED", 0, None),
        # It was killed, or its Python has no epstress, which Ray reports as exit code 1.
        *((status, None, None) for status in ("FAILED", "STOPPED", "SUCCEEDED")),
    ],
)
def test_a_job_passes_only_by_its_own_word_and_rays(status, code, due):
    ending = judge(JobState(status, "", True), None if code is None else Answer(code, ""))
    assert isinstance(ending, NoVerdict) if due is None else ending.exit_code == due


class Scripted:
    """A client that gives these statuses in turn, and keeps to the last. None is no answer."""

    address, job_id = "http://head:8265", "job"

    def __init__(self, *statuses):
        self.statuses, self.stops = list(statuses), 0

    def state(self):
        status = self.statuses.pop(0) if len(self.statuses) > 1 else self.statuses[0]
        if status is None:
            raise NoAnswer("refused")
        return JobState(status, "", True)

    def submit(self, entrypoint, folder, check):
        raise NoAnswer("reset")

    def stop(self):
        self.stops += 1

    def tail_log(self, log, enough):
        """It never connects."""

    def read_log(self, log, check):
        log.take(LOG, 0)


def test_the_answer_is_fetched_if_the_tail_never_brought_it():
    client = Scripted(None, "FAILED")
    assert Follower(client, 60, lambda: False, print).follow() == ANSWER


def test_a_cluster_that_stays_away_is_inconclusive_and_its_job_is_left_alone():
    client = Scripted(None)
    ending = Follower(client, 0.01, lambda: False, print).follow()
    assert "may still be running" in ending.reason and "http://head:8265 job" in ending.reason
    assert client.stops == 0


def test_a_job_is_followed_if_only_the_reply_to_its_submission_was_lost(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    start(Scripted("PENDING"), "", None, lambda: None)
    with pytest.raises(CannotStart, match="did not take the job job: reset"):
        start(Scripted(None), "", None, lambda: None)
