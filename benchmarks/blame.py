"""Scores blame on seeded, injected faults in a lab of four nodes, and on healthy runs.

These are faults that epstress injects itself, so the figures are not production figures.
Exits 1 unless no trial has a wrong culprit, 99% of those with one fault are exact, and every
healthy one is clean.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from typing import Any

import pyarrow.parquet as pq
from blame_trials import DEADLINE_S, SHAPES, TWO_FAULTS, Accusation, Trial, base, faulty, healthy

from stress.faults.actions.lab import lab_node
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

SCORES = ("exact", "unknown", "missed", "wrong", "void")


def accusations(result: dict[str, Any]) -> set[Accusation]:
    found: set[Accusation] = {("straggler", (rank,)) for rank in result["stragglers"]}
    found |= {("slow link", tuple(link)) for link in result["slow_links"]}
    culprit = result["culprit"]
    if culprit and culprit["kind"] != "unknown":
        kind = culprit["kind"]
        named = culprit["ranks" if kind == "rank" else "nodes"]
        each = [(one,) for one in named] if kind in ("rank", "node") else [tuple(named)]
        found |= {(kind, one) for one in each}
    return found


def score(trial: Trial, result: dict[str, Any]) -> str:
    """`missed`: the run was clean and named nobody. `void`: it did not run as it was meant to.

    Of two faults, either or both may be named. One can keep the other from firing, and a fault
    that never fired makes nobody guilty.
    """
    found = accusations(result)
    answers = zip(trial.answers, result["faults"], strict=True)
    guilty = {one for answer, fault in answers if fault["fired"] for one in answer}
    if found - guilty:
        return "wrong"
    if result["verdict"] == "inconclusive" or (trial.answers and not guilty):
        return "void"
    if found or (not guilty and result["outcome"] == "clean"):
        return "exact"
    return "unknown" if result["failure"] else "missed"


def overtime_s(result: dict[str, Any]) -> float:
    """From the fault to the run's end, probes and clean-up included, less the deadline."""
    rows = pq.read_table(f"{result['path']}/faults").to_pylist()
    fired_s = min(row["time_s"] for row in rows if row["event"] == "fired")
    return result["duration_s"] - fired_s - DEADLINE_S


def run_trials(trials: list[Trial], out: str) -> dict[str, Counter[str]]:
    scores: dict[str, Counter[str]] = defaultdict(Counter)
    overtimes_s = []
    options = Options(out=out, allow_commands=True)

    def run(scenario: dict[str, Any]) -> dict[str, Any]:
        parsed = parse_scenario(json.dumps(scenario), "trial")
        return run_scenario(parsed, options, cluster, Interrupt())

    def shape_of(trial: Trial) -> tuple[int, int]:
        return trial.scenario["topology"]["nodes"], trial.scenario["topology"]["ranks_per_node"]

    with Cluster() as cluster:
        warm = None
        for trial in sorted(trials, key=shape_of):
            if warm != shape_of(trial):
                # New agents import torch, which must not count against a trial's short deadline.
                run(base(shape_of(trial)))
            result = run(trial.scenario)
            killed = any(fault["kind"] == "kill_node" for fault in result["faults"])
            warm = None if killed else shape_of(trial)
            scored = score(trial, result)
            scores[trial.kind][scored] += 1
            stalled = result["failure"] and result["failure"]["kind"] == "stall"
            if scored == "exact" and stalled and len(trial.answers) == 1:
                overtimes_s.append(overtime_s(result))
            line = f"{trial.number:4} {trial.kind:36} {result['duration_s']:5.1f} s  {scored}"
            if scored != "exact":
                line += f": {sorted(accusations(result))}, {result['reason']}, {result['path']}"
            print(line, file=sys.stderr)
    if overtimes_s:
        middle_s, most_s = statistics.median(overtimes_s), max(overtimes_s)
        print(f"A stalled run ends {middle_s:.1f} s after its deadline (worst: {most_s:.1f} s).")
    return scores


def report(scores: dict[str, Counter[str]]) -> bool:
    def row(name: str, counts: Counter[str]) -> None:
        print(f"{name:36}{counts.total():8}", *(f"{counts[key]:8}" for key in SCORES), sep="")

    print(f"{'':36}", *(f"{key:>8}" for key in ("trials", *SCORES)), sep="")
    single, double, calm = Counter[str](), Counter[str](), Counter[str]()
    for kind, counts in sorted(scores.items(), key=lambda item: ("healthy" in item[0], item[0])):
        row(kind, counts)
        (calm if "healthy" in kind else double if TWO_FAULTS in kind else single).update(counts)
    row("all with one fault", single)
    row("all with two faults", double)
    row("all healthy trials", calm)
    print("These are injected faults on one machine, not production figures.")
    is_exact = single["exact"] >= 0.99 * single.total()
    return is_exact and not (single + double)["wrong"] and calm["exact"] == calm.total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=205, help="with faults (default: 205)")
    parser.add_argument("--healthy", type=int, default=104, help="with none (default: 104)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="only the kinds whose names hold this")
    parser.add_argument("--out", help="keep the runs in this folder")
    arguments = parser.parse_args()
    if lab_node() is None:
        lab = ["-m", "stress", "lab", "--nodes", str(max(nodes for nodes, _ in SHAPES))]
        os.execv(sys.executable, [sys.executable, *lab, "--", sys.executable, *sys.argv])
    trials = [faulty(arguments.seed, number) for number in range(arguments.trials)]
    trials += [healthy(arguments.seed, number) for number in range(arguments.healthy)]
    trials = [trial for trial in trials if arguments.only in trial.kind]
    if not trials:
        parser.error("no trial is left to run")
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if report(run_trials(trials, arguments.out or scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
