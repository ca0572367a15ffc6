"""A scenario: what to run, on what, what to break and what to expect."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stress.errors import suggest
from stress.kinds import CulpritKind, FailureKind, Phase
from stress.scenario.backends import Backend, backend_name, describe_backend
from stress.scenario.cluster_faults import AnyClusterFault
from stress.scenario.presets import NO_PRESET, PRESETS
from stress.scenario.problems import ByKind, FieldError, one_or_many
from stress.scenario.rank_faults import AnyRankFault
from stress.scenario.route_faults import Drop
from stress.scenario.routing import Routing, Uniform, non_negative
from stress.scenario.topology import Require, Topology
from stress.scenario.units import (
    AnyCase,
    Count,
    Index,
    Seconds,
    SecondsOrZero,
    Section,
    fold_case,
)

# These follow from how markers and row stamps are packed, and from what BF16 sums exactly.
MAX_STEPS = 2**36
MAX_LAYERS = 1024
MAX_TOKENS = 2**20
MAX_TOPK = 64

DEFAULT_STEPS = 100
# V1 counts 2e11 cycles, so a GPU below 2 GHz takes longer.
_V1_TIMEOUT_S = 100.0
# The same timeout holds in warm-up, where ranks compile kernels for different times.
_MIN_V2_TIMEOUT_S = 30.0
Fault = Annotated[AnyRankFault | AnyClusterFault | Drop, Field(discriminator="kind"), ByKind]


class Model(Section):
    preset: str | None = None
    hidden: Annotated[Count, Field(ge=32, le=2**16, multiple_of=16)]
    layers: Annotated[Count, Field(le=MAX_LAYERS)]
    num_experts: Annotated[Count, Field(le=2**13)]
    redundant_experts: Annotated[Index, Field(le=2**13)] = 0
    num_topk: Annotated[Count, Field(le=MAX_TOPK)]
    groups: Count
    topk_groups: Count
    # Of dispatch. Combine is always BF16.
    dtype: Annotated[Literal["bf16", "fp8"], AnyCase] = "bf16"

    @property
    def physical_experts(self) -> int:
        return self.num_experts + self.redundant_experts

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
            raise FieldError(("preset",), f"'{name}' is not a preset. {suggest(name, PRESETS)}")
        return {**PRESETS[name], **value, "preset": name}

    @model_validator(mode="after")
    def _is_consistent(self) -> "Model":
        if self.num_topk > self.num_experts:
            raise FieldError(
                ("num_topk",), f"cannot choose {self.num_topk} of {self.num_experts} experts"
            )
        if self.dtype == "fp8" and self.hidden % 128:
            raise FieldError(("hidden",), "must be a multiple of 128: FP8 has a scale for each 128")
        return self


class Workload(Section):
    steps: Annotated[Count, Field(le=MAX_STEPS)] | None = None
    duration: Seconds | None = None
    tokens_per_rank: Annotated[int | list[int], one_or_many(non_negative)] = 128
    max_tokens_per_rank: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    routing: Routing = Uniform()
    overlap: Annotated[Literal["none", "two_batch"], AnyCase] = "none"
    cuda_graph: bool = False
    check_every: Annotated[Count, Field(le=2**30)] = 1

    @property
    def microbatches(self) -> int:
        return 2 if self.overlap == "two_batch" else 1

    @model_validator(mode="before")
    @classmethod
    def _has_an_end(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("steps") is value.get("duration") is None:
            return {**value, "steps": DEFAULT_STEPS}
        return value

    @model_validator(mode="after")
    def _has_one_end(self) -> "Workload":
        if self.steps is not None and self.duration is not None:
            raise FieldError(("duration",), "give steps or duration, not both")
        return self


class Deadlines(Section):
    """`startup`, `warmup` and `step` each bound the longest time with no progress."""

    placement: Seconds = 120.0
    startup: Seconds = 120.0
    warmup: Seconds = 300.0
    step: Seconds = 30.0
    # How long to wait for the library's own timeout after a stall. None: that timeout, if no
    # fault asked for the stall.
    linger: SecondsOrZero | None = None


class ExpectedCulprit(Section):
    kind: Annotated[CulpritKind, AnyCase] | None = None
    rank: Index | None = None
    ranks: list[Index] | None = None
    node: Index | None = None
    nodes: list[Index] | None = None
    link: Annotated[list[Index], Field(min_length=2, max_length=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _says_something(self) -> "ExpectedCulprit":
        if not self.model_dump(exclude_none=True):
            raise FieldError((), "name a rank, a node, a link or a kind")
        return self


class Expect(Section):
    """With none of `failure`, `culprit`, `step` and `phase`, a clean run is expected."""

    failure: Annotated[FailureKind, AnyCase] | None = None
    culprit: ExpectedCulprit | None = None
    step: Index | None = None
    phase: Annotated[Phase, AnyCase] | None = None
    stragglers: list[Index] | None = None

    @property
    def a_failure(self) -> bool:
        return any(key is not None for key in (self.failure, self.culprit, self.step, self.phase))


class Scenario(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)] = "scenario"
    description: str | None = None
    seed: Index = 0
    topology: Topology = Topology()
    backend: Annotated[str, BeforeValidator(backend_name)] = "gloo"
    backend_options: dict[str, Any] = {}
    route: Annotated[Literal["direct", "rail"], AnyCase] = "direct"
    env: dict[str, str] = {}
    require: Require = Require()
    model: Model = Field(default_factory=lambda: Model.model_validate({}))
    workload: Workload = Field(default_factory=lambda: Workload.model_validate({}))
    deadlines: Deadlines = Deadlines()
    faults: Annotated[list[Fault], Field(max_length=1000)] = []
    expect: Expect = Expect()

    @property
    def backend_info(self) -> Backend:
        return describe_backend(self.backend)

    @property
    def options(self) -> Any:
        """`backend_options` as the back end's own section, with its defaults."""
        return self.backend_info.options.model_validate(self.backend_options)

    @property
    def tokens(self) -> list[int]:
        """The batch size of each rank."""
        tokens = self.workload.tokens_per_rank
        return tokens if isinstance(tokens, list) else [tokens] * self.topology.ranks

    @property
    def capacity(self) -> int:
        """The tokens per rank that buffers are made for."""
        return self.workload.max_tokens_per_rank or max(1, *self.tokens)

    @property
    def experts_per_rank(self) -> int:
        """Rank r holds the experts from r times this; the last ranks may hold fewer."""
        return -(-self.model.physical_experts // self.topology.ranks)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """A row's logical size in dispatch, with its scales, and in combine."""
        hidden = self.model.hidden
        return hidden + hidden // 32 if self.model.dtype == "fp8" else 2 * hidden, 2 * hidden

    @property
    def survives(self) -> bool:
        """Whether the library is set to drop a dead peer and go on."""
        return bool(getattr(self.options, "enable_shrink", False))

    @property
    def library_timeout_s(self) -> float | None:
        """When the library's kernels give up on a peer. None if the watchdog need not wait."""
        if self.backend == "deepep-v2":
            given: float | None = self.options.num_gpu_timeout_secs
            return math.ceil(given or max(self.deadlines.step + 5, _MIN_V2_TIMEOUT_S))
        return _V1_TIMEOUT_S if self.backend.startswith("deepep") else None

    @property
    def patience_s(self) -> float:
        """Long enough for the library's own timeout to have fired and been printed."""
        timeout_s = self.library_timeout_s
        return 0.0 if timeout_s is None else timeout_s * 1.2 + 5

    @field_validator("env")
    @classmethod
    def _can_be_exported(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                raise FieldError((name,), "is not a valid environment variable")
        return env

    @model_validator(mode="after")
    def _is_consistent(self) -> "Scenario":
        from stress.scenario.consistency import check_consistency

        check_consistency(self)
        return self
