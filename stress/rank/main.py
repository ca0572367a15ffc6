"""A freshly forked rank: its output, its events, and what it does when its loop is over."""

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

import torch

from stress.errors import CannotStart
from stress.markers.board import Board, Slot
from stress.rank.job import Job
from stress.rank.loop import Loop
from stress.rank.recipe import Recipe
from stress.rank.wire import DUMP_STACKS

_LINE_BUFFERED = 1


def main(job: Job, recipe: Recipe, rank: int, fds: list[int]) -> NoReturn:
    board_fd, output_fd, events_fd, *listener = fds
    libc = _capture_output(output_fd)
    events = os.fdopen(events_fd, "w")

    def send(kind: str, body: dict[str, Any]) -> None:
        print(json.dumps([kind, body]), file=events, flush=True)

    board = Board(board_fd, job.scenario.topology.ranks)
    # The loop stays referenced: a destructor that meets a sticky CUDA error aborts the process.
    loop = Loop(job, rank, recipe, board, send)
    try:
        loop.run(listener[0] if listener else None)
    except CannotStart as error:
        send("cannot_start", {"message": str(error)})
        _park()
    except BaseException as error:
        _flush_device_output(libc, board)
        send("exception", {"text": traceback.format_exc(), "summary": _summary(error)})
        _park()
    _flush_device_output(libc, board)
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


def _flush_device_output(libc: ctypes.CDLL, board: Board) -> None:
    """A kernel's `printf` comes out only at a sync, and says why the kernel trapped."""
    if torch.cuda.is_initialized():
        board.slots[Slot.GPU_BYTES] = torch.cuda.memory_reserved()
        with contextlib.suppress(RuntimeError):
            # If the stream is healthy but blocked on a peer, a sync would hold the error back.
            if not torch.cuda.current_stream().query():
                return
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
    libc.fflush(None)


def _summary(error: BaseException) -> str:
    """The first line of the exception that began the chain."""
    for _ in range(10):
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        error = earlier or error
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def _park() -> NoReturn:
    """Stay until the agent ends the run. Leaving would break connections and cause echoes."""
    while True:
        signal.pause()
