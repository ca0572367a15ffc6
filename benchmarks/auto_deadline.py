"""`deadlines.step: auto`: how soon it names a hang, and whether a healthy soak raises an alarm.

python benchmarks/auto_deadline.py hangs [--count 20] [--seed 1]
python benchmarks/auto_deadline.py soak [--duration 30m] [--hogs N] [--seed 1]

Run `hangs` on an idle machine. `soak` makes the host busy with N processes that come and go.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import yaml

sys.path.insert(0, str(Path(__file__).parents[1]))
from stress.launch.cluster import Cluster
from tests.running import Runner, epstress

HANG_LIMIT_S = 1.0
LONG_PROMPTS = """
name: long-prompts
topology: {nodes: 2, ranks_per_node: 2}
model: {preset: deepseek-v3, hidden: 256, layers: 2, num_experts: 32, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload:
  steps: 300
  requests: {rate: 0.2, prompt: 32, output: 32}
  scheduler: {preset: sglang, prefill_chunk: 4096}
deadlines: {step: auto}
soak:
  vary:
    workload.scheduler.preset: [sglang, vllm]
    workload.scheduler.prefill_chunk: [512, 4096]
    workload.requests.prompt: [32, {kind: lognormal, median: 100, sigma: 1.5, max: 8000}]
    workload.routing: [uniform, hot_rank]
    workload.idle: [null, {every: 100, duration: 2s}]
    workload.rebalance: [null, {every: 80, mode: background}]
  faults: {none: 1, long_context: {weight: 2, tokens: {min: 4000, max: 16000}}}
"""


def hangs(folder, count, seed):
    draw, times, steps_ms = random.Random(seed), {"hang": [], "freeze": []}, []
    with Cluster("local") as cluster:
        run = Runner(cluster, folder)
        for index in range(count):
            kind, rank = ("hang", "freeze")[index % 2], draw.randrange(4)
            fault = {"kind": kind, "rank": rank, "step": draw.randrange(5, 200)}
            fault["phase"] = draw.choice(["dispatch", "experts", "combine"])
            short_steps = {"model": {"layers": 1}, "workload": {"steps": 200}}
            result = run(faults=[fault], deadlines={"step": "auto"}, **short_steps)
            if result.finding != ("stall", [rank]):
                sys.exit(f"{fault}: {result['reason']}")
            times[kind].append(result["failure"]["detected_after_s"])
            steps_ms.append(1e3 / result["speed"]["steps_per_s"])
    print(f"a step takes {statistics.median(steps_ms):.1f} ms; load {os.getloadavg()[0]:.1f}")
    for kind, seconds in times.items():
        median_s, slowest_s = statistics.median(seconds), max(seconds)
        print(f"{kind}: {len(seconds)} named, median {median_s:.2f} s, slowest {slowest_s:.2f} s")
    return max(map(max, times.values())) <= HANG_LIMIT_S


def hog(seed):
    """The hogs share a seed, so they all set in at once on a host that had been quiet."""
    draw, parent = random.Random(seed), os.getppid()
    while os.getppid() == parent:
        time.sleep(draw.uniform(1, 20))
        end = time.monotonic() + draw.uniform(0.5, 10)
        while time.monotonic() < end:
            bytearray(2**22)


@contextlib.contextmanager
def busy_host(hogs, seed):
    """Yields a list that gains the load average and the use of the cores, every 5 s."""
    processes = [multiprocessing.Process(target=hog, args=(seed,)) for _ in range(hogs)]
    for process in processes:
        process.start()
    loads, over = [], threading.Event()

    def sample():
        while not over.is_set():
            loads.append((os.getloadavg()[0], psutil.cpu_percent(5)))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield loads
    finally:
        over.set()
        for process in processes:
            process.kill()


def soak(folder, duration, hogs, seed):
    campaign = folder / "campaign.yaml"
    campaign.write_text(yaml.safe_dump({**yaml.safe_load(LONG_PROMPTS), "seed": seed}))
    with busy_host(hogs, seed) as loads:
        arguments = ("--duration", duration, "--out", folder, "--json")
        result = json.loads(epstress("soak", campaign, *arguments, timeout=None).stdout)
    files = Path(result["path"]).glob("trials/*/verdict.json")
    trials = [json.loads(path.read_text()) for path in files]
    alarms = [trial for trial in trials if trial["failure"]]
    averages, percents = zip(*loads, strict=True)
    print(f"{result['verdict']}: {result['reason']}, in {result['duration_s']:,.0f} s")
    print(f"steps: {sum(trial['steps_completed'] for trial in trials):,}; alarms: {len(alarms)}")
    print(f"most of a deadline used: {max(trial['deadline']['closest'] for trial in trials):.1%}")
    print(
        f"{os.cpu_count()} cores, {statistics.mean(percents):.0f}% busy; load average "
        f"{statistics.mean(averages):.1f}, at most {max(averages):.1f}"
    )
    return result["verdict"] == "pass" and not alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["hangs", "soak"])
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--duration", default="30m")
    parser.add_argument("--hogs", type=int, default=2 * os.cpu_count())
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if given.what == "hangs":
            met = hangs(folder, given.count, given.seed)
        else:
            met = soak(folder, given.duration, given.hogs, given.seed)
    sys.exit(not met)


if __name__ == "__main__":
    main()
