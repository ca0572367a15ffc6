"""`model`: the shapes of the experts and of attention."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from stress.errors import suggest
from stress.fields.problems import FieldError
from stress.fields.units import AnyCase, Count, Index, Section, fold_case
from stress.scenario.presets import NO_PRESET, PRESETS

# These follow from how markers are packed, and from what BF16 sums exactly.
MAX_LAYERS = 1024
MAX_TOPK = 64
_Width = Annotated[Count, Field(le=2**16)]


class Model(Section):
    preset: str | None = None
    hidden: Annotated[Count, Field(ge=32, le=2**16, multiple_of=16)]
    layers: Annotated[Count, Field(le=MAX_LAYERS)]
    num_experts: Annotated[Count, Field(le=2**13)]
    redundant_experts: Annotated[Index, Field(le=2**13)] = 0
    num_topk: Annotated[Count, Field(le=MAX_TOPK)]
    groups: Count
    topk_groups: Count
    # Of dispatch. Combine is always BF16. FP8 has a scale for each 128 elements: a float32, or
    # with `fp8-ue8m0` an exponent byte, as on Blackwell.
    dtype: Annotated[Literal["bf16", "fp8", "fp8-ue8m0"], AnyCase] = "bf16"
    # The rest count only with `workload.requests`.
    intermediate: _Width = 2048
    shared_experts: Annotated[Index, Field(le=16)] = 1
    attention: Annotated[Literal["mla", "gqa"], AnyCase] = "mla"
    heads: Annotated[Count, Field(le=1024)] = 128
    # Of MLA.
    q_rank: _Width = 1536
    kv_rank: _Width = 512
    nope_dim: _Width = 128
    rope_dim: _Width = 64
    v_dim: _Width = 128
    # Of GQA.
    kv_heads: Annotated[Count, Field(le=1024)] = 8
    head_dim: _Width = 128

    @property
    def is_fp8(self) -> bool:
        return self.dtype != "bf16"

    @property
    def has_ue8m0_scales(self) -> bool:
        return self.dtype == "fp8-ue8m0"

    @property
    def scale_bytes(self) -> int:
        """Of one dispatched row."""
        return self.hidden // 128 * (1 if self.has_ue8m0_scales else 4) if self.is_fp8 else 0

    @property
    def qk_dim(self) -> int:
        return self.nope_dim + self.rope_dim if self.attention == "mla" else self.head_dim

    @property
    def value_dim(self) -> int:
        return self.v_dim if self.attention == "mla" else self.head_dim

    @property
    def physical_experts(self) -> int:
        return self.num_experts + self.redundant_experts

    def local_heads(self, attention_tp: int) -> int:
        return self.heads // attention_tp

    def local_kv_heads(self, attention_tp: int) -> int:
        return max(1, self.kv_heads // attention_tp)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, value: Any) -> Any:
        value = {"preset": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        if value.get("preset") is None:
            return {**NO_PRESET, **value}
        name = fold_case(str(value["preset"]))
        if name not in PRESETS:
            hint = f"{suggest(name, PRESETS)} A model's config.json may stand here too."
            raise FieldError(("preset",), f"'{name}' is not a preset. {hint}")
        return {**PRESETS[name], **value, "preset": name}

    @model_validator(mode="after")
    def _is_consistent(self) -> "Model":
        if self.num_topk > self.num_experts:
            raise FieldError(
                ("num_topk",), f"cannot choose {self.num_topk} of {self.num_experts} experts"
            )
        if self.has_ue8m0_scales and self.hidden % 512:
            raise FieldError(
                ("hidden",), "must be a multiple of 512: four UE8M0 scales of 128 share a word"
            )
        if self.is_fp8 and self.hidden % 128:
            raise FieldError(("hidden",), "must be a multiple of 128: FP8 has a scale for each 128")
        return self
