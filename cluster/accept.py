"""A first run on 2 hosts of 8 GPUs with RDMA, through all that takes such hardware to test.

`make accept-cluster` submits this as a Ray job. NOT RUN on such a cluster.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

Result = dict[str, Any]


@dataclass(frozen=True)
class Step:
    name: str
    # What the result must show, in words and as a test.
    claim: str
    holds: Callable[[Result], object]
    command: tuple[str, ...] = ("run", "two-hosts-rdma")
    settings: tuple[str, ...] = ()
    # Whether it means anything on CPUs.
    rehearsable: bool = False


def passes(result: Result) -> bool:
    return bool(result["verdict"] == "pass")


def falls_back(result: Result) -> bool:
    return (result["verdict"], result["outcome"], result["transport"]) == ("fail", "clean", "tcp")


def names_devices(result: Result) -> bool:
    return passes(result) and all(result["culprit"][key] for key in ("hosts", "gpu_uuids", "nics"))


def has_gpus_and_ports(result: Result) -> bool:
    return passes(result) and all(any(node["gpu_nics"]) for node in result["nodes"])


def fault(text: str, expect: str, *more: str) -> tuple[str, ...]:
    # A run that stalls before much has moved cannot prove its transport.
    return (f"faults=[{text}]", f"expect={expect}", "require.transport=null", *more)


NCCL = "backend=nccl"
LOW_LATENCY = ("backend=deepep-ll", "workload.tokens_per_rank=128", "workload.cuda_graph=true")
ONE_HOST = ("topology.nodes=1", "require={gpus: 8, transport: nvlink}")
SOCKETS = (NCCL, "env={NCCL_NET: Socket, NCCL_IB_DISABLE: '1'}", "workload.tokens_per_rank=128")
STEPS = (
    Step("doctor", "hosts alike, GPUs mapped to RDMA ports", has_gpus_and_ports, ("doctor",)),
    Step("nvlink", "one host's rows are seen on NVLink", passes, settings=(NCCL, *ONE_HOST)),
    Step("nccl", "right data, seen on RDMA", passes, settings=(NCCL,)),
    Step("rail", "right data, seen on RDMA", passes, settings=(NCCL, "route=rail")),
    Step("sockets", "a fallback to sockets fails", falls_back, settings=SOCKETS),
    Step("deepep", "right data, seen on RDMA", passes),
    Step("deepep-ll", "right data under CUDA graphs, seen on RDMA", passes, settings=LOW_LATENCY),
    Step("deepep-v2", "right data, seen on RDMA", passes, settings=("backend=deepep-v2",)),
    Step(
        "timeout",
        "DeepEP times out on a frozen rank, given as host, GPU and NIC",
        lambda result: names_devices(result) and "ep_timeout" in result["consequences"],
        # That outlasts SGLang's build, and the wait ends as soon as DeepEP gives up.
        settings=fault(
            "{kind: freeze, rank: 12, step: 5}", "{culprit: {rank: 12}}", "deadlines.linger=21m"
        ),
    ),
    Step(
        "xid",
        "an illegal address leaves an Xid",
        lambda result: passes(result) and result["hardware"]["xids"],
        settings=fault(
            "{kind: illegal_address, rank: 9, step: 5}", "{culprit: {rank: 9}}", *LOW_LATENCY[:2]
        ),
    ),
    Step(
        "drop",
        "lost messages are blamed on their link",
        passes,
        settings=fault(
            "{kind: drop, from_rank: 12, to_rank: 4, step: 5}",
            "{culprit: {link: [0, 1]}}",
            *(NCCL, "route=rail"),
        ),
        rehearsable=True,
    ),
    Step("isolate", "nobody is accused", passes, ("isolate",), rehearsable=True),
    Step(
        "kill-node",
        "a dead node is named",
        passes,
        settings=fault("{kind: kill_node, node: 1, step: 5}", "{culprit: {node: 1}}"),
        rehearsable=True,
    ),
)
SHORT = ("workload.duration=10s", "deadlines.step=10s")
ON_CPUS = ("backend=gloo", "require={}", "model.hidden=128", "workload.tokens_per_rank=8")


def arguments(step: Step, out: str, rehearse: bool) -> list[str]:
    words = [*step.command, "--json"]
    if step.command[0] != "doctor":
        words += ["--out", out, "--label", f"accept={step.name}"]
    if step.command[0] == "run":
        for setting in (*SHORT, *step.settings, *(ON_CPUS if rehearse else ())):
            words += ["--set", setting]
    return words


def perform(step: Step, out: str, rehearse: bool) -> tuple[bool, str]:
    command = [sys.executable, "-m", "stress", *arguments(step, out, rehearse)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    try:
        result = json.loads(done.stdout)
    except ValueError:
        return False, f"no result, and exit code {done.returncode}"
    return bool(step.holds(result)), f"{result['verdict']}: {result['reason']}"


@click.command()
@click.option("--out", required=True, help="Where the runs are kept.")
@click.option(
    "--skip",
    multiple=True,
    type=click.Choice([step.name for step in STEPS]),
    help="Leave out a step, such as a back end that the image lacks.",
)
@click.option("--rehearse", is_flag=True, help="Only the steps that can run on CPUs, with Gloo.")
def main(out: str, skip: tuple[str, ...], rehearse: bool) -> None:
    steps = [s for s in STEPS if s.name not in skip and (s.rehearsable or not rehearse)]
    lines, failed = [], []
    for step in steps:
        print(f"\n== {step.name}: {step.claim}", flush=True)
        began_s = time.monotonic()
        held, seen = perform(step, out, rehearse)
        took = f"{time.monotonic() - began_s:4.0f} s"
        lines.append(f"{'ok' if held else 'NOT OK':6} {step.name:10} {took}  {step.claim} ({seen})")
        failed += [] if held else [step.name]
    print("", *lines, sep="\n")
    if failed or not steps:
        sys.exit(f"NOT ACCEPTED: {', '.join(failed) or 'no step ran'}")
    left_out = ", ".join(step.name for step in STEPS if step not in steps)
    kind = " as a rehearsal on CPUs" if rehearse else ""
    print(f"ACCEPTED{kind}{f', without: {left_out}' if left_out else ''}")


if __name__ == "__main__":
    main()
