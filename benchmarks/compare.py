"""How often `compare` flags a build that is 30% slower, and one that is unchanged.

Each try makes fresh runs of a base, the same again, and a slowed build, in shuffled turns. They
are compared after every five runs a side. The targets are held against the last comparison.

python benchmarks/compare.py cpu             # calls bound by the processor, as noisy as the host
python benchmarks/compare.py link --runs 5   # calls held to the pace of a slow link
"""

import random
import statistics
import sys
import tempfile
from collections import Counter

import click

from stress.analysis.comparison_speed import MIN_RUNS
from stress.campaign.compare.campaign import compare
from stress.history.reader import Folder
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

SLOWDOWN, MOST_SLOWDOWN = 0.30, 0.33
FLAGGED, FALSE_ALARMS = 19 / 20, 1 / 20
SCENARIOS = {
    "cpu": """
backend: tests.campaign.planted:Slowed
topology: {nodes: 1, ranks_per_node: 2}
model: {hidden: 2048, layers: 1, num_experts: 16, num_topk: 4}
workload: {steps: 40, tokens_per_rank: 128}
""",
    "link": """
backend: tests.campaign.planted:Paced
topology: {nodes: 1, ranks_per_node: 2}
model: {hidden: 256, layers: 1, num_experts: 16, num_topk: 4}
workload: {steps: 12, tokens_per_rank: 16}
""",
}


def one_round(bound, cluster, out, stretches):
    for side in random.sample(list(stretches), len(stretches)):
        overrides = [f"backend_options.slowdown={stretches[side]:.4f}"]
        scenario = parse_scenario(SCENARIOS[bound], bound, overrides)
        result = run_scenario(scenario, Options(out=f"{out}/{side}"), cluster, Interrupt())
        if result["verdict"] != "pass":
            sys.exit(result["reason"])


def counts(runs):
    return [*range(MIN_RUNS, runs, MIN_RUNS), runs]


def one_try(bound, cluster, out, stretch, runs):
    """The comparisons, by side and by number of runs."""
    results = {}
    for count in range(1, runs + 1):
        one_round(bound, cluster, out, {"base": 0, "unchanged": 0, "slowed": stretch})
        for side in ("unchanged", "slowed") if count in counts(runs) else ():
            results[side, count] = compare(Folder.at(f"{out}/base"), Folder.at(f"{out}/{side}"))
    return results


def changes_of(result):
    return {change.metric: change.change for change in result.speed}


def mean_changes(tries):
    return {
        metric: statistics.geometric_mean(1 + changes[metric] for changes in tries) - 1
        for metric in tries[0]
    }


@click.command(help=__doc__)
@click.argument("bound", type=click.Choice(list(SCENARIOS)))
@click.option("--tries", default=20)
@click.option("--runs", default=10, type=click.IntRange(MIN_RUNS))
@click.option("--out", help="Keep the runs here.")
def main(bound, tries, runs, out):
    verdicts, stretches, slowed = Counter(), [], []
    with tempfile.TemporaryDirectory() as scratch, Cluster("local") as cluster:
        one_round(bound, cluster, scratch, {"first": 0})
        stretch = SLOWDOWN * 2 / 3
        # Try 0 only sets the stretch.
        for number in range(tries + 1):
            results = one_try(bound, cluster, f"{out or scratch}/{number}", stretch, runs)
            stretches.append(stretch)
            slowed.append(changes_of(results["slowed", runs]))
            # A rank that sleeps makes its peer wait, so the calls slow by more than the stretch.
            # It is steered until the time that suffers most is 30% longer.
            gain = max(mean_changes(slowed).values()) / statistics.mean(stretches)
            stretch = SLOWDOWN / max(gain, 0.5)
            if number:
                verdicts.update((*key, result.verdict.value) for key, result in results.items())
            said = [f"{side} {r.verdict}" for (side, n), r in results.items() if n == runs]
            print(f"try {number}: {max(slowed[-1].values()):+.0%}, {', '.join(said)}", flush=True)
    measured = mean_changes(slowed[1:])
    print("slowed by", ", ".join(f"{metric} {change:+.1%}" for metric, change in measured.items()))
    for count in counts(runs):
        for side in ("slowed", "unchanged"):
            tally = [f"{verdicts[side, count, v]} {v}" for v in ("fail", "inconclusive", "pass")]
            print(f"{count} runs a side, {side}: {', '.join(tally)}")
    sys.exit(
        verdicts["slowed", runs, "fail"] < FLAGGED * tries
        or verdicts["unchanged", runs, "fail"] > FALSE_ALARMS * tries
        or max(measured.values()) > MOST_SLOWDOWN
    )


if __name__ == "__main__":
    main()
