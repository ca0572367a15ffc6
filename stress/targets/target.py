"""What an agent needs of the system under test on its node."""

import selectors
import threading
from abc import ABC, abstractmethod
from typing import Any

from stress.machine.usage import NodeUsage
from stress.markers.status import RankCounters
from stress.targets.reports import NodeTiming, RankReport
from stress.targets.server_reports import ServerStatus


class Target(ABC):
    """One serves run after run. Its agent holds `changed` during each of these calls.

    The agent's thread watches `selector`. It calls the function that a file was registered with
    whenever that file can be read, and then wakes whoever waits on `changed`.
    """

    def __init__(self, changed: threading.Condition, selector: selectors.BaseSelector) -> None:
        self._changed, self._selector = changed, selector

    @abstractmethod
    def prepare(self, launch: Any) -> None:
        """Begin whatever takes long and can be kept for later runs."""

    @abstractmethod
    def start(self, job: Any, origin_ns: int) -> None:
        """`origin_ns` is when the run began, on this host's clock."""

    @abstractmethod
    def status(self) -> list[RankReport]:
        """Each rank's state, and what it has done and said since the last call."""

    def server_status(self) -> ServerStatus | None:
        """The same of a real server, which has other processes than its ranks."""
        return None

    def timing(self) -> NodeTiming | None:
        """Only for `deadlines.step: auto`. It is called right after `status`."""
        return None

    @abstractmethod
    def inject(self, fault: int) -> None:
        """The driver has put the scenario's fault with this index in force."""

    @abstractmethod
    def evidence(self) -> dict[int, RankCounters]:
        """By rank, what is too large to send with every status."""

    @abstractmethod
    def stop(self, dump_stacks: bool, timeout_s: float) -> list[RankReport]:
        """End every process of the run, and return their last status."""

    @abstractmethod
    def kill(self) -> None:
        """Begin to end those processes, and do not wait."""

    @abstractmethod
    def close(self) -> None:
        """End what was kept for later runs."""

    @abstractmethod
    def tick(self) -> None:
        """Called several times a second."""

    @abstractmethod
    def usage(self) -> NodeUsage:
        """What its processes hold. Alone of these, it is called without `changed`."""

    @property
    @abstractmethod
    def pids(self) -> dict[int, int]:
        """By rank, the processes that are alive."""

    @property
    @abstractmethod
    def is_running(self) -> bool:
        """Whether a run has been started and not yet stopped."""

    @property
    @abstractmethod
    def has_news(self) -> bool:
        """Whether the driver should hear of its status at once."""

    @property
    @abstractmethod
    def needs_fast_ticks(self) -> bool:
        """Whether something must be done for a rank between one status and the next."""

    @property
    @abstractmethod
    def cannot_start(self) -> str | None:
        """What this node lacks, if that is why the run cannot start."""
