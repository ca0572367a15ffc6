"""Turns a launch into a scenario whose synthetic ranks exchange what the engine's would."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stress.backends.deepep.options import ChunkConfigs
from stress.backends.deepep_ll.limits import HIDDEN_SIZES
from stress.backends.registry import ENGINE_NAMES, backend_spec
from stress.backends.spec import BackendSpec
from stress.deployment import batches, scenario_values
from stress.deployment.draft import Draft
from stress.deployment.placement import add_environment, topology
from stress.deployment.reading import Deployment, depends_on
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.deployment.settings import JobSettings
from stress.deployment.shell.values import is_known, known_part
from stress.errors import BadInput
from stress.fields.strict_json import parse_json
from stress.scenario.model import Model
from stress.scenario.model_config import read_model_config
from stress.scenario.presets import PRESETS

_BACKENDS = ENGINE_NAMES | {"none": "nccl"}
_DEEPEP_MODES = {"auto": "deepep-auto", "normal": "deepep", "low_latency": "deepep-ll"}
_FP8_PRESETS = ("deepseek-v3", "deepseek-r1", "kimi-k2")


def synthetic_draft(deployment: Deployment, model_config: str | None) -> Draft:
    """`model_config` is a file, a model's folder or a preset. Raises `BadInput`."""
    draft, job = Draft(), deployment.read.job
    values = draft.values
    values["name"] = ScenarioValue(deployment.name[:100] or "launch")
    values |= topology(deployment.read, draft, whole_job=False)
    ranks = values["topology.nodes"].value * values["topology.ranks_per_node"].value
    if ranks == 1:
        raise BadInput(_one_rank(deployment))
    values["backend"] = _backend(job)
    spec = backend_spec(values["backend"].value)
    if "allgather" in spec.routes:
        values["route"] = ScenarioValue("allgather", "as the engines exchange without all-to-all")
    if spec.needs_one_nvlink_domain and values["topology.nodes"].value > 1:
        values["topology.nvlink_domain"] = assumed(ranks, "it sends only over NVLink")
    _add_options(draft, deployment)
    add_environment(draft, deployment.read, for_server=False)
    shape, is_fp8 = _model(job, model_config)
    if job.number("redundant_experts"):
        shape["redundant_experts"] = stated(
            job.number("redundant_experts"), job, "redundant_experts"
        )
    model = _validated(shape)
    if job.text("engine") == "vllm" and (hidden := _padded(model.hidden, spec)) != model.hidden:
        why = f"vLLM pads the model's {model.hidden} to this for DeepEP"
        shape["hidden"] = ScenarioValue(hidden, why)
        model = _validated(shape)
    if spare := -model.physical_experts % ranks * (not model.redundant_experts):
        shape["redundant_experts"] = assumed(spare, f"the fewest that divide among {ranks} ranks")
    if spec.uses_rdma and model.hidden % 128 == 0:
        shape["dtype"] = _dtype(job, is_fp8)
    values |= {f"model.{key}": value for key, value in shape.items()}
    batches.add_workload(draft, job, spec, model, ranks)
    values["deadlines.step"] = ScenarioValue("auto", "follows the run's own step times")
    if job.text("engine") == "vllm" and not job.text("expert_parallel"):
        why = "which it lacks: without that, vLLM sends no tokens to experts"
        draft.premises.append(f"the launch is meant to have --enable-expert-parallel, {why}")
    if job.text("engine") == "vllm" and spec.uses_rdma and ranks == job.number("tp"):
        why = "though vLLM may not use it with a data-parallel size of 1"
        draft.premises.append(f"tokens go through {spec.name}, {why}")
    if 1 < (job.number("ep") or 0) < ranks:
        draft.ignored.append(f"{job.settings['ep'].origin}: every rank here holds whole experts")
    _add_unused(draft, deployment)
    return draft


def _one_rank(deployment: Deployment) -> str:
    read = deployment.read
    flag = "--data-parallel-size" if read.launch.engine == "vllm" else "--tp-size"
    names = list(dict.fromkeys(read.open_ends))
    more = f"\nMore flags may come from the part that {depends_on(names)}" if names else ""
    return (
        f"{read.launch.origin}: has one rank in its expert-parallel group, so nothing would be "
        f"exchanged. Give --flags '{flag} N'{more}"
    )


def _padded(hidden: int, spec: BackendSpec) -> int:
    """The low-latency kernels take a few sizes, and the others rows of whole 512 bytes."""
    if spec.name == "deepep-ll":
        return next((size for size in HIDDEN_SIZES if size >= hidden), hidden)
    return hidden + -hidden % 256 if spec.uses_rdma and not spec.needs_one_nvlink_domain else hidden


def _backend(job: JobSettings) -> ScenarioValue[str]:
    exchange = job.text("exchange") or job.text("deepep").replace("true", "deepep")
    mode = job.text("deepep_mode") or "auto"
    if exchange == "deepep" and mode in _DEEPEP_MODES:
        return stated(_DEEPEP_MODES[mode], job, "deepep_mode", "exchange", "deepep")
    if exchange in _BACKENDS:
        return stated(_BACKENDS[exchange], job, "exchange")
    if exchange in ("", "auto"):
        on_blackwell = ", but for one-sided on Blackwell" * (job.text("engine") == "vllm")
        return assumed("nccl", f"the engine's default is all-gather{on_blackwell}")
    is_normal = mode == "normal" or "high_throughput" in exchange
    near = "nccl" if exchange == "naive" else "deepep" if is_normal else "deepep-ll"
    why = f"a stand-in, since there is no back end for {exchange:.40}. --server tests the real one"
    return assumed(near, why)


def _add_options(draft: Draft, deployment: Deployment) -> None:
    job, options = deployment.read.job, backend_spec(draft.values["backend"].value).options
    found: dict[str, tuple[str, Any]] = {}
    if job.text("v2_mode"):
        found["v2_mode"] = "allow_hybrid_mode", job.text("v2_mode") == "hybrid"
    elif job.text("engine") == "sglang" and "allow_hybrid_mode" in options.model_fields:
        draft.values["backend_options.allow_hybrid_mode"] = assumed(False, "SGLang's default")
    if job.number("timeout"):
        option = "timeout_sec" if "timeout_sec" in options.model_fields else "num_gpu_timeout_secs"
        found["timeout"] = option, job.number("timeout")
    if text := job.text("deepep_config"):
        origin = job.settings["deepep_config"].origin
        if not text.lstrip().startswith("{"):
            file = deployment.context.files.read(text)
            text = file.text if file else ""
        if text and is_known(text):
            found["deepep_config"] = "deepep_config", _chunk_configs(text, origin)
        else:
            draft.ignored.append(f"{origin}: its file is not here. Put it beside the launch")
    for key, (option, value) in found.items():
        if option in options.model_fields:
            draft.values[f"backend_options.{option}"] = stated(value, job, key)
        else:
            draft.ignored.append(f"{job.settings[key].origin}: this back end has no use for it")


def _chunk_configs(text: str, origin: str) -> Any:
    try:
        return ChunkConfigs.model_validate(parse_json(text)).model_dump(exclude_unset=True)
    except ValueError:
        raise BadInput(
            f"{origin}: expected JSON with the chunk sizes of normal_dispatch and normal_combine"
        ) from None


def _model(
    job: JobSettings, given: str | None
) -> tuple[dict[str, ScenarioValue[Any]], ScenarioValue[bool]]:
    """The keys of `model`, and whether the weights are in FP8."""
    name = known_part(job.text("model"))
    if given is None and os.path.isfile(f"{name}/config.json") and name:  # noqa: PTH113
        given = name
    if given is not None and given.lower() not in PRESETS:
        config = read_model_config(Path(given))
        file = Path(given).name if given.endswith(".json") else "config.json"
        shape = {
            key: ScenarioValue(value, f"from {file}: {config.fields[key]}")
            for key, value in config.values.items()
        }
        shown = "quantization_config" if config.is_fp8 else "no FP8 quantization_config"
        return shape, ScenarioValue(config.is_fp8, f"from {file}: {shown}")
    preset = (
        ScenarioValue(given.lower(), "from --model-config")
        if given
        else scenario_values.preset(job)
    )
    if preset.is_assumed:
        where = job.settings["model"].origin if name else job.settings["engine"].origin
        raise BadInput(
            f"{where}: the model's name does not give its shapes. Give --model-config with its "
            f"config.json, or with one of {', '.join(PRESETS)}"
        )
    if not given:
        preset = assumed(preset.value, "going by the model's name; --model-config settles it")
    is_fp8 = preset.value in _FP8_PRESETS or "fp8" in name.lower()
    return {"preset": preset}, assumed(is_fp8, "going by the model's name")


def _validated(shape: dict[str, ScenarioValue[Any]]) -> Model:
    try:
        return Model.model_validate({key: one.value for key, one in shape.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0]) if problem["loc"] else ""
        source = f" ({shape[key].comment})" if key in shape else ""
        raise BadInput(f"epstress cannot run this model: {key}{source}: {problem['msg']}") from None


def _dtype(job: JobSettings, weights_in_fp8: ScenarioValue[bool]) -> ScenarioValue[str]:
    if job.text("dispatch_dtype") in ("bf16", "fp8"):
        return stated(job.text("dispatch_dtype"), job, "dispatch_dtype")
    if "fp8" in job.text("quantization"):
        return stated("fp8", job, "quantization")
    dtype = "fp8" if weights_in_fp8.value else "bf16"
    return ScenarioValue(dtype, weights_in_fp8.comment, weights_in_fp8.is_assumed)


def _add_unused(draft: Draft, deployment: Deployment) -> None:
    """Only names are listed, since a value may be a secret."""
    for flag in deployment.read.unused:
        draft.ignored.append(flag.place)
