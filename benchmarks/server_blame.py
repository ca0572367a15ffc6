"""Scores blame on a real vLLM: faults at random places, on one layout of the server.

`vllm` must be on PATH and $MODEL must name a model, as `make demo-server` sets them up. Run the
layout `two-nodes` as a job in `epstress lab --nodes 2`.
"""

import argparse
import sys
import tempfile
from collections import Counter
from random import Random

import yaml

from stress.history.results.run import RunResult
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import load_scenario, parse_scenario

SERVE = 'vllm serve "$MODEL" --enable-expert-parallel --data-parallel-size'
# Each layout's commands, its ranks, and the ranks of one DP group.
LAYOUTS = {
    "dp2": ([f"{SERVE} 2"], 2, 1),
    "dp4": ([f"{SERVE} 4"], 4, 1),
    "dp2-tp2": ([f"{SERVE} 2 --tensor-parallel-size 2"], 4, 2),
    "two-nodes": (load_scenario("vllm-cut-link").server.command, 2, 1),
}
SIGNALS, IN_A_RANK = ["freeze", "kill"], ["hang", "corrupt", "skip"]
FAILURES = {"kill": "process_died", "corrupt": "wrong_result"}
# A hang must be named within its deadline and this many seconds more.
ALLOWANCE_S = 2.0


def draw(kind: str, ranks: int, group: int, random: Random) -> tuple[dict, dict]:
    """The fault, and the keys of `workload.requests` that it needs."""
    rank, at_s = random.randrange(ranks), round(random.uniform(0.5, 2.5), 2)
    if kind == "partition":
        return {"kind": kind, "link": [0, 1], "at": at_s}, {}
    fault = {"kind": kind, "rank": rank, "at": at_s}
    phases = {"hang": ["sync", "dispatch", "combine", "dummy_batch"], "skip": ["dummy_batch"]}
    if kind in IN_A_RANK:
        fault["phase"] = random.choice(phases.get(kind, ["combine"]))
    is_idle = kind == "corrupt" or fault.get("phase") == "dummy_batch" or random.random() < 0.3
    others = [dp_rank for dp_rank in range(ranks // group) if dp_rank != rank // group]
    return fault, {"dp_ranks": others} if is_idle else {}


def score(fault: dict | None, result: RunResult) -> str:
    if fault is None:
        return "exact" if result.verdict == "pass" else "false alarm"
    if result.failure is None or result.culprit is None:
        return "missed"
    if result.culprit.kind == "unknown":
        return "unknown"
    named = result.culprit.nodes if result.culprit.kind == "link" else result.culprit.ranks
    wanted = ("link", fault["link"]) if "link" in fault else ("rank", [fault["rank"]])
    if (result.culprit.kind, named) != wanted:
        return "wrong"
    is_of_its_kind = result.failure.kind == FAILURES.get(fault["kind"], "stall")
    return "exact" if is_of_its_kind or fault["kind"] == "skip" else "other failure"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("--rounds", type=int, default=2, help="each has every kind of fault once")
    parser.add_argument("--no-plugin", action="store_true", help="only the faults that need none")
    parser.add_argument("--deadline", type=float, default=5.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="keep the runs in this folder")
    arguments = parser.parse_args()
    commands, ranks, group = LAYOUTS[arguments.layout]
    kinds = SIGNALS + IN_A_RANK * (not arguments.no_plugin) + ["partition"] * (len(commands) > 1)
    random = Random(f"{arguments.seed}/{arguments.layout}/{arguments.no_plugin}")
    order = [kind for _ in range(arguments.rounds) for kind in random.sample(kinds, len(kinds))]
    scores, slowest_s = Counter(), 0.0
    with tempfile.TemporaryDirectory() as scratch, Interrupt() as interrupt, Cluster() as cluster:
        options = Options(out=arguments.out or scratch, allow_commands=True, keeps_server=True)
        for kind in ["healthy", *order]:
            fault, pinned = (None, {}) if kind == "healthy" else draw(kind, ranks, group, random)
            requests = {"rate": 2, "prompt": {"kind": "uniform", "max": 128}, "output": 16}
            keys = {
                "name": kind,
                "seed": random.randrange(2**31),
                "server": {"engine": "vllm", "command": commands, "plugin": "hang" in kinds},
                "workload": {"duration": 5, "requests": requests | pinned},
                "deadlines": {"step": arguments.deadline, "linger": 0},
                "faults": [fault] if fault else [],
            }
            scenario = parse_scenario(yaml.safe_dump(keys), kind)
            result = RunResult.model_validate(run_scenario(scenario, options, cluster, interrupt))
            word, named_s = score(fault, result), result.server.named_after_s or 0.0
            scores[word] += word != "exact" or fault is not None
            if result.failure and result.failure.source == "watchdog":
                slowest_s = max(slowest_s, named_s - arguments.deadline)
            more = "" if word == "exact" else f": {result.reason}, {result.path}"
            print(f"{fault or kind}: named after {named_s:.1f} s, {word}{more}", flush=True)
            if interrupt.reason:
                return 3
    print(", ".join(f"{count} {word}" for word, count in scores.most_common()))
    print(f"The slowest hang was named {slowest_s:.2f} s after its deadline.")
    is_sound = not (scores["wrong"] or scores["missed"] or scores["false alarm"])
    return int(not (is_sound and scores["exact"] >= 0.9 * len(order) and slowest_s <= ALLOWANCE_S))


if __name__ == "__main__":
    sys.exit(main())
