"""The faults that an agent has put in force on a server's ranks."""

import signal
import time

from stress.faults.actions.process import FaultUpdate
from stress.machine.processes import Process, send_signal
from stress.targets.server.plugin.link import PluginLink
from stress.targets.server_reports import RankOrder

_FIRED, _UNDONE = FaultUpdate("fired"), FaultUpdate("undone")


class SignalFault:
    def __init__(self, order: RankOrder, process: Process) -> None:
        self._stopped: list[Process] = []
        self._thaw_s = order.duration_s and time.monotonic() + order.duration_s
        if not send_signal([process], int(order.action)):
            self._updates = [FaultUpdate("failed", "the rank had already ended"), _UNDONE]
        elif order.action == signal.SIGSTOP:
            self._stopped, self._updates = [process], [_FIRED]
        else:
            self._updates = [_FIRED, _UNDONE]

    def updates(self) -> list[FaultUpdate]:
        if self._thaw_s and time.monotonic() >= self._thaw_s:
            self.undo()
        updates, self._updates = self._updates, []
        return updates

    def undo(self) -> None:
        if self._stopped:
            send_signal(self._stopped, signal.SIGCONT)
            self._stopped = []
            self._updates.append(_UNDONE)


class PluginFault:
    """It fires when the rank next comes to its phase, which may be never."""

    def __init__(self, order: RankOrder, plugin: PluginLink) -> None:
        self._order = plugin.order(order.pid, str(order.action), order.phase, order.duration_s)
        self._is_withdrawn = False
        self._told = 0

    def updates(self) -> list[FaultUpdate]:
        order = self._order
        if order is None:
            so_far = [FaultUpdate("failed", "the rank has too many faults"), _UNDONE]
        else:
            is_over = order.is_over or self._is_withdrawn
            so_far = [_FIRED] * order.has_fired + [_UNDONE] * is_over
        updates, self._told = so_far[self._told :], len(so_far)
        return updates

    def undo(self) -> None:
        if self._order is not None:
            self._order.withdraw()
        self._is_withdrawn = True
