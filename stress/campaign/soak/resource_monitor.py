"""Watches a soak's nodes for leaks during and between trials, and notices a node that is lost."""

import gc
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stress.analysis.drift import Metric, TimeSeries, growth, trend_of
from stress.analysis.signature import Signature
from stress.analysis.wording import counted
from stress.campaign.soak.ledger import LOST_NODE, THE_DRIVER, THE_REFERENCE_TRIAL, Problem, Sample
from stress.history.results.run import RunResult
from stress.kinds import Outcome
from stress.launch.cluster import Cluster
from stress.machine.usage import NodeUsage, give_back_free_memory, usage_of
from stress.runner.interrupt import Interrupt
from stress.runner.run import Progress
from stress.scenario.campaign import Soak
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

SAMPLE_EVERY_S = 1.0
_ANSWER_S = 30.0
_LOOK_S = 0.1
# With more of a host's cores at other work, a call's time says nothing of the library.
_BUSY_SHARE = 0.15


class ResourceMonitor:
    def __init__(self, soak: Soak, cluster: Cluster, interrupt: Interrupt, driver: str) -> None:
        self._soak = soak
        self._cluster = cluster
        self._interrupt = interrupt
        self._driver = driver
        self._pending: dict[Any, int] = {}
        self._asked = (0.0, 0)
        self._within: defaultdict[tuple[Metric, int | str], TimeSeries] = defaultdict(TimeSeries)
        # As they were after the last trial.
        self._usage: dict[int, NodeUsage] = {}
        self._ticks: dict[tuple[Any, ...], tuple[int, int]] = {}
        self._was_quiet = False
        self._gpus: set[str] = set()
        self._told_of_files = False
        # The warnings of the last trial.
        self.warnings: list[str] = []

    def begin(self) -> None:
        self._pending, self._asked = {}, (0.0, 0)
        self._within.clear()
        self.warnings = []

    def during(self, progress: Progress) -> None:
        """Sample the ranks, since a leak in the library ends with them. This never blocks."""
        fleet = self._cluster.fleet
        if fleet is None or not progress.is_running:
            return
        for usage in fleet.collect(self._pending).values():
            for rank, held in usage.ranks.items():
                self._within[Metric.HOST_MEMORY, rank].add(progress.elapsed_s, held.memory_bytes)
                self._within[Metric.FILE_DESCRIPTORS, rank].add(
                    progress.elapsed_s, held.descriptors
                )
            for gpu, used in usage.gpu_bytes.items():
                self._within[Metric.GPU_MEMORY, gpu].add(progress.elapsed_s, used)
        asked_s, steps = self._asked
        if (
            progress.elapsed_s - asked_s >= SAMPLE_EVERY_S
            and progress.steps > steps
            and not self._pending
        ):
            self._asked = (progress.elapsed_s, progress.steps)
            self._pending = fleet.ask_usage(fleet.nodes)

    def after(
        self, scenario: Scenario, result: RunResult, gpus: Callable[[], set[str]]
    ) -> list[Problem]:
        """What the trial lost or left behind. `gpus` reads the UUIDs of the GPUs that it used."""
        fleet = self._cluster.fleet
        if fleet is None or not fleet.infos:
            return []
        self._gpus = gpus() if result.gpus else set()
        fired = (f for f, one in zip(scenario.faults, result.faults, strict=True) if one.fired)
        struck = {fault.stopped_node for fault in fired}
        nodes = [node for node in fleet.nodes if node not in struck]
        end_s = time.monotonic() + self._soak.grace
        while True:
            usage = self._ask(fleet, nodes)
            held = [one for node in usage for one in self._not_freed(fleet, node, usage[node])]
            if not held or len(usage) < len(nodes) or time.monotonic() > end_s:
                break
            time.sleep(_LOOK_S)
        self._note_shared_files(fleet, usage)
        self._usage = usage
        self._note_load(fleet)
        lost = [_lost(fleet, node) for node in nodes if node not in usage]
        fleet.reusable &= not lost
        is_clean = result.outcome == Outcome.CLEAN
        return [*lost, *held, *(self._leaks(scenario) if is_clean else ())]

    def samples(self, result: RunResult) -> list[Sample]:
        """Call this only after a reference trial, so that all samples are of the same state."""
        gc.collect()
        give_back_free_memory()
        fleet, own = self._cluster.fleet, usage_of(os.getpid())
        if fleet is None or own is None:
            return []
        owners = [(THE_DRIVER, self._driver, [own])]
        samples = []
        for node, usage in sorted(self._usage.items()):
            name = f"node {node} ({fleet.infos[node].host})"
            owners.append(
                (name, f"{self._driver}/{next(iter(usage.keepers), 0)}", [*usage.keepers.values()])
            )
            if used := [n for gpu, n in usage.gpu_bytes.items() if gpu in self._gpus]:
                samples.append(Sample(Metric.GPU_MEMORY, name, "", max(used)))
        for name, epoch, held in owners:
            memory, files = sum(u.memory_bytes for u in held), sum(u.descriptors for u in held)
            samples.append(Sample(Metric.HOST_MEMORY, name, epoch, memory))
            samples.append(Sample(Metric.FILE_DESCRIPTORS, name, epoch, files))
        speed, is_clean = result.speed, result.outcome == Outcome.CLEAN
        if speed and self._was_quiet and is_clean and not result.shared_gpus:
            round_us = round((speed.dispatch_us or 0) + (speed.combine_us or 0), 1)
            hosts = ",".join(info.host for info in fleet.infos)
            if round_us:
                samples.append(Sample(Metric.LATENCY, THE_REFERENCE_TRIAL, hosts, round_us))
        return samples

    def _ask(self, fleet: "Fleet", nodes: list[int]) -> dict[int, NodeUsage]:
        """Ask each node for its usage. Time in which the driver is frozen is not counted."""
        pending, answers, waited_s = fleet.ask_usage(nodes), dict[int, NodeUsage](), 0.0
        while pending and waited_s < _ANSWER_S:
            began_s = time.monotonic()
            answers |= fleet.collect(pending, wait=True)
            waited_s += min(time.monotonic() - began_s, 5 * _LOOK_S)
            # A signal to the whole job also ends agents, which is nothing against their hosts.
            self._interrupt.check()
        return answers

    def _not_freed(self, fleet: "Fleet", node: int, usage: NodeUsage) -> list[Problem]:
        before, host, left = self._usage.get(node), fleet.infos[node].host, []
        if undead := sorted(set(usage.undead) - set(before.undead if before else ())):
            left.append(("process", f"the ranks with process ids {undead} outlived SIGKILL"))
        for gpu in sorted(self._gpus & usage.gpu_bytes.keys()):
            level = before.gpu_bytes.get(gpu) if before else None
            if (
                level is not None
                and (more := usage.gpu_bytes[gpu] - level) > self._soak.drift.gpu_memory
            ):
                amount = Metric.GPU_MEMORY.spelled(more)
                left.append(
                    (Metric.GPU_MEMORY, f"{gpu} has {amount} more in use than before the trial")
                )
        return [
            Problem(
                signature=f"not_freed ({what})",
                kind="not_freed",
                message=f"{host}: {message}",
                hosts=(host,),
            )
            for what, message in left
        ]

    def _note_shared_files(self, fleet: "Fleet", usage: dict[int, NodeUsage]) -> None:
        """New files in /dev/shm are only a warning, since any process may have made them."""
        for node in sorted(usage.keys() & self._usage.keys()):
            new = sorted(usage[node].shared_files - self._usage[node].shared_files)
            if new and not self._told_of_files:
                self._told_of_files = True
                where = f"/dev/shm of {fleet.infos[node].host}"
                self.warnings.append(
                    f"{where} has {counted(len(new), 'file')} more than before, such as {new[0]}"
                )

    def _leaks(self, scenario: Scenario) -> list[Problem]:
        leaks = {}
        for (metric, owner), series in self._within.items():
            is_a_gpu = metric is Metric.GPU_MEMORY
            if may_grow(scenario, metric) or (is_a_gpu and owner not in self._gpus):
                continue
            trend = trend_of(series, metric, getattr(self._soak.drift, metric.value))
            if trend is not None and trend.drifted:
                message = growth(metric, str(owner) if is_a_gpu else f"rank {owner}", trend)
                signature = f"drift ({metric}) within a trial"
                leaks[metric] = Problem(signature=signature, kind="drift", message=message)
        return list(leaks.values())

    def _note_load(self, fleet: "Fleet") -> None:
        """Whether anything but the soak has used the hosts' cores since the trial before."""
        ours, own = Counter[str](), usage_of(os.getpid())
        ours[Path("/proc/sys/kernel/random/boot_id").read_text().strip()] = (
            own.cpu_ticks if own else 0
        )
        for node, usage in self._usage.items():
            ours[fleet.infos[node].boot_id] += sum(one.cpu_ticks for one in usage.keepers.values())
        ticks = {}
        for node, usage in self._usage.items():
            (busy, total), boot_id = usage.host_ticks, fleet.infos[node].boot_id
            ticks[(boot_id, *usage.keepers)] = (busy - ours[boot_id], total)
        before, self._ticks = self._ticks, ticks
        self._was_quiet = ticks.keys() == before.keys() and all(
            others - before[key][0] <= _BUSY_SHARE * (total - before[key][1])
            for key, (others, total) in ticks.items()
        )


def may_grow(scenario: Scenario, metric: Metric) -> bool:
    """An allocator's cache grows with each new size of batch, and on a GPU of what arrives."""
    if metric is Metric.FILE_DESCRIPTORS:
        return False
    if scenario.workload.requests or any(one.fills_gpu_memory for one in scenario.faults):
        return True
    has_fixed_sizes = scenario.workload.cuda_graph or scenario.backend_info.has_fixed_shapes
    return metric is Metric.GPU_MEMORY and not has_fixed_sizes


def _lost(fleet: "Fleet", node: int) -> Problem:
    host = fleet.infos[node].host
    why = fleet.lost.get(node, f"its agent did not answer for {_ANSWER_S:g} s")
    return Problem.of(Signature(LOST_NODE), f"node {node} ({host}) was lost: {why}", hosts=(host,))
