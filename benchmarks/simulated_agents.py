"""Agents with no ranks, which say as much, and as often, as those of eight busy GPUs each.

They all live in one Ray actor. So every call and every report still goes through Ray.
"""

import asyncio
import functools
import time
from types import SimpleNamespace

import numpy as np
import ray

from stress import __version__
from stress.history.records import PhaseRow
from stress.kinds import Phase
from stress.launch.agent import POLL_S
from stress.launch.cluster import Cluster
from stress.launch.fleet import Fleet
from stress.launch.placement import Placement
from stress.machine import monitor
from stress.machine.counters import COUNTERS, NicSample
from stress.markers import position as at
from stress.markers.position import Point, Stage
from stress.markers.status import RankStatus
from stress.targets.reports import NodeInfo, NodeReport, RankReport
from stress.targets.synthetic.ledger import TrafficLedger
from stress.targets.synthetic.timeline import DETAILED_SPANS, WINDOW_NS

STEPS_PER_S = 100
PHASES = (Phase.DISPATCH, Phase.EXPERTS, Phase.COMBINE, Phase.GRAPH_REPLAY)
FACTS = {
    "versions": {"python": "3.12.3", "torch": "2.11.0", "deep_ep": "2.1.0"},
    "env": {f"VARIABLE_{number}": "a value of some length" for number in range(100)},
}
NICS = [f"mlx5_{number}" for number in range(8)]


class Rank:
    def __init__(self, rank, ranks):
        self.rank, self.summarised_s = rank, 0.0
        self.facts = {**FACTS, "gpu_uuid": f"GPU-{rank}", "pid": 1000 + rank}
        self.totals = np.zeros(ranks, np.int64)
        names = ("rows", "dispatch_wait_cycles", "combine_wait_cycles")
        self.ledger = TrafficLedger(dict.fromkeys(names, self.totals))

    def report(self, now_s, step, idle_s, frozen):
        point = Point.REPLAY_ENTER if frozen else Point.DISPATCH_ENTER
        position = at.pack(Stage.STEPS, step, 0, point)
        status = RankStatus(
            self.rank,
            position=position,
            idle_s=idle_s,
            process_state="T" if frozen else "R",
            started_steps=step + 1,
            steps=step,
            checked_batches=step,
        )
        self.totals.fill(step)
        facts, self.facts = self.facts, {}
        return RankReport(
            status=status,
            rows=[] if idle_s else self.summaries(now_s, step),
            arrivals=self.ledger.take(now_s, False),
            facts=facts,
            recent=np.full((DETAILED_SPANS, 4), [position, int(now_s * 1e9), -1, -1]),
        )

    def summaries(self, now_s, step):
        if now_s - self.summarised_s < WINDOW_NS / 1e9:
            return []
        window = {"enter_s": self.summarised_s, "exit_s": now_s, "first_step": step, "step": step}
        times = dict.fromkeys(("duration_s", "p50_s", "p99_s", "max_s"), now_s % 1e-3)
        self.summarised_s = now_s
        alike = {"rank": self.rank, "detail": "summary", "count": 50, "clock": "device"}
        return [PhaseRow(phase=phase, **alike, **window, **times) for phase in PHASES]


@ray.remote(num_cpus=0)
class Agents:
    def __init__(self, freeze_after_s, frozen_rank):
        self.freeze_after_s, self.frozen_rank = freeze_after_s, frozen_rank
        self.ranks, self.answered_s, self.waits_s = {}, {}, []
        self.began_s = None

    async def describe(self, node, loopback):
        places = {"address": "127.0.0.1", "interface": "lo", "visible_gpus": None}
        return NodeInfo(version=__version__, host=f"host{node}", boot_id=str(node), **places)

    async def execute(self, node, function):
        counters = dict.fromkeys(COUNTERS, int(time.monotonic()))
        reading = monitor.Reading([NicSample(nic, "rdma", counters, {}) for nic in NICS], [])
        return (monitor.Site(None, {}, None, ()), reading) if function is monitor.begin else reading

    async def prepare(self, node, kind, launch):
        pass

    async def ask(self, node, method, address):
        return 0

    async def clock_ns(self, node):
        return time.monotonic_ns()

    async def start(self, node, _, job, origin_ns):
        topology = job.scenario.topology
        self.ranks[node] = [Rank(rank, topology.ranks) for rank in topology.ranks_of(node)]
        self.origin_s, self.began_s = origin_ns / 1e9, time.monotonic()

    async def poll(self, node):
        if node in self.answered_s:
            self.waits_s.append(time.monotonic() - self.answered_s[node])
        await asyncio.sleep(POLL_S)
        report = self.report(node)
        self.answered_s[node] = time.monotonic()
        return report

    async def stop(self, node, dump_stacks, timeout_s):
        return self.report(node)

    async def waits(self):
        """How long each agent waited, after an answer, for the driver's next question."""
        return self.waits_s

    def report(self, node):
        now_s, ran_s = time.monotonic() - self.origin_s, time.monotonic() - self.began_s
        step = int(min(ran_s, self.freeze_after_s) * STEPS_PER_S)
        idle_s = max(0.0, ran_s - self.freeze_after_s)
        parts = [
            one.report(now_s, step, idle_s, idle_s > 0 and one.rank == self.frozen_rank)
            for one in self.ranks[node]
        ]
        return NodeReport(node=node, time_s=now_s, ranks=parts)


class Handle:
    """Stands for the actor of one node."""

    def __init__(self, agents, node):
        self._agents, self._node = agents, node

    def __getattr__(self, name):
        method = getattr(self._agents, name)
        return SimpleNamespace(remote=functools.partial(method.remote, self._node))


class SimulatedCluster(Cluster):
    agents = None

    def fleet_for(self, scenario, check):
        handles = [Handle(self.agents, node) for node in range(scenario.topology.nodes)]
        return Fleet(Placement(handles), lambda scenario: None)
