"""Shows that `side-stream-deadlock` is about order and SMs, by changing one thing at a time.

python benchmarks/side_stream.py       # one Hopper GPU with DeepEP's low-latency kernels
python benchmarks/side_stream.py 0 2   # only these rows
"""

import sys
import tempfile

from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import load_scenario

# What changes, and whether the ranks should then deadlock.
VARIANTS = {
    "nothing": ([], True),
    "every rank starts after dispatch": (["workload.side_traffic.when=after"], False),
    "dispatch needs 64 SMs, not 128": (["model.num_experts=64"], False),
    "NCCL takes 1 SM, not 16": (["env.NCCL_MIN_CTAS=1", "env.NCCL_MAX_CTAS=1"], False),
    "dispatch is one kernel, with no hook": (["backend_options.return_recv_hook=false"], True),
}
QUICK = ["workload.steps=20", "deadlines.step=2.5s", "deadlines.warmup=60s"]


def main():
    options, surprises = Options(out=tempfile.mkdtemp(prefix="epstress-side-")), 0
    rows = list(VARIANTS.items())
    chosen = [rows[int(number)] for number in sys.argv[1:]] or rows
    with Cluster("local") as cluster:
        for name, (changes, deadlocks) in chosen:
            scenario = load_scenario("side-stream-deadlock", [*QUICK, *changes])
            result = run_scenario(scenario, options, cluster, Interrupt())
            failure = result["failure"]
            if failure is not None:
                seen = f"{failure['kind']} in {failure['phase']} of step {failure['step']}"
            elif result["outcome"] == "clean":
                seen = f"{result['steps_completed']} clean steps"
            else:
                seen = result["reason"]
            is_due = result["verdict"] == "pass" if deadlocks else result["outcome"] == "clean"
            surprises += not is_due
            print(f"{name:40} {seen}{'' if is_due else '  UNEXPECTED'}", flush=True)
            for line in [failure["message"], *result["culprit"]["evidence"]] if failure else ():
                print(f"    {line}")
    sys.exit(surprises > 0)


if __name__ == "__main__":
    main()
