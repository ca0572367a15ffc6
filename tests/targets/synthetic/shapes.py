"""Small scenarios with requests."""

from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import load_scenario
from tests.running import Result, merged, scenario

TINY = {"heads": 4, "q_rank": 24, "kv_rank": 16, "nope_dim": 8, "rope_dim": 4, "v_dim": 12}
TINY |= {"kv_heads": 2, "head_dim": 8, "intermediate": 16}
REQUESTS = {
    "rate": 1.5,
    "prompt": {"kind": "uniform", "max": 70},
    "output": {"kind": "uniform", "max": 5},
}


def serving(**changes):
    workload = {"tokens_per_rank": None, "steps": 12, "requests": REQUESTS}
    workload["scheduler"] = {"prefill_chunk": 32, "max_num_seqs": 4, "kv_chunk": 16}
    return merged({"model": TINY, "workload": workload}, changes)


def planned(**changes):
    return scenario(**serving(**changes))


def only_requests(requests, **scheduler):
    """Nothing but these requests, on a scheduler with its preset's defaults."""
    workload = {"tokens_per_rank": None, "requests": requests, "scheduler": scheduler}
    return {"model": TINY, "workload": workload}


def run_builtin(cluster, out, name, *overrides):
    made = load_scenario(name, overrides)
    return Result(run_scenario(made, Options(out=str(out)), cluster, Interrupt()))
