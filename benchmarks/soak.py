"""What a soak finds, what it costs, and how soon it goes on after a lethal fault.

python benchmarks/soak.py planted     # 5 minutes
python benchmarks/soak.py healthy     # 30 minutes
python benchmarks/soak.py recovery    # on an idle machine
python benchmarks/soak.py drift       # likewise
"""

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.running import ROOT, command

PLANTED = {
    ("wrong_result", "dispatch", "altered"),
    ("wrong_result", "dispatch", "stale"),
    ("wrong_result", "dispatch", "stale_map"),
    ("stall", "dispatch", None),
}
LETHAL = """
topology: {nodes: 2, ranks_per_node: 4}
model: {hidden: 256, layers: 2, num_experts: 32, num_topk: 4}
workload: {steps: 6, tokens_per_rank: 16}
soak:
  stall_deadline: 2s
  faults: {kill: 1, freeze: 1, hang: 1, skip: 1, corrupt: 1}
"""
SLOWING = """
backend: tests.campaign.soak.leaking:SlowsDown
model: {hidden: 256, num_experts: 32, num_topk: 4}
workload: {steps: 8, tokens_per_rank: 16}
"""
FLAT = 0.05


def start(out, *arguments):
    words = command("soak", *arguments, "--out", out, "--run-id", "soak")
    return subprocess.Popen(words, cwd=ROOT)


def read(folder):
    return json.loads((folder / "verdict.json").read_text())


def trials(out):
    return [read(folder) for folder in sorted((out / "soak" / "trials").iterdir())]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def planted(out):
    """The built-in campaign, with nothing changed but the back end."""
    backend = "backend=tests.campaign.planted:AllFour"
    start(out, "smoke", "--duration", "5m", "--set", backend).wait()
    findings = read(out / "soak")["findings"]
    found = {(one["kind"], one["phase"], one["mismatch"]) for one in findings}
    yield "planted bugs missed", len(PLANTED - found), 0
    yield "other findings", len(findings) - len(PLANTED & found), 0


def healthy(out):
    driver, began_s, samples = start(out, "smoke", "--duration", "30m"), time.monotonic(), []
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            samples.append(((time.monotonic() - began_s) / 60, memory(driver.pid)))
        time.sleep(5)
    result, runs = read(out / "soak"), trials(out)
    yield "findings", len(result["findings"]), 0
    yield "exit code", driver.returncode, 0
    for name in ("driver", "agents"):
        early, late = (
            statistics.median(held[name] for minute, held in samples if end - 1 < minute <= end)
            for end in (5, 30)
        )
        yield (
            f"{name}: {early:.1f} MB in minute 5, {late:.1f} in 30; growth",
            late / early - 1,
            FLAT,
        )
    bounds = [200e3 + (5e6 * run["ranks"] + 50e6) * run["duration_s"] / 3600 for run in runs]
    shares = (size(Path(run["path"])) / bound for run, bound in zip(runs, bounds, strict=True))
    yield "largest trial, as a share of its bound", max(shares), 1
    total = size(out / "soak")
    yield f"{total / 1e6:.1f} MB for {len(runs)} trials, as a share", total / sum(bounds), 1


def memory(pid):
    """Megabytes, measured from outside. Pages of files come and go, and would hide a leak."""
    driver = psutil.Process(pid)
    children = driver.children(recursive=True)
    agents = [one for one in children if "".join(one.cmdline()[:1]).startswith("ray::Agent")]
    infos = {"driver": [driver.memory_info()], "agents": [one.memory_info() for one in agents]}
    return {name: sum(one.rss - one.shared for one in held) / 1e6 for name, held in infos.items()}


def recovery(out):
    (campaign := out / "lethal.yaml").write_text(LETHAL)
    code = start(out, campaign, "--trials", "44").wait()
    yield "exit code", code, 0
    starts, first_steps = [], []
    for lethal, following in itertools.pairwise(trials(out)):
        if lethal["failure"]:
            began, next_began = (
                datetime.fromisoformat(run["started_at"]).timestamp() for run in (lethal, following)
            )
            starts.append(next_began - began - lethal["duration_s"])
            first_steps.append(starts[-1] + following["first_step_s"])
    yield f"until the next trial starts, slowest of {len(starts)} (s)", max(starts), 1.5
    yield "until its first step, median (s)", statistics.median(first_steps), 1.5
    yield "until its first step, slowest (s)", max(first_steps), 1.5


def drift(out):
    (campaign := out / "slowing.yaml").write_text(SLOWING)
    since = f"backend_options.since={time.time()}"
    start(out, campaign, "--trials", "300", "--set", since).wait()
    found = {one["signature"] for one in read(out / "soak")["findings"]}
    yield "findings missed or added", len(found ^ {"drift (latency)"}), 0


def main():
    measures = {measure.__name__: measure for measure in (planted, healthy, recovery, drift)}
    if len(sys.argv) != 2 or sys.argv[1] not in measures:
        sys.exit(__doc__)
    out, missed = Path(tempfile.mkdtemp(prefix="epstress-soak-")), False
    for name, value, limit in measures[sys.argv[1]](out):
        missed |= value > limit
        print(f"{name:60} {value:6.3g}  limit {limit:g}{'  MISSED' * (value > limit)}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
