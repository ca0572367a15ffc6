"""Turns a launch into a scenario that starts the engine itself, on nodes that epstress picks."""

import re
import shlex
from dataclasses import replace

from stress.deployment.batches import prompt_lengths
from stress.deployment.draft import Draft
from stress.deployment.flags import Flag, Question, ReadLaunch
from stress.deployment.placement import add_environment, may_be_secret, topology
from stress.deployment.reading import Deployment, asked
from stress.deployment.scenario_values import ScenarioValue, assumed
from stress.deployment.shell.values import known_part, unknown_names
from stress.errors import BadInput

_OWN, _HEAD = '"$EPSTRESS_ADDRESS"', '"$EPSTRESS_HEAD_ADDRESS"'
_SGLANG_INIT_PORT = 20000
# These say where production's nodes are, and are written anew for each node.
_OF_PLACEMENT = re.compile(
    r"host|nnodes|node_rank|master_addr|(dist|nccl)_init_addr|headless|dpl"
    r"|data_parallel_(address|rank|start_rank|size_local)"
)
_LEFT_OUT = {
    r"data_parallel_(\w+_lb|supervisor_port)|dp[ehm]": "node 0 takes all requests",
    r"data_parallel_backend|dpb": "epstress starts each node's command",
    r"disaggregation_\w+|kv_(transfer|events)_config.*": "this server runs alone",
    r"ssl_\w+": "epstress sends plain HTTP",
}


def server_draft(deployment: Deployment) -> Draft:
    """Raises `BadInput`."""
    draft, read = Draft(), deployment.read
    values, launch = draft.values, read.launch
    values["name"] = ScenarioValue(deployment.name[:100] or "launch")
    values |= topology(read, draft, whole_job=True)
    nodes = values["topology.nodes"].value
    add_environment(draft, read, for_server=True)
    flags = _kept(draft, read)
    commands = []
    for node in range(nodes):
        # vLLM refuses API servers on a node that has none.
        own = (f for f in flags if not (node and f.name in ("api_server_count", "asc")))
        words = [shlex.join(launch.program), *map(_written, own), *_placement(read, node, nodes)]
        commands.append(" ".join(words))
    values["server.engine"] = ScenarioValue(launch.engine, f"from {launch.origin}")
    values["server.command"] = ScenarioValue(commands, f"from {launch.origin}, for each node")
    values["workload.duration"] = assumed("10m", "raise it to find what is rare")
    values["workload.requests.rate"] = assumed(4, "a light load, in requests a second")
    values["workload.requests.prompt"] = prompt_lengths(read.job)
    draft.premises.append("each node has the engine and the model, with no container around it")
    return draft


def _kept(draft: Draft, read: ReadLaunch) -> list[Flag]:
    """The flags that stay, each once: the last of a name is the one that counts."""
    kept, questions = [], []
    for flag in {flag.name: flag for flag in read.flags}.values():
        why = next((why for names, why in _LEFT_OUT.items() if re.fullmatch(names, flag.name)), "")
        if flag.name == "distributed_executor_backend" and flag.values[:1] == ("ray",):
            why = "epstress starts each node's command"
        names = (*flag.guards, *unknown_names(*_values(read, flag)))
        # `--api-key` takes one, and `--speculative-token-map` does not.
        if flag.values and may_be_secret(flag.name.rpartition("_")[2], " ".join(flag.values)):
            why = "it may be a secret"
        elif names and flag.name.endswith("port"):
            why = "its value is unknown, so the engine's default holds"
        if _OF_PLACEMENT.fullmatch(flag.name):
            continue
        if why:
            draft.ignored.append(f"{flag.place}: {why}")
        elif names:
            questions.append(Question(flag, tuple(dict.fromkeys(names))))
        else:
            kept.append(replace(flag, values=_values(read, flag)))
    if questions:
        raise BadInput("\n".join(map(asked, questions)))
    # The model may have to come first.
    return sorted(kept, key=lambda flag: flag.written.startswith("-"))


def _values(read: ReadLaunch, flag: Flag) -> tuple[str, ...]:
    """Without the variables that stand after them, and are taken to be empty."""
    is_open = set(read.open_ends).issuperset
    return tuple(v for v in flag.values if known_part(v) or not v or not is_open(unknown_names(v)))


def _written(flag: Flag) -> str:
    if not flag.written.startswith("-"):
        return shlex.join(flag.values)
    return shlex.join([flag.written, *flag.values])


def _host(read: ReadLaunch, nodes: int) -> list[str]:
    """The launch's own, unless the load could not reach that. It is never made any wider."""
    given = {flag.name: "".join(flag.values[:1]) for flag in read.flags}.get("host")
    if given in ("0.0.0.0", "::") or (given in ("127.0.0.1", "localhost") and nodes == 1):
        return [f"--host {given}"]
    return [] if given is None and read.launch.engine == "vllm" else [f"--host {_OWN}"]


def _placement(read: ReadLaunch, node: int, nodes: int) -> list[str]:
    job, host = read.job, _host(read, nodes)
    if nodes == 1:
        return host
    by_node = [f"--nnodes {nodes} --node-rank {node}"]
    if read.launch.engine == "sglang":
        return [*by_node, f"--dist-init-addr {_HEAD}:{_SGLANG_INIT_PORT}", *host]
    replicas, role = job.number("dp") or 1, ["--headless"] if node else host
    coordinator = [f"--data-parallel-address {_HEAD}"] * (replicas > 1)
    if replicas % nodes:
        return [*by_node, f"--master-addr {_HEAD}", *coordinator, *role]
    local = replicas // nodes
    start = [f"--data-parallel-start-rank {node * local}"] * bool(node)
    return [f"--data-parallel-size-local {local}", *coordinator, *start, *role]
