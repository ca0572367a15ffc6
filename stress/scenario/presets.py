"""The MoE shapes of public models."""

_DEEPSEEK_V3 = {
    "hidden": 7168,
    "num_experts": 256,
    "num_topk": 8,
    "layers": 58,
    "groups": 8,
    "topk_groups": 4,
}
_UNGROUPED = {"num_topk": 8, "groups": 1, "topk_groups": 1}

# `layers` counts the MoE layers alone: the dense ones exchange nothing.
PRESETS: dict[str, dict[str, int]] = {
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-r1": _DEEPSEEK_V3,
    "kimi-k2": {"hidden": 7168, "num_experts": 384, "layers": 60, **_UNGROUPED},
    "glm-5": {"hidden": 6144, "num_experts": 256, "layers": 75, **_UNGROUPED},
    "qwen3-235b": {"hidden": 4096, "num_experts": 128, "layers": 94, **_UNGROUPED},
}

NO_PRESET = {**_DEEPSEEK_V3, "layers": 1}
