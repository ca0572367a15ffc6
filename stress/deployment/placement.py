"""Where a launch's ranks run, and with which variables."""

import re

from stress.deployment.draft import Draft
from stress.deployment.flags import ReadLaunch
from stress.deployment.reading import depends_on
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.deployment.shell.values import Word, unknown_names
from stress.errors import BadInput
from stress.machine.environment import is_secret

USUAL_GPUS = 8
# The variables of the libraries that carry the rows.
_COMMUNICATION = re.compile(
    r"(NCCL|NVSHMEM|TORCH_NCCL|GLOO|UCX|UCCL|FI|OFI_NCCL|DEEPEP)_\w+|EP_(?!SIZE$)\w+"
    r"|CUDA_DEVICE_MAX_CONNECTIONS",
    re.ASCII,
)
# Each node has its own, from its image or from epstress.
_OF_THE_NODE = re.compile(r"CUDA_VISIBLE_DEVICES|\w*(HOST_IP|_ADDR)")
# The variables of the engines and their libraries. Any other may hold a secret under any name.
_OF_THE_ENGINE = re.compile(
    r"(VLLM|SGL|SGLANG|TORCH\w*?|PYTORCH|CUDA|CUBLAS|CUDNN|NVIDIA|TRITON|FLASHINFER|DG|DEEP_?GEMM"
    r"|MC|MOONCAKE|NIXL|MORI|RCCL|HIP|HSA|AITER|GDRCOPY|RDMAV|IBV|MLX5|OMP|MKL|KMP|MALLOC|RAY|HF"
    r"|HUGGINGFACE|TRANSFORMERS|TOKENIZERS|TIKTOKEN|SAFETENSORS|MODELSCOPE|XDG|LD)_\w+"
    r"|PYTHON\w+|DO_NOT_TRACK|NO_PROXY|no_proxy|TMPDIR",
    re.ASCII,
)


def topology(read: ReadLaunch, draft: Draft, whole_job: bool) -> dict[str, ScenarioValue[int]]:
    """Of one expert-parallel group or, with `whole_job`, of every pipeline stage and replica."""
    job = read.job
    is_sglang = job.text("engine") == "sglang"
    ranks = (job.number("tp") or 1) * (
        1 if is_sglang else (job.number("dp") or 1) * (job.number("pcp") or 1)
    )
    replicas = (job.number("dp") or 1) if is_sglang and not job.text("dp_attention") else 1
    total = ranks * replicas * (job.number("pp") or 1)
    keys = ("tp",) if is_sglang and not (whole_job and replicas > 1) else ("tp", "dp", "pcp")
    sizes = [job.settings[key].origin for key in keys if key in job.settings]
    size = _ranks_per_node(read, total)
    if not whole_job and total > ranks:
        key = "dp" if replicas > 1 else "pp"
        draft.ignored.append(f"{job.settings[key].origin}: one group of {ranks} ranks is run")
        size = ScenarioValue(min(size.value, ranks), size.comment, size.is_assumed)
    count = total if whole_job else ranks
    if count % size.value:
        raise BadInput(
            f"{read.launch.origin}: {count} ranks do not fill nodes of {size.value} "
            f"({size.comment}). Give --flags '--nnodes N'"
        )
    source = f"from {' and '.join(sizes)}" if sizes else "the engine's default"
    nodes = ScenarioValue(count // size.value, f"for {count} rank{'s' * (count > 1)}, {source}")
    return {"topology.nodes": nodes, "topology.ranks_per_node": size}


def _ranks_per_node(read: ReadLaunch, total: int) -> ScenarioValue[int]:
    job, around = read.job, read.launch.around
    visible = len(frozenset().union(*read.devices))
    by_devices = ScenarioValue(visible, "from CUDA_VISIBLE_DEVICES")
    # Commands that take different GPUs share a node, whatever each says of its own ranks.
    if len(read.devices) > 1 and visible == sum(map(len, read.devices)) and total % visible == 0:
        return by_devices
    # Behind an outside load balancer, a command starts one replica of the several on its node.
    is_one_replica = any(flag.name == "data_parallel_rank" for flag in read.flags)
    if (nodes := job.number("nodes")) and (nodes > 1 or total <= USUAL_GPUS):
        if total % nodes:
            origin = job.settings["nodes"].origin
            raise BadInput(f"{origin}: {total} ranks do not divide among {nodes} nodes")
        return stated(total // nodes, job, "nodes")
    if (local := job.number("local_dp")) and not is_one_replica:
        size = local * total // (job.number("dp") or 1)
        if size <= min(total, _count(around.gpus_per_node) or 2 * USUAL_GPUS):
            return stated(size, job, "local_dp")
    if 1 < visible < total and total % visible == 0 and not is_one_replica:
        return by_devices
    gpus, nodes = min(_count(around.gpus_per_node), total), _count(around.nodes)
    if around.gpus_per_node and gpus and total % gpus == 0:
        return ScenarioValue(gpus, f"from {around.gpus_per_node.origin}, its GPUs")
    if around.nodes and nodes and total > USUAL_GPUS and total % nodes == 0:
        return ScenarioValue(total // nodes, f"from {around.nodes.origin}, its {nodes} nodes")
    if total <= USUAL_GPUS:
        return assumed(total, "nothing spreads the ranks over several nodes")
    return assumed(USUAL_GPUS, "the usual number of GPUs in a node")


def _count(word: Word | None) -> int:
    return int(word.text) if word and re.fullmatch(r"[0-9]{1,5}", word.text) else 0


def may_be_secret(name: str, text: str) -> bool:
    """An address with a query may be a signed one."""
    return is_secret(name, text) or ("://" in text and "?" in text)


def add_environment(draft: Draft, read: ReadLaunch, for_server: bool) -> None:
    """A server gets the engine's own variables too. No secret is carried, and no value listed."""
    launch = read.launch
    used = {setting.origin for setting in read.job.settings.values()}
    for name, (text, origin) in launch.environment.items():
        place, names = f"{name} at {origin}", unknown_names(text)
        is_wanted = _COMMUNICATION.fullmatch(name) or (
            for_server and _OF_THE_ENGINE.fullmatch(name) and not _OF_THE_NODE.fullmatch(name)
        )
        if may_be_secret(name, text) or any(is_secret(one, "") for one in names):
            draft.ignored.append(f"{place}: it may be a secret")
        elif is_wanted and names:
            why = depends_on([one or name for one in names])
            if set(names) <= {"", name}:
                why = f"is known only when the launch runs. Give --env {name}=VALUE"
            draft.ignored.append(f"{place}: it {why}")
        elif is_wanted and "\0" not in text:
            draft.values[f"env.{name}"] = ScenarioValue(text, f"from {origin}")
        elif place not in used and origin != "--env" and not name.startswith("LWS_"):
            draft.ignored.append(place)
    for name in sorted(launch.around.variables - launch.environment.keys()):
        if _COMMUNICATION.fullmatch(name) and name.startswith(("NCCL_", "NVSHMEM_")):
            why = "it is set, but not exported or not passed on, so the engine never sees it"
            draft.ignored.append(f"{name}: {why}")
