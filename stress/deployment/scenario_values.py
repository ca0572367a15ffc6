"""Turns a job's settings into scenario values, each with its source or marked as assumed."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stress.backends.registry import backend_spec
from stress.deployment.settings import JobSettings
from stress.kinds import Phase
from stress.scenario.model import Model
from stress.scenario.schema import MAX_TOKENS

T = TypeVar("T")

DEFAULT_CHUNK = 8192
DEFAULT_DECODE_BATCH = 128
_PRESETS = (
    ("deepseek-r1", r"deepseek.?r1(?!.*distill)"),
    ("deepseek-v3", r"deepseek.?v3"),
    ("kimi-k2", r"kimi.?k2"),
    ("glm-5", r"glm.?5"),
    ("qwen3-235b", r"qwen3.*235b"),
)


@dataclass(frozen=True)
class ScenarioValue(Generic[T]):
    value: T
    comment: str = ""
    is_assumed: bool = False


def assumed(value: T, why: str) -> ScenarioValue[T]:
    return ScenarioValue(value, f"assumed: {why}", is_assumed=True)


def stated(value: T, job: JobSettings, *keys: str) -> ScenarioValue[T]:
    """A value that the job states, with the file and line of the first of `keys` that it has."""
    origins = (job.settings[key].origin for key in keys if key in job.settings)
    return ScenarioValue(value, f"from {next(origins, 'the log')}")


def preset(job: JobSettings) -> ScenarioValue[str]:
    model = job.text("model")
    for name, pattern in _PRESETS:
        if re.search(pattern, model.lower()):
            return stated(name, job, "model")
    why = f"there is no preset for {model[-80:]}" if model else "the log names no model"
    return assumed("deepseek-v3", why)


def model(job: JobSettings) -> dict[str, ScenarioValue[Any]]:
    """The keys of `model`: those of the job's config.json, if it is valid, and else a preset."""
    if job.model_config is not None:
        config, origin = job.model_config
        with contextlib.suppress(ValueError):
            Model.model_validate(config.values)
            return {
                key: ScenarioValue(value, f"from {origin}: {config.fields[key]}")
                for key, value in config.values.items()
            }
    return {"preset": preset(job)}


def capacity(job: JobSettings) -> ScenarioValue[int]:
    """How many tokens a rank may put in DeepEP's low-latency buffer."""
    own = {"deepep_v2": "v2_capacity", "mooncake": "mooncake_capacity"}
    key = own.get(job.text("exchange"), "capacity")
    if tokens := job.number(key):
        return stated(min(tokens, MAX_TOKENS), job, key)
    if job.text("engine") == "vllm":
        return assumed(256, "vLLM's default")
    return assumed(DEFAULT_DECODE_BATCH, "SGLang's default")


def tokens(job: JobSettings, backend_name: str, phase: Phase) -> ScenarioValue[int]:
    """How many tokens a busy rank sends in one step."""
    if backend_spec(backend_name).has_fixed_shapes or phase is Phase.DECODE:
        limit = capacity(job).value if backend_spec(backend_name).has_fixed_shapes else MAX_TOKENS
        batch = job.number("graph_batch") or job.number("requests")
        if batch and batch <= limit:
            return stated(batch, job, "graph_batch", "requests")
        return assumed(limit if limit < MAX_TOKENS else DEFAULT_DECODE_BATCH, "a full decode batch")
    chunk, length = job.number("chunk"), job.number("input_length")
    share = 1 if chunk and job.settings["chunk"].per_rank else job.attention_dp
    size = max(1, min((chunk or DEFAULT_CHUNK) // share, MAX_TOKENS))
    if chunk:
        return stated(size, job, "chunk")
    prompts = f" of the {length}-token prompts" if length else ""
    divided = f", over {share} DP ranks" if share > 1 else ""
    return assumed(size, f"a default prefill chunk{prompts}{divided}")
