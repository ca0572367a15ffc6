"""Ray's client of the Jobs API, with a deadline on every call, which it lacks itself."""

import asyncio
import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from stress.errors import BadInput, CannotStart
from stress.launch.embedded import temporary_environment
from stress.launch.jobs.log import JobLog

T = TypeVar("T")

ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"
_CALL_S, _TRANSFER_S, _SLICE_S = 15.0, 300.0, 0.1
# A connection that a proxy has dropped without a word looks like a quiet job.
_QUIET_S, _RECONNECT_S = 120.0, 1.0
# By default Ray kills a stopped job after 3 s, which is short for writing its results to a store.
STOP_GRACE_S = 60


class NoAnswer(Exception):
    """A call failed or ran out of time. Whether it took effect is not known."""


@dataclass(frozen=True)
class JobState:
    # As Ray has it: PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED.
    status: str
    message: str
    has_started: bool

    @property
    def has_ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


def jobs_address(given: str | None) -> str:
    """Ray would take anything but a URL for a cluster to join, and wait for that for minutes."""
    address = given or os.environ.get(ADDRESS_VARIABLE) or os.environ.get("RAY_ADDRESS") or ""
    try:
        parts = urlsplit(address)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise BadInput(
            f"give the URL of Ray's Jobs API, such as http://HEAD:8265, in --address or "
            f"{ADDRESS_VARIABLE}"
        )
    if parts.username is not None:
        raise BadInput("keep credentials out of the address: use RAY_AUTH_TOKEN or RAY_JOB_HEADERS")
    return address.rstrip("/")


class JobClient:
    """One job. `check` is called during every wait, and raises to give that wait up."""

    def __init__(self, address: str, job_id: str, check: Callable[[], None]) -> None:
        """Connects. Ray finds the token, as for `ray job submit`."""
        import ray.exceptions
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
        self.address, self.job_id = address, job_id
        self._client: Any = None
        headers = _headers()
        try:
            # In Ray, the variable overrules the argument.
            with temporary_environment({ADDRESS_VARIABLE: address}):
                self._client = _call(lambda: JobSubmissionClient(address, headers=headers), check)
        except NoAnswer as error:
            if isinstance(error.__cause__, getattr(ray.exceptions, "AuthenticationError", ())):
                raise BadInput(f"Ray at {address} needs its token: {error}") from None
            raise CannotStart(f"no Jobs API answers at {address}: {error}") from None

    def submit(self, entrypoint: str, folder: Path | None, check: Callable[[], None]) -> None:
        """`folder` is uploaded, and the job starts in the copy."""
        runtime_env: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_GRACE_S)}}
        if folder is not None:
            runtime_env["working_dir"] = str(folder)
        job = {"entrypoint": entrypoint, "submission_id": self.job_id, "runtime_env": runtime_env}
        _call(lambda: self._client.submit_job(**job), check, _TRANSFER_S)

    def state(self) -> JobState:
        info = _call(lambda: self._client.get_job_info(self.job_id))
        return JobState(info.status.value, info.message or "", info.driver_node_id is not None)

    def stop(self) -> None:
        _call(lambda: self._client.stop_job(self.job_id))

    def read_log(self, log: JobLog, check: Callable[[], None]) -> None:
        log.take(_call(lambda: self._client.get_job_logs(self.job_id), check, _TRANSFER_S), 0)

    def tail_log(self, log: JobLog, enough: threading.Event) -> None:
        """Feeds `log` until `enough` is set, and connects again whenever that is needed."""
        while not enough.is_set():
            # The caller learns of a lost connection from its own calls.
            with contextlib.suppress(Exception):
                asyncio.run(self._tail_once(log, enough))
            enough.wait(_RECONNECT_S)

    async def _tail_once(self, log: JobLog, enough: threading.Event) -> None:
        offset = 0
        async with contextlib.aclosing(self._client.tail_job_logs(self.job_id)) as parts:
            while (text := await asyncio.wait_for(anext(parts), _QUIET_S)) and not enough.is_set():
                log.take(text, offset)
                offset += len(text)


def _headers() -> dict[str, str] | None:
    """For a proxy in front of Ray. `ray job submit` reads the same variable."""
    try:
        headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
    except ValueError:
        headers = None
    if not isinstance(headers, dict):
        raise BadInput('RAY_JOB_HEADERS should be a JSON object, such as {"Name": "value"}')
    return headers or None


def _call(
    function: Callable[[], T], check: Callable[[], None] = lambda: None, timeout_s: float = _CALL_S
) -> T:
    """A call that overruns is left behind, in a thread that does not keep the process alive."""
    future: Future[T] = Future()

    def attempt() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    for _ in range(round(timeout_s / _SLICE_S)):
        if wait([future], _SLICE_S).done:
            if error := future.exception():
                raise NoAnswer(str(error).strip() or repr(error)) from error
            return future.result()
        check()
    raise NoAnswer(f"no answer in {timeout_s:g} s")
