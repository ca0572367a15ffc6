"""One for each node: runs its target, and answers the driver. It never touches CUDA."""

import contextlib
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from stress import __version__
from stress.launch.addresses import data_network
from stress.launch.gpu_order import restore_gpu_order
from stress.launch.heap import forget_one_heap
from stress.machine.probe import Connections, Responder, connections_of
from stress.machine.usage import NodeUsage
from stress.markers.status import RankCounters
from stress.targets.reports import NodeInfo, NodeReport, RankReport
from stress.targets.synthetic.target import SyntheticRanks
from stress.targets.target import Target

T = TypeVar("T")

POLL_S = 0.25
# An agent that hears nothing from its driver for this long kills its ranks.
LEASE_S = 20.0
_TICK_S, _CALM_TICK_S = 0.05, 0.25


class Agent:
    """Its methods are called from several threads. One more thread watches between calls."""

    def __init__(self, node: int) -> None:
        forget_one_heap()
        restore_gpu_order()
        self._node = node
        self._changed = threading.Condition()
        self._answer_due_s = math.inf
        self._selector = selectors.DefaultSelector()
        self._target: Target = SyntheticRanks(self._changed, self._selector)
        self._responders: list[Responder] = []
        self._origin_ns = 0
        self._silence_s = 0.0
        self._stopping = self._abandoned = False
        self._own_failure: str | None = None
        threading.Thread(target=self._monitor, name="monitor", daemon=True).start()

    def describe(self, loopback: bool) -> NodeInfo:
        address, interface = ("127.0.0.1", "lo") if loopback else data_network()
        return NodeInfo(
            version=__version__,
            host=socket.gethostname(),
            boot_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            address=address,
            interface=interface,
            visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )

    def clock_ns(self) -> int:
        return time.monotonic_ns()

    def execute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function on this node, such as a reader of its hardware or a probe."""
        return function(*arguments)

    def prepare(self, kind: type[Target], launch: Any) -> None:
        """The last run's target is kept if it is of this kind."""
        with self._changed:
            if type(self._target) is not kind:
                self._target.close()
                self._target = kind(self._changed, self._selector)
            self._target.prepare(launch)

    def start(self, node: int, job: Any, origin_ns: int) -> None:
        """One agent can be a different node in each run."""
        with self._changed:
            self._node, self._origin_ns, self._silence_s = node, origin_ns, 0.0
            self._stopping = self._abandoned = False
            self._target.start(job, origin_ns)

    def poll(self) -> NodeReport:
        """Answers at once if something has gone wrong or all is done, or else after a while."""
        due_s = self._answer_due_s = time.monotonic() + POLL_S
        with self._changed:
            self._silence_s = 0.0
            self._changed.wait_for(self._has_news, due_s - time.monotonic())
            self._answer_due_s = math.inf
            self._changed.notify_all()
            return self._report(self._target.status())

    def inject(self, fault: int) -> None:
        with self._changed:
            self._target.inject(fault)

    def evidence(self) -> dict[int, RankCounters]:
        with self._changed:
            return self._target.evidence()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method that only this kind of target has."""
        return getattr(self._target, method)(*arguments)

    def usage(self) -> NodeUsage:
        return self._target.usage()

    def answer_probes(self, address: str) -> tuple[Connections, dict[str, int]]:
        """Until the run ends. Returns the ranks' connections, and a port on each address in use.

        `address` is listened on even if the ranks have no connection yet.
        """
        with self._changed:
            connections = connections_of(self._target.pids.values())
            hosts = {address, *(local for local, _ in connections)}
            for host in hosts if self._target.is_running else ():
                # An address can go down with its link, and is then not probed.
                with contextlib.suppress(OSError):
                    self._responders.append(Responder(host))
            return connections, dict(responder.address for responder in self._responders)

    def stop(self, dump_stacks: bool, timeout_s: float) -> NodeReport:
        with self._changed:
            self._stopping = True
            report = self._report(self._target.stop(dump_stacks, timeout_s))
            while self._responders:
                self._responders.pop().close()
            self._changed.notify_all()
            return report

    def close(self) -> None:
        with self._changed:
            self._target.close()

    def _has_news(self) -> bool:
        return not self._target.is_running or self._target.has_news

    def _report(self, ranks: list[RankReport]) -> NodeReport:
        return NodeReport(
            node=self._node,
            time_s=(time.monotonic_ns() - self._origin_ns) / 1e9,
            ranks=ranks,
            server=self._target.server_status(),
            timing=self._target.timing(),
            cannot_start=self._own_failure or self._target.cannot_start,
            abandoned=self._abandoned,
        )

    def _monitor(self) -> None:
        tick_s = _CALM_TICK_S
        try:
            while True:
                before = time.monotonic()
                ready = self._selector.select(tick_s)
                with self._changed:
                    # Locks are not fair. Under a flood of output this thread would keep the
                    # answer from the driver, and the node would be accused of silence.
                    self._changed.wait_for(self._owes_no_answer, POLL_S)
                    self._handle(ready)
                    # Time for which this process was itself stopped is not the driver's silence.
                    self._tick(min(time.monotonic() - before, 2 * _CALM_TICK_S))
                    if ready or self._has_news():
                        self._changed.notify_all()
                    tick_s = _TICK_S if self._target.needs_fast_ticks else _CALM_TICK_S
        except BaseException as error:
            # With nobody watching, the run would end in a stall and an accusation.
            self._own_failure = f"the agent of node {self._node} failed: {error!r}"
            raise

    def _owes_no_answer(self) -> bool:
        return time.monotonic() < self._answer_due_s

    def _handle(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in ready:
            # Another thread may have closed it since, and even reused its number.
            if self._selector.get_map().get(key.fd) is key:
                handler: Callable[[], None] = key.data
                handler()

    def _tick(self, elapsed_s: float) -> None:
        if not self._target.is_running:
            return
        self._silence_s += elapsed_s
        if self._silence_s > LEASE_S and not self._stopping:
            self._stopping = self._abandoned = True
            self._target.kill()
        self._target.tick()
