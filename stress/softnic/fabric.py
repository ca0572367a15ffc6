"""The NIC's passes: it gives each queue pair its orders, runs the engine, and keeps count."""

from collections import deque
from collections.abc import Callable

import numpy as np

from stress.errors import CannotStart
from stress.faults.cluster_fault import cluster_faults
from stress.scenario.schema import Scenario
from stress.softnic.counters import Counters, PortCounters, QueueCounters, Spell
from stress.softnic.queues import UNLIMITED, Flaw, Mask, Queues, Records, Treatment
from stress.softnic.rules import Rule, rule_for
from stress.softnic.scheduler import HoldScheduler

# Two passes are a fraction of a second apart, even when 32 ranks take turns between them.
_SHORTEST_PAUSE_S, _PAUSES_KEPT = 0.5, 64
_FLAWS = {
    Flaw.UNKNOWN_OPCODE: "has the opcode {opcode:#04x}, which no NIC knows",
    Flaw.WRONG_SIZE: "has a size that does not fit its opcode {opcode:#04x}",
    Flaw.WRONG_INDEX: "does not have its slot's index, so it was announced before it was written",
    Flaw.WRONG_QUEUE: "has another queue pair's number",
    Flaw.WRONG_KEY: "has the key of another rank than the one that this queue pair leads to",
    Flaw.MISALIGNED: "is an atomic of {size} bytes at the misaligned offset {offset:,}",
    Flaw.LOCAL_OUT_OF_BOUNDS: "reads {size:,} bytes at offset {offset:,} of a heap of {local:,}",
    Flaw.REMOTE_OUT_OF_BOUNDS: "writes {size:,} bytes at offset {offset:,} of a heap of {remote:,}",
    Flaw.RING_OVERRUN: "was overwritten: more requests were posted than the ring's {depth} slots",
}


class _Spells:
    """For each of several things, the longest stretch for which something has held of it."""

    def __init__(self, count: int, now_s: float) -> None:
        self._began_s = np.full(count, now_s)
        self._seconds, self._ended_s = np.zeros(count), np.full(count, now_s)

    def note(self, holds: Mask, now_s: float) -> None:
        self._began_s = np.where(holds, self._began_s, now_s)
        seconds = now_s - self._began_s
        longest = holds & (seconds >= self._seconds)
        self._seconds[longest], self._ended_s[longest] = seconds[longest], now_s

    def longest(self, index: int, now_s: float) -> Spell:
        return Spell(seconds=float(self._seconds[index]), ago_s=now_s - float(self._ended_s[index]))


class Fabric:
    def __init__(
        self, scenario: Scenario, queues: Queues, engine: Callable[[Records], None], now_s: float
    ) -> None:
        self._scenario, self._queues, self._engine = scenario, queues, engine
        self.scheduler = HoldScheduler(scenario, queues)
        # By the fault's index.
        self.rules: dict[int, Rule] = {}
        self.passes = 0
        self._positions: list[int] = []
        self._done = 0
        self._marked_s = self._moved_s = self._passed_s = now_s
        self._blocked = _Spells(len(queues), now_s)
        self._unanswered = _Spells(scenario.topology.ranks, now_s)
        # When each began and ended.
        self._pauses: deque[tuple[float, float]] = deque(maxlen=_PAUSES_KEPT)

    def arm(self, index: int) -> None:
        topology = self._scenario.topology
        order = cluster_faults(self._scenario.faults)[index].soft_nic_order(topology)
        assert order is not None
        self.rules[index] = rule_for(order, self._queues, topology)

    def run_pass(self, positions: list[int], now_s: float) -> None:
        """`positions` are the ranks' last markers. Raises `CannotStart` if the NIC cannot go on."""
        queues, records = self._queues, self._queues.records
        self._note_progress(positions, now_s)
        held = self.scheduler.held(positions, now_s - self._marked_s, now_s - self._moved_s)
        records["allowance"] = np.where(held, 0, UNLIMITED)[:, None]
        records["treatment"] = Treatment.DELIVER
        for rule in self.rules.values():
            rule.before_pass(now_s)
        self._engine(records)
        self.passes += 1
        unanswered = np.zeros(self._scenario.topology.ranks, np.bool_)
        for rule in self.rules.values():
            rule.after_pass(now_s)
            unanswered[queues.source[rule.unanswered()]] = True
        self._unanswered.note(unanswered, now_s)
        for opcode in records["flawed_opcode"][records["flaw"] == Flaw.NOT_IMPLEMENTED]:
            raise CannotStart(f"it does not implement this use of the mlx5 opcode {opcode:#04x}")

    def malformed(self) -> list[tuple[int, str]]:
        """For each queue pair that has stopped at a bad request: its sender, and a sentence."""
        indices = np.flatnonzero(self._queues.records["flaw"]).tolist()
        return [(int(self._queues.source[at]), self._describe_flaw(at)) for at in indices]

    def counters(self, now_s: float) -> Counters:
        queues, records = self._queues, self._queues.records
        ports = (
            PortCounters(
                rank=rank,
                sent_bytes=int(records["sent_bytes"][queues.source == rank].sum()),
                received_bytes=int(records["received_bytes"][queues.target == rank].sum()),
                unanswered=self._unanswered.longest(rank, now_s),
            )
            for rank in range(self._scenario.topology.ranks)
        )
        used = np.flatnonzero(records["posted"]).tolist()
        # The last one may have ended only just now, with no pass since.
        pauses = (*self._pauses, (self._passed_s, now_s))
        return Counters(
            ports=tuple(ports),
            queues=tuple(self._counters_of(index, now_s) for index in used),
            quiet_s=now_s - self._moved_s,
            pauses=tuple(Spell(seconds=end - start, ago_s=now_s - end) for start, end in pauses),
        )

    def _note_progress(self, positions: list[int], now_s: float) -> None:
        done = int(self._queues.records["done"].sum())
        has_marked = positions != self._positions
        if has_marked:
            self._marked_s = now_s
        if has_marked or done != self._done:
            self._moved_s = now_s
        self._blocked.note(self._queues.waiting & (not has_marked), now_s)
        if now_s - self._passed_s > _SHORTEST_PAUSE_S:
            self._pauses.append((self._passed_s, now_s))
        self._positions, self._done, self._passed_s = positions, done, now_s

    def _counters_of(self, index: int, now_s: float) -> QueueCounters:
        queues, record = self._queues, self._queues.records[index]
        return QueueCounters(
            source=int(queues.source[index]),
            target=int(queues.target[index]),
            qp=int(queues.qp[index]),
            waiting=int(record["posted"] - record["done"]),
            sent=int(record["sent"].sum()),
            received=int(record["received"]),
            sent_bytes=int(record["sent_bytes"]),
            altered=bool(record["sent_sum"] != record["received_sum"]),
            blocked=self._blocked.longest(index, now_s),
            malformed=self._describe_flaw(index) if record["flaw"] else None,
        )

    def _describe_flaw(self, index: int) -> str:
        queues, record = self._queues, self._queues.records[index]
        what = _FLAWS[Flaw(record["flaw"])].format(
            opcode=record["flawed_opcode"],
            size=record["flawed_bytes"],
            offset=record["flawed_address"],
            local=record["local_bytes"],
            remote=record["remote_bytes"],
            depth=record["depth"],
        )
        way = f"from rank {queues.source[index]} to rank {queues.target[index]}"
        return f"work request {record['done']} on queue pair {queues.qp[index]} {way} {what}"
