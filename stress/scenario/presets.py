"""The MoE and attention shapes of public models."""

from typing import Any

_DEEPSEEK_V3 = {
    "hidden": 7168,
    "num_experts": 256,
    "num_topk": 8,
    "layers": 58,
    "groups": 8,
    "topk_groups": 4,
}
_UNGROUPED = {"num_topk": 8, "groups": 1, "topk_groups": 1}
_GLM_5_ATTENTION = {"heads": 64, "q_rank": 2048, "nope_dim": 192, "v_dim": 256}
_QWEN3_ATTENTION = {"attention": "gqa", "heads": 64, "kv_heads": 4}

# `layers` counts the MoE layers alone: the dense ones exchange nothing. What a preset leaves out
# is DeepSeek-V3's, which is the default of `Model`.
PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-r1": _DEEPSEEK_V3,
    "kimi-k2": {"hidden": 7168, "num_experts": 384, "layers": 60, "heads": 64, **_UNGROUPED},
    "glm-5": {"hidden": 6144, "num_experts": 256, "layers": 75, **_UNGROUPED, **_GLM_5_ATTENTION},
    "qwen3-235b": {
        "hidden": 4096,
        "num_experts": 128,
        "layers": 94,
        "intermediate": 1536,
        "shared_experts": 0,
        **_UNGROUPED,
        **_QWEN3_ATTENTION,
    },
}

NO_PRESET = {**_DEEPSEEK_V3, "layers": 1}
