"""Sees a job through to its end, and says what that end is worth to a release gate."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stress.errors import CannotStart
from stress.kinds import ExitCode, Outcome
from stress.launch.jobs.client import STOP_GRACE_S, JobClient, JobState, NoAnswer
from stress.launch.jobs.log import Answer, JobLog

_POLL_S = 0.5
# After a request to stop: how long to try to reach the cluster, and to wait for the job's end.
_REACH_S, _END_S = 15.0, STOP_GRACE_S + 15.0
_LOOKS_FOR_A_DOUBTFUL_JOB = 6


@dataclass(frozen=True)
class NoVerdict:
    """Why a job is inconclusive, whatever it printed."""

    outcome: Outcome
    reason: str


def start(
    client: JobClient, entrypoint: str, folder: Path | None, check: Callable[[], None]
) -> None:
    """If only Ray's reply is lost, the job is there, and must not be left to run unwatched."""
    try:
        client.submit(entrypoint, folder, check)
    except NoAnswer as error:
        for _ in range(_LOOKS_FOR_A_DOUBTFUL_JOB):
            with contextlib.suppress(NoAnswer):
                client.state()
                return
            check()
            time.sleep(_POLL_S)
        raise CannotStart(f"Ray did not take the job {client.job_id}: {error}") from None


class Follower:
    def __init__(
        self,
        client: JobClient,
        patience_s: float,
        wants_stop: Callable[[], bool],
        say: Callable[[str], None],
    ) -> None:
        """`patience_s` is how long the cluster may stay out of reach."""
        self._client = client
        self._patience_s = patience_s
        self._wants_stop = wants_stop
        self._say = say
        self._log = JobLog(client.job_id, say)
        self._lost_s: float | None = None
        self._stopping_s: float | None = None
        self._stop_was_sent = False

    def follow(self) -> Answer | NoVerdict:
        enough = threading.Event()
        threading.Thread(
            target=self._client.tail_log, args=(self._log, enough), daemon=True
        ).start()
        try:
            state = self._until_it_ends()
        except _GivenUp as error:
            client, answer = self._client, self._log.answer
            if answer is not None and answer.exit_code != ExitCode.PASS:
                return answer
            return NoVerdict(
                Outcome.INTERRUPTED,
                f"{error}. The job may still be running: `ray job logs` and `ray job stop` take "
                f"`--address {client.address} {client.job_id}`",
            )
        finally:
            enough.set()
            self._log.close()
        return judge(state, self._log.answer)

    def _until_it_ends(self) -> JobState:
        while True:
            self._check_stop()
            try:
                state = self._look()
            except NoAnswer as error:
                self._bear_with(error)
            else:
                if self._lost_s is not None:
                    self._lost_s = None
                    self._say("submit: connected again")
                if state.has_ended:
                    return state
            time.sleep(_POLL_S)

    def _look(self) -> JobState:
        if self._stopping_s is not None and not self._stop_was_sent:
            self._client.stop()
            self._stop_was_sent = True
        state = self._client.state()
        if state.has_ended and state.has_started and self._log.answer is None:
            self._client.read_log(self._log, self._check_stop)
        return state

    def _check_stop(self) -> None:
        if self._stopping_s is None:
            if self._wants_stop():
                self._stopping_s = time.monotonic()
                self._say(f"submit: stopping the job, which has {STOP_GRACE_S} s to end in order")
        elif time.monotonic() - self._stopping_s > (_END_S if self._stop_was_sent else _REACH_S):
            raise _GivenUp("interrupted, and Ray did not confirm that it stopped the job")

    def _bear_with(self, error: NoAnswer) -> None:
        if self._lost_s is None:
            self._lost_s = time.monotonic()
            self._say(f"submit: connection lost, trying again for {self._patience_s:g} s")
        elif time.monotonic() - self._lost_s > self._patience_s:
            raise _GivenUp(f"Ray gave no word of the job for {self._patience_s:g} s ({error})")


class _GivenUp(Exception):
    """The job's end will not be learned."""


def judge(state: JobState, answer: Answer | None) -> Answer | NoVerdict:
    """A pass needs both the command's word and Ray's. Any other answer stands by itself."""
    if answer is not None and (answer.exit_code != ExitCode.PASS or state.status == "SUCCEEDED"):
        return answer
    outcome = Outcome.INTERRUPTED if state.has_started else Outcome.NOT_STARTED
    if state.status == "STOPPED":
        return NoVerdict(outcome, "the job was stopped")
    # Ray's message goes on with the end of the log, which has been shown.
    said = state.message.partition(", last available logs")[0].strip()
    return NoVerdict(
        outcome, f"the job ended with no verdict that can be trusted. Ray says: {said}"
    )
