"""`shrink` and `sweep` on the planted bugs of tests/campaign/planted.py.

python benchmarks/hunt.py                      # from large scenarios with faults
python benchmarks/hunt.py --soak results/SOAK  # from the findings of a soak on AllThree
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import click
from rich.console import Console

from stress.campaign.series import Session
from stress.campaign.shrink.campaign import Budget, Failed, shrink
from stress.campaign.sweep.arms import arms_of
from stress.campaign.sweep.campaign import sweep
from stress.history.reader import Folder
from stress.launch.cluster import Cluster
from stress.report.terminal.shrink import print_shrink
from stress.report.terminal.sweep import print_sweep
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

MOST = {"ranks": 2, "steps": 3, "faults": 0}
# With requests each bug shows only in a late step, after the faults have fired.
LARGE = """
backend: tests.campaign.planted:%s
topology: {nodes: 2, ranks_per_node: 4}
model: {hidden: 512, layers: 4, num_experts: 64, num_topk: 4, dtype: fp8}
workload:
  steps: 200
  routing: zipf
  requests: %s
  scheduler: %s
  compute: {attention: none, gemm: none}
deadlines: {step: 3s, warmup: 3s}
faults:
  - {kind: delay, rank: 1, step: 1, duration: 20ms, until_step: 4}
  - {kind: freeze, rank: 6, step: 3, layer: 2, duration: 200ms}
  - {kind: hang, rank: 3, step: 5, phase: combine, duration: 100ms}
  - {kind: kill, rank: 2, step: 150}
"""
SCENARIOS = {
    "altered": LARGE
    % (
        "AltersAtCapacity",
        "{burst: {size: 8, every: 4}, prompt: {kind: lognormal, median: 30}, output: 40}",
        "{prefill_chunk: 256, max_num_seqs: 32, padding: sum}",
    ),
    "hang": LARGE
    % (
        "HangsWhenEmpty",
        "{burst: {size: 16}, prompt: 24, output: {kind: uniform, min: 12, max: 60}}",
        "{prefill_chunk: 128, max_num_seqs: 32, padding: sum, idle_batch: empty}",
    ),
}
SWITCHED = """
backend: tests.campaign.planted:StaleWithReuse
backend_options: {one_in: 50}
model: {hidden: 128, layers: 2, num_experts: 16, num_topk: 4}
workload: {steps: 25, tokens_per_rank: 8}
"""
SWITCH = "backend_options.reuse_buffers"
VARIED = ["backend_options.num_qps=10,20", f"{SWITCH}=false,true", "model.dtype=bf16,fp8"]


def shrinks(run, session):
    failed = Failed.read(run)
    result = shrink(failed, Budget(duration_s=300), session)
    print_shrink(result, Console())
    print(f"from {result.before} in {result.trials} runs, {result.duration_s:.0f} s\n")
    is_small = all(getattr(result.after, key) <= most for key, most in MOST.items())
    return result.verdict == "pass" and is_small


def shrinks_large(name, session):
    scenario = parse_scenario(SCENARIOS[name], name)
    result = run_scenario(scenario, session.options, session.cluster, session.interrupt)
    fired = sum(fault["fired"] for fault in result["faults"])
    print(f"{name}: {result['reason']}, in step {result['failure']['step']}, {fired} faults fired")
    return fired > 0 and shrinks(result["path"], session)


def finds_the_switch(session):
    path = Path(session.options.out) / "switched.yaml"
    path.write_text(SWITCHED)
    result = sweep(arms_of(str(path), [], VARIED), 6, session)
    print_sweep(result, Console())
    return result.causes == [SWITCH]


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([*SCENARIOS, "sweep"]))
@click.option("--soak", metavar="RUN")
def main(parts, soak):
    with tempfile.TemporaryDirectory() as out, Cluster("local") as cluster:
        session = Session(Options(out=out), cluster, Interrupt(), partial(print, flush=True))
        if soak is not None:
            findings = Folder.open(soak).verdict["findings"]
            steady = [f for f in findings if f["kind"] == "stall" or f["mismatch"] == "altered"]
            met = [len(steady) == 2]
            met += [shrinks(f"{soak}/trials/{one['first_trial']}", session) for one in steady]
        else:
            met = [
                finds_the_switch(session) if part == "sweep" else shrinks_large(part, session)
                for part in parts or [*SCENARIOS, "sweep"]
            ]
    print("met" if all(met) else "NOT met")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
