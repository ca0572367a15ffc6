"""Where side traffic runs while the rank goes on: a second stream, or on a CPU a thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from stress.markers.board import Board, Slot


class Lane(ABC):
    """The board says that the traffic is open from its start until it has really ended."""

    @abstractmethod
    def start(self, traffic: Callable[[], None]) -> None:
        """It follows all that the rank has done so far."""

    @abstractmethod
    def join(self) -> None:
        """All that the rank does from now on follows it."""


class ThreadLane(Lane):
    def __init__(self, board: Board) -> None:
        self._slots = board.slots
        self._thread = ThreadPoolExecutor(1, "side-traffic")
        self._running: Future[None]

    def start(self, traffic: Callable[[], None]) -> None:
        def run() -> None:
            traffic()
            self._slots[Slot.SIDE_TRAFFIC_OPEN] = 0

        self._slots[Slot.SIDE_TRAFFIC_OPEN] = 1
        self._running = self._thread.submit(run)

    def join(self) -> None:
        self._running.result()


class StreamLane(Lane):
    """The host never waits, so a graph can hold it. The board must be pinned."""

    def __init__(self, board: Board) -> None:
        from stress.targets.synthetic.rank.neighbours.flag_kernel import set_word

        self._set = set_word[(1,)]
        self._open = torch.from_numpy(board.slot_words[Slot.SIDE_TRAFFIC_OPEN :])
        self._stream = torch.cuda.Stream()

    def start(self, traffic: Callable[[], None]) -> None:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            self._set(self._open, 1, num_warps=1)
            # Or the rank's next kernel would mostly overtake traffic that was started before it.
            main.wait_stream(self._stream)
            traffic()
            self._set(self._open, 0, num_warps=1)

    def join(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)
