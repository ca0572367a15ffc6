"""What the soak makes of its agents' readings, on made-up ones."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stress.campaign.soak.resource_monitor import ResourceMonitor
from stress.machine.usage import NodeUsage, Usage, node_usage
from stress.runner.interrupt import Interrupt
from stress.scenario.campaign import Soak
from tests.campaign.made_up import run_result
from tests.running import scenario

GIB = 2**30
CLEAN = run_result(us=50.0, gpus=1)


class OneNode:
    """Gives each of its readings once, and then the last one for ever."""

    nodes, reusable = range(1), True
    infos = (SimpleNamespace(host="a", boot_id="another host"),)

    def __init__(self, readings):
        self.readings = list(readings)

    def ask_usage(self, nodes):
        return {"call": 0}

    def collect(self, pending, wait=False):
        pending.clear()
        return {0: self.readings.pop(0) if len(self.readings) > 1 else self.readings[0]}


def reading(ours=GIB, others=GIB, undead=(), own_ticks=0, host_ticks=(0, 0)):
    keepers, gpus = {1: Usage(GIB, 10, own_ticks)}, {"GPU-ours": ours, "GPU-others": others}
    return NodeUsage(
        keepers=keepers, ranks={}, undead=undead, gpu_bytes=gpus, host_ticks=host_ticks
    )


def after_a_second_trial(*readings, grace_s=0.01):
    cluster = SimpleNamespace(fleet=OneNode([reading(), *readings]))
    monitor = ResourceMonitor(Soak(grace=grace_s), cluster, Interrupt(), "driver")
    assert monitor.after(scenario(), CLEAN, lambda: {"GPU-ours"}) == []
    return monitor, [
        one.signature for one in monitor.after(scenario(), CLEAN, lambda: {"GPU-ours"})
    ]


@pytest.mark.parametrize(
    ("left", "found"),
    [
        (reading(ours=2 * GIB), ["not_freed (gpu_memory)"]),
        (reading(undead=(7,)), ["not_freed (process)"]),
        (reading(others=50 * GIB), []),
    ],
)
def test_what_a_trial_leaves_is_a_finding_once(left, found):
    monitor, signatures = after_a_second_trial(left)
    assert signatures == found
    assert monitor.after(scenario(), CLEAN, lambda: {"GPU-ours"}) == []


def test_a_file_that_is_left_in_shared_memory_is_a_warning():
    monitor, found = after_a_second_trial(replace(reading(), shared_files=frozenset(["nccl-x"])))
    assert found == []
    assert monitor.warnings == ["/dev/shm of a has 1 file more than before, such as nccl-x"]


def test_memory_that_is_freed_within_the_grace_is_no_finding():
    assert after_a_second_trial(reading(ours=9 * GIB), reading(), grace_s=60)[1] == []


@pytest.mark.parametrize(("own_ticks", "latencies"), [(90, [100.0]), (50, [])])
def test_latency_is_sampled_only_if_the_soak_had_the_host_to_itself(own_ticks, latencies):
    monitor, _ = after_a_second_trial(reading(own_ticks=own_ticks, host_ticks=(100, 100)))
    assert [one.value for one in monitor.samples(CLEAN) if one.metric == "latency"] == latencies


def test_a_process_is_read_as_it_is():
    before = node_usage(None, {}, ()).keepers[os.getpid()]
    held, files = b"x" * 2**26, [os.dup(0) for _ in range(50)]
    after = node_usage(None, {}, ()).keepers[os.getpid()]
    for file in files:
        os.close(file)
    assert after.memory_bytes - before.memory_bytes > len(held) / 2
    assert after.descriptors - before.descriptors > len(files) / 2
