"""How fast a run starts, notices and ends, and what 64 ranks cost. Run it on an idle machine.

python benchmarks/lifecycle.py [--only kills] [--kills 200] [--seed 1]
"""

import argparse
import contextlib
import functools
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))
from stress.launch.cluster import Cluster
from stress.machine.processes import adopt_orphans
from tests.runner.driver import Driver, wait_until
from tests.running import ROOT, Runner, command, scenario_file

EIGHT = {"nodes": 2, "ranks_per_node": 4}
ENDLESS = {"steps": None, "duration": "1h"}
DEADLINE_S = 2
CLEAN_AFTER_S = 5


def running(folder, topology):
    folder = Path(tempfile.mkdtemp(dir=folder))
    driver = Driver(scenario_file(folder, topology=topology, workload=ENDLESS), folder)
    driver.await_steps()
    return driver


def endings(folder):
    first_steps = []
    for number, limit_s in ((signal.SIGINT, 3), (signal.SIGTERM, 3), (signal.SIGKILL, 5)):
        driver = running(folder, EIGHT)
        time.sleep(3)
        verdict, sent_s, sent_at = driver.verdict(), time.monotonic(), time.time()
        driver.process.send_signal(number)
        driver.process.wait()
        wait_until(lambda driver=driver: not driver.survivors(), "every process to end")
        yield f"{number.name} until no process is left (s)", time.monotonic() - sent_s, limit_s
        first_steps.append(verdict["first_step_s"] - verdict["ray_up_s"])
    began_at = pq.read_table(driver.folder / "runs")["started_at"][0].as_py().timestamp()
    last_s = pc.max(pq.read_table(driver.folder / "phases")["exit_s"]).as_py()
    yield "history lost to SIGKILL (s)", sent_at - began_at - last_s, 2
    yield "first step after Ray is up, 2 x 4 ranks, median (s)", statistics.median(first_steps), 4


def memory(folder):
    for nodes, ranks_per_node in ((8, 8), (2, 32)):
        driver = running(folder, {"nodes": nodes, "ranks_per_node": ranks_per_node})
        try:
            everyone = [psutil.Process(driver.process.pid), *driver.survivors()]
            total = sum(process.memory_full_info().pss for process in everyone)
        finally:
            driver.end()
        yield f"PSS of driver, Ray and {nodes} x {ranks_per_node} ranks (GB)", total / 1e9, 3


def detection(folder):
    with Cluster("local") as cluster:
        run = Runner(cluster, folder)
        for kind, limit_s in (("kill", 0.5), ("freeze", DEADLINE_S + 1), ("hang", DEADLINE_S + 1)):
            times = []
            for rank in range(8):
                faults = [{"kind": kind, "rank": rank, "step": 3}]
                result = run(topology=EIGHT, faults=faults, deadlines={"step": DEADLINE_S})
                if result["culprit"]["ranks"] != [rank]:
                    sys.exit(f"{kind} of rank {rank}: {result['reason']}")
                times.append(result["failure"]["detected_after_s"])
            yield f"{kind} noticed, slowest of 8 ranks (s)", max(times), limit_s


def kills(folder, count, seed):
    """Every other kill comes while Ray starts. The rest come between then and the run's end."""
    # Whatever a killed driver leaves then becomes a child of this process, however it detached.
    adopt_orphans()
    scenario = scenario_file(Path(folder), workload={"steps": 50})
    rng, dirty, slowest_s, landed = random.Random(seed), 0, 0.0, {True: 0, False: 0}
    # The first run fills the caches, and the second shows how long each stretch takes.
    for _ in range(2):
        with Victim(scenario, folder) as victim:
            stretches_s = {True: victim.until(victim.ray_is_up), False: victim.until(victim.ended)}
    while sum(landed.values()) < count:
        early = landed[True] <= landed[False]
        with Victim(scenario, folder) as victim:
            if not early:
                victim.until(victim.ray_is_up)
            time.sleep(rng.uniform(0, stretches_s[early]))
            # A kill that would miss its stretch is drawn again.
            if victim.ended() or (early and victim.ray_is_up()):
                continue
            victim.process.kill()
            victim.process.wait()
            landed[early] += 1
            clean_s = victim.until(lambda: not victim.leftovers(), CLEAN_AFTER_S)
            slowest_s = max(slowest_s, clean_s)
            if left := victim.leftovers():
                dirty += 1
                print(f"kill {sum(landed.values())} left {left}", file=sys.stderr, flush=True)
    yield f"of {count} kills, {landed[True]} in Ray's start: left anything", dirty, 0
    yield "slowest of those until nothing is left (s)", slowest_s, CLEAN_AFTER_S


class Victim:
    """A driver with a temporary folder of its own. It is entered once it has begun to start Ray."""

    def __init__(self, scenario, folder):
        # Ray's folder goes elsewhere if this path is long.
        self.temp = Path(tempfile.mkdtemp(prefix="k", dir="/tmp"))
        self.out = Path(tempfile.mkdtemp(dir=folder))
        self.others = set(psutil.Process().children(recursive=True))
        self.process = subprocess.Popen(
            command("run", scenario, "--out", self.out, "--run-id", "r"),
            cwd=ROOT,
            env={**os.environ, "TMPDIR": str(self.temp)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def __enter__(self):
        self.until(lambda: (self.out / "r/verdict.json").exists() or self.ended())
        if self.ended():
            sys.exit(f"the driver ended at once, with code {self.process.returncode}")
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self.until(lambda: not self.leftovers(), CLEAN_AFTER_S)
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(self.family(), CLEAN_AFTER_S)
        for path in (self.temp, self.out):
            shutil.rmtree(path)

    def ray_is_up(self):
        """Whether Ray has begun its first agent. The verdict would say so a second late."""
        return any(self.temp.glob("eps*/session_latest/logs/python-core-worker-*"))

    def ended(self):
        return self.process.poll() is not None

    def until(self, condition, limit_s=120):
        began_s = time.monotonic()
        while not condition() and time.monotonic() - began_s < limit_s:
            time.sleep(0.02)
        return time.monotonic() - began_s

    def family(self):
        return set(psutil.Process().children(recursive=True)) - self.others

    def leftovers(self):
        names = []
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    names.append(process.name())
        return [*names, *map(str, self.temp.iterdir())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("endings", "memory", "detection", "kills"))
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    measures = {"endings": endings, "memory": memory, "detection": detection}
    measures["kills"] = functools.partial(kills, count=options.kills, seed=options.seed)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for measure in [measures[options.only]] if options.only else measures.values():
            for name, value, limit in measure(folder):
                missed |= value > limit
                print(
                    f"{name:55} {value:6.2f}  limit {limit:g}{'  MISSED' * (value > limit)}",
                    flush=True,
                )
    sys.exit(missed)


if __name__ == "__main__":
    main()
