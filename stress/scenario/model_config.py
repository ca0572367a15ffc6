"""Reads the `config.json` of a Hugging Face model as the keys of `model`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.fields.strict_json import parse_json
from stress.fields.units import parse_count
from stress.scenario.document import read_text

# For each key of `model`, its names in the families of models. The first that is there counts.
_REQUIRED = {
    "num_experts": "n_routed_experts num_experts num_local_experts moe_num_experts",
    "num_topk": "num_experts_per_tok num_experts_per_token experts_per_token moe_topk moe_top_k "
    "moe_k top_k_experts",
    "hidden": "routed_expert_hidden_size moe_latent_size hidden_size",
    "layers": "num_hidden_layers num_layers",
}
_OPTIONAL = {
    "groups": "n_group num_expert_group",
    "topk_groups": "topk_group",
    "intermediate": "moe_intermediate_size expert_ffn_hidden_size intermediate_size",
    "shared_experts": "n_shared_experts num_shared_experts moe_num_shared_experts",
    "heads": "num_attention_heads",
}
_MLA = {
    "q_rank": "q_lora_rank hidden_size",
    "kv_rank": "kv_lora_rank",
    "nope_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "v_dim": "v_head_dim",
}
_GQA = {"kv_heads": "num_key_value_heads num_attention_heads", "head_dim": "head_dim"}
_MAX_LAYERS = 2**16


@dataclass(frozen=True)
class ModelConfig:
    values: dict[str, Any]
    # For each of the values, the field that it is read from, or what shows it.
    fields: dict[str, str]
    # Whether the weights are stored in FP8, so that engines dispatch in it.
    is_fp8: bool


def read_model_config(path: Path) -> ModelConfig:
    """`path` is the file, or the model's folder. Raises `BadInput`."""
    path = path / "config.json" if path.is_dir() else path
    try:
        data = parse_json(read_text(path))
    except ValueError as error:
        raise BadInput(f"{path}: is not JSON: {error}") from None
    try:
        return model_config(data)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def model_config(data: Any) -> ModelConfig:
    """Raises `ValueError` unless `data` describes a mixture of experts."""
    if not isinstance(data, dict):
        raise ValueError("expected a model's config.json, which is one JSON object")
    # Qwen's Omni models have a second, small model for speech beside the one that is served.
    thinker = data.get("thinker_config")
    data = data | thinker if isinstance(thinker, dict) else data
    config = dict(data)
    # A multimodal model keeps its language model's fields apart.
    for section in ("text_config", "language_config", "llm_config"):
        config |= data[section] if isinstance(data.get(section), dict) else {}
    is_mla = bool(config.get("kv_lora_rank"))
    found: dict[str, tuple[Any, str]] = {}
    for key, names in (_REQUIRED | _OPTIONAL | (_MLA if is_mla else _GQA)).items():
        if name := next((name for name in names.split() if config.get(name)), None):
            found[key] = _count(config, name), name
        elif key in _REQUIRED:
            raise ValueError(
                f"expected an MoE model's, but it has none of {', '.join(names.split())}"
            )
    found["layers"] = _moe_layers(config, *found["layers"])
    found["attention"] = ("mla", "kv_lora_rank") if is_mla else ("gqa", "no kv_lora_rank")
    for key, default in _defaults(config, is_mla):
        found.setdefault(key, default)
    return ModelConfig(
        {key: value for key, (value, _) in found.items()},
        {key: name for key, (_, name) in found.items()},
        _is_fp8(config.get("quantization_config")),
    )


def _is_fp8(quantization: Any) -> bool:
    """Transformers, ModelOpt and compressed-tensors each say so in their own way."""
    match quantization:
        case {"quant_method": "fp8"} | {"quant_algo": "FP8"}:
            return True
        case {"config_groups": dict(groups)} if groups:
            return all(map(_is_fp8, groups.values()))
        case {"weights": {"num_bits": 8, "type": "float"}}:
            return True
    return False


def _count(config: dict[str, Any], name: str, default: int = 0) -> int:
    value = config.get(name) or default
    try:
        return parse_count(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _defaults(config: dict[str, Any], is_mla: bool) -> Iterator[tuple[str, tuple[int, str]]]:
    """What a family means by leaving a field out."""
    yield "groups", (1, "no n_group")
    yield "topk_groups", (1, "no topk_group")
    for name in ("shared_expert_intermediate_size", "intermediate_size_mlp"):
        if config.get(name):
            yield "shared_experts", (1, name)
    yield "shared_experts", (0, "no n_shared_experts")
    if not is_mla and (heads := _count(config, "num_attention_heads")):
        size = _count(config, "hidden_size") // heads
        yield "head_dim", (size, "hidden_size and num_attention_heads")


def _moe_layers(config: dict[str, Any], total: int, name: str) -> tuple[int, str]:
    """How many layers have experts. The dense ones exchange nothing."""
    layers, names = set(range(min(total, _MAX_LAYERS))), [name]

    def keep(field: str, sparse: set[int]) -> None:
        if layers - sparse:
            layers.intersection_update(sparse)
            names.append(field)

    for field in ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers"):
        keep(field, {index for index in layers if index >= _count(config, field)})
    for field in ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"):
        keep(field, {index for index in layers if (index + 1) % _count(config, field, 1) == 0})
    if isinstance(dense := config.get("mlp_only_layers"), list):
        keep("mlp_only_layers", layers - {index for index in dense if isinstance(index, int)})
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        keep("hybrid_override_pattern", {at for at, kind in enumerate(pattern) if kind == "E"})
    if isinstance(flags := config.get("moe_layer_freq"), list):
        keep("moe_layer_freq", {index for index, is_sparse in enumerate(flags) if is_sparse})
    else:
        every = _count(config, "moe_layer_freq", 1)
        keep("moe_layer_freq", {index for index in layers if index % every == 0})
    if not layers:
        raise ValueError(f"no layer has experts, going by {' and '.join(names)}")
    return len(layers), " and ".join(names)
