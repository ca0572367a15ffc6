"""A freshly forked rank: its output, its events, and what it does when its loop is over."""

import ctypes
import faulthandler
import json
import os
import re
import signal
import sys
from functools import partial
from typing import Any, NoReturn

import torch

from stress.errors import CannotStart
from stress.markers.board import Board, Slot
from stress.targets.synthetic.rank.bounded_wait import error_within
from stress.targets.synthetic.rank.events import as_text, exception_event, storable_facts
from stress.targets.synthetic.rank.job import DUMP_STACKS, Job
from stress.targets.synthetic.rank.loop import Loop
from stress.targets.synthetic.rank.recipe import Recipe

_LINE_BUFFERED = 1
_MAX_REASON_CHARACTERS = 2000
_NO_REASON = "the back end cannot start, and gave no reason"
_HOST_TIMEOUT = re.compile(r"DeepEP error: .*timeout|CPU wait exception")
# V1's kernels count cycles, so on a slow clock they give up this much of a timeout after the host.
_KERNEL_LAG, _LEAST_WAIT_S = 0.2, 2.0


def main(job: Job, recipe: Recipe, rank: int, fds: list[int]) -> NoReturn:
    board_fd, output_fd, events_fd, *listener = fds
    libc = _capture_output(output_fd)
    events = os.fdopen(events_fd, "w")

    def send(kind: str, body: dict[str, Any]) -> None:
        body = storable_facts(body) if kind == "facts" else body
        print(json.dumps([kind, body]), file=events, flush=True)

    board = Board(board_fd, job.scenario.topology.ranks)
    # The loop stays referenced: a destructor that meets a sticky CUDA error aborts the process.
    loop = Loop(job, rank, recipe, board, send)
    try:
        loop.run(listener[0] if listener else None)
    except BaseException as error:
        # Once the steps have begun, the run has started, whatever the back end calls its error.
        if isinstance(error, CannotStart) and not board.slots[Slot.STARTED_STEPS]:
            send("cannot_start", {"message": as_text(error, _MAX_REASON_CHARACTERS) or _NO_REASON})
            _park()
        last = error
        if torch.cuda.is_initialized():
            board.slots[Slot.GPU_BYTES] = torch.cuda.memory_reserved()
            last = hear_the_gpu_out(error, job.scenario.library_timeout_s)
        libc.fflush(None)
        send("exception", exception_event(error, last))
        _park()
    if torch.cuda.is_initialized():
        # In shrink mode a kernel prints which peer it gave up on, and goes on.
        torch.cuda.synchronize()
    libc.fflush(None)
    # Any event makes the agent look at once.
    send("done", {})
    _park()


def _capture_output(fd: int) -> ctypes.CDLL:
    for stream in (1, 2):
        os.dup2(fd, stream)
    os.close(fd)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, errors="replace", closefd=False)
    # A library's last words are lost if they sit in C's buffer when it aborts.
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    return libc


def hear_the_gpu_out(error: BaseException, library_timeout_s: float | None) -> BaseException:
    """A kernel's `printf` comes out only at a sync. Returns the error to report.

    Some of V1's waits have no timeout, so a sync may never return.
    """
    sync = partial(torch.cuda.synchronize, torch.cuda.current_device())
    if _HOST_TIMEOUT.search(said := as_text(error)):
        # The kernel that the host gave up on is about to time out too, and says for whom.
        print(said.strip())
        if later := error_within(_KERNEL_LAG * (library_timeout_s or 0) + _LEAST_WAIT_S, sync):
            return later
    try:
        # A healthy stream may be blocked on a peer, and a sync would then hold the error back.
        torch.cuda.current_stream().query()
    except RuntimeError:
        error_within(_LEAST_WAIT_S, sync)
    return error


def _park() -> NoReturn:
    """Stay until the agent ends the run. Leaving would break connections and cause echoes."""
    while True:
        signal.pause()
