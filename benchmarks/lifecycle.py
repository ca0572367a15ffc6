"""How fast a run starts, notices and ends, and what 64 ranks cost. Run it on an idle machine.

python benchmarks/lifecycle.py
"""

import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))
from stress.launch.cluster import Cluster
from tests.running import Runner, scenario_file
from tests.runs.driver import Driver, wait_until

EIGHT = {"nodes": 2, "ranks_per_node": 4}
ENDLESS = {"steps": None, "duration": "1h"}
DEADLINE_S = 2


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


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for measure in (endings, memory, detection):
            for name, value, limit in measure(folder):
                missed |= value > limit
                print(
                    f"{name:55} {value:6.2f}  limit {limit:g}{'  MISSED' * (value > limit)}",
                    flush=True,
                )
    sys.exit(missed)


if __name__ == "__main__":
    main()
