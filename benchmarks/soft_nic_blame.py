"""Scores blame and triage on RDMA faults at random places, with DeepEP's kernels on the soft NIC.

It needs a GPU and DeepEP 2. Each trial waits for DeepEP's own timeout, so a build with a short one
saves hours. Exits 1 if anybody innocent is named, or under 90% are exact with the queue counters.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import click

from stress import api
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

SCORES = ("exact", "partly", "unknown", "wrong")
JUDGES = ("with queue counters", "as on a real cluster", "triage of the logs")
# Each gets a fifth of the faults, in this order, since another number of nodes starts new agents.
SHAPES = (
    {"backend": "deepep", "topology": {"nodes": 2, "ranks_per_node": 8}},
    {"backend": "deepep", "topology": {"nodes": 2, "ranks_per_node": 8}},
    {"backend": "deepep-ll", "topology": {"nodes": 2, "ranks_per_node": 2}},
    {
        "backend": "deepep-v2",
        "topology": {"nodes": 2, "ranks_per_node": 2},
        "backend_options": {"num_gpu_timeout_secs": 3},
    },
    {"backend": "deepep-ll", "topology": {"nodes": 4, "ranks_per_node": 2}},
)
KINDS = {"rdma_drop": 4, "rdma_stall": 3, "rdma_corrupt": 2, "partition": 1}


def draw(shape, random, deadline_s):
    data = {
        **shape,
        "seed": random.randrange(2**31),
        "topology": {**shape["topology"], "rdma": "soft"},
        "model": {"hidden": 2048, "layers": 1, "num_experts": 32, "num_topk": 8},
        "workload": {"steps": 3, "tokens_per_rank": 64},
        "deadlines": {"step": deadline_s, "linger": 0},
    }
    healthy = parse_scenario(json.dumps(data), "trial")
    source = random.randrange(healthy.topology.ranks)
    target = random.choice(healthy.rdma_peers(source))
    (kind,) = random.choices(list(KINDS), list(KINDS.values()))
    fault = {
        "kind": kind,
        "step": random.randrange(2),
        "phase": random.choice(("dispatch", "combine")),
    }
    if kind == "partition":
        fault["link"] = [healthy.topology.node_of(rank) for rank in (source, target)]
    else:
        fault |= {"from_rank": source, "to_rank": target, "after": random.randrange(6)}
        fault["op"] = "write" if kind == "rdma_corrupt" else random.choice(("write", "atomic"))
        if kind == "rdma_stall":
            fault["count"] = random.choice((1, None))
    return parse_scenario(json.dumps({**data, "faults": [fault]}), "trial")


def ends_of(scenario):
    """The nodes at the fault's two ends, and the ranks if it lies between two."""
    fault = scenario.faults[0]
    if fault.kind == "partition":
        return sorted(fault.link), None
    ranks = sorted((fault.from_rank, fault.to_rank))
    return sorted(map(scenario.topology.node_of, ranks)), ranks


def score_culprit(scenario, culprit):
    """`partly` is the right link, with more ranks than the two at its ends."""
    nodes, ranks = ends_of(scenario)
    if culprit["kind"] == "unknown":
        return "unknown"
    if (culprit["kind"], culprit["nodes"]) != ("link", nodes):
        return "wrong"
    if ranks in (None, culprit["ranks"]):
        return "exact"
    return "partly" if set(ranks) < set(culprit["ranks"]) else "wrong"


def score_suspects(scenario, suspects):
    """Triage lists suspects, and cannot tell a rank from its path: each must touch the fault."""
    nodes, ranks = ends_of(scenario)
    ends = set(ranks or (rank for node in nodes for rank in scenario.topology.ranks_of(node)))
    if not suspects:
        return "unknown"
    if not all(ends & set(suspect.ranks) for suspect in suspects):
        return "wrong"
    return "exact" if all(set(suspect.ranks) <= ends for suspect in suspects) else "partly"


def judge(scenario, result):
    """None if the fault did no harm. A run that could not tell what happened counts as unknown."""
    if result["outcome"] == "not_started":
        sys.exit(result["reason"])
    if result["failure"] is None:
        return None if result["outcome"] == "clean" else ("unknown",) * len(JUDGES)
    suspects = api.triage(*sorted(Path(result["path"], "logs").iterdir())).suspects
    return (
        score_culprit(scenario, result["culprit"]),
        score_culprit(scenario, result["soft_nic"]["culprit_without_queues"]),
        score_suspects(scenario, suspects),
    )


def report(scores, harmless):
    print(f"{'':24}", *(f"{name:>9}" for name in SCORES), sep="")
    for name, counts in zip(JUDGES, scores, strict=True):
        print(f"{name:24}", *(f"{counts[key]:9}" for key in SCORES), sep="")
    print(f"{scores[0].total()} faults ended their run. {harmless} did no harm or never fired.")
    return scores[0]["exact"] >= 0.9 * scores[0].total() and not any(one["wrong"] for one in scores)


@click.command(help=__doc__)
@click.option("--faults", default=30, help="How many must end their run.", show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--deadline", default=150, help="Seconds, above DeepEP's timeout.", show_default=True)
@click.option("--out", help="Keep the runs in this folder.")
def main(faults, seed, deadline, out):
    scores, harmless = [Counter() for _ in JUDGES], 0
    with tempfile.TemporaryDirectory() as scratch, Cluster("local") as cluster:
        while scores[0].total() < faults:
            number = scores[0].total() + harmless
            shape = SHAPES[scores[0].total() * len(SHAPES) // faults]
            scenario = draw(shape, Random(f"{seed}/{number}"), deadline)
            result = run_scenario(scenario, Options(out=out or scratch), cluster, Interrupt())
            scored = judge(scenario, result) or ()
            harmless += not scored
            for counts, score in zip(scores, scored, strict=False):
                counts[score] += 1
            what = f"{scenario.backend} {scenario.faults[0].kind}"
            print(f"{number:3} {what:24} {result['duration_s']:4.0f} s", *scored, result["reason"])
    sys.exit(not report(scores, harmless))


if __name__ == "__main__":
    main()
