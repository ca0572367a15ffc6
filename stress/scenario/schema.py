"""A scenario: what to run, on what, what to break and what to expect."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stress.kinds import CulpritKind, FailureKind, Phase
from stress.scenario.backends import Backend, backend_name, describe_backend
from stress.scenario.cluster_faults import AnyClusterFault
from stress.scenario.model import Model
from stress.scenario.problems import ByKind, FieldError, one_or_many
from stress.scenario.rank_faults import AnyRankFault
from stress.scenario.rdma import AnyRdmaFault, RdmaSchedule
from stress.scenario.requests import Requests
from stress.scenario.route_faults import Drop
from stress.scenario.routing import Routing, Uniform, non_negative
from stress.scenario.serving import Compute, Operation, Scheduler, Sizes
from stress.scenario.topology import Require, Topology
from stress.scenario.units import (
    AnyCase,
    Count,
    Index,
    Seconds,
    SecondsOrZero,
    Section,
)

# These follow from how markers and row stamps are packed.
MAX_STEPS = 2**36
MAX_TOKENS = 2**20

DEFAULT_STEPS = 100
DEFAULT_TOKENS = 128
# The same timeout holds in warm-up, where ranks compile kernels for different times.
_MIN_V2_TIMEOUT_S = 30.0
Fault = Annotated[
    AnyRankFault | AnyClusterFault | AnyRdmaFault | Drop, Field(discriminator="kind"), ByKind
]


class Workload(Section):
    steps: Annotated[Count, Field(le=MAX_STEPS)] | None = None
    duration: Seconds | None = None
    tokens_per_rank: Annotated[int | list[int], one_or_many(non_negative)] = DEFAULT_TOKENS
    requests: Requests | None = None
    scheduler: Scheduler | None = None
    compute: Compute | None = None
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
        if isinstance(value, dict) and value.get("requests") is not None:
            # So that a resolved scenario spells them out.
            value = {"scheduler": {}, "compute": {}, **value}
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
    """With no key but `stragglers`, a clean run is expected."""

    failure: Annotated[FailureKind, AnyCase] | None = None
    culprit: ExpectedCulprit | None = None
    step: Index | None = None
    phase: Annotated[Phase, AnyCase] | None = None
    # The one that really faulted, as a sync after each operation shows.
    operation: Annotated[Operation, AnyCase] | None = None
    stragglers: list[Index] | None = None

    @property
    def a_failure(self) -> bool:
        keys = (self.failure, self.culprit, self.step, self.phase, self.operation)
        return any(key is not None for key in keys)


class Scenario(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)] = "scenario"
    description: str | None = None
    # Of an incident: whether upstream code fails by itself, a fault provokes a real library's
    # error, or the scheduler follows an engine's rule.
    reproduction: Annotated[Literal["real_bug", "injected", "modelled"], AnyCase] | None = None
    # The failures that this run tries to provoke with no fault.
    hunt: list[Annotated[FailureKind, AnyCase]] | None = None
    seed: Index = 0
    topology: Topology = Topology()
    backend: Annotated[str, BeforeValidator(backend_name)] = "gloo"
    backend_options: dict[str, Any] = {}
    route: Annotated[Literal["direct", "rail", "allgather"], AnyCase] = "direct"
    env: dict[str, str] = {}
    require: Require = Require()
    model: Model = Field(default_factory=lambda: Model.model_validate({}))
    workload: Workload = Field(default_factory=lambda: Workload.model_validate({}))
    guard_pages: bool = False
    rdma_schedule: RdmaSchedule = "prompt"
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
        """The batch size of each rank. With requests, the most that it can be."""
        tokens = self.workload.tokens_per_rank
        if self.workload.requests is not None:
            parts = self.scheduler.attention_tp * self.workload.microbatches
            tokens = -(-self.sizes.most_tokens // parts)
        return tokens if isinstance(tokens, list) else [tokens] * self.topology.ranks

    @property
    def capacity(self) -> int:
        """The tokens per rank that buffers are made for."""
        if self.backend == "deepep-auto" and self.workload.requests is not None:
            return self.workload.max_tokens_per_rank or self.scheduler.low_latency_capacity
        return self.workload.max_tokens_per_rank or max(1, *self.tokens)

    @property
    def scheduler(self) -> Scheduler:
        return self.workload.scheduler or Scheduler()

    @property
    def compute(self) -> Compute:
        return self.workload.compute or Compute()

    @property
    def sizes(self) -> Sizes:
        return self.scheduler.sized_for(self.topology.ranks)

    @property
    def local_heads(self) -> int:
        return self.model.heads // self.scheduler.attention_tp

    @property
    def local_kv_heads(self) -> int:
        return max(1, self.model.kv_heads // self.scheduler.attention_tp)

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
        return self.backend_info.fixed_timeout_s

    @property
    def patience_s(self) -> float:
        """Long enough for the library's own timeout to have fired and been printed."""
        timeout_s = self.library_timeout_s
        return 0.0 if timeout_s is None else timeout_s * 1.2 + 5

    def declared_option(self, name: str, default: Any = None) -> Any:
        """One that epstress defines for this back end. A plug-in's of that name is its own."""
        is_declared = name in self.backend_info.options.model_fields
        return getattr(self.options, name) if is_declared else default

    def rdma_peers(self, rank: int) -> list[int]:
        """The other ranks to which this one's kernels post RDMA requests."""
        topology = self.topology
        size, others = topology.ranks_per_node, [r for r in range(topology.ranks) if r != rank]
        if self.declared_option("allow_nvlink_for_low_latency_mode") is False:
            return others
        # The normal and the hybrid kernels cross to the same GPU of another node, which forwards.
        is_hybrid = self.declared_option("allow_hybrid_mode", False) is not False
        on_rails = self.backend == "deepep" or is_hybrid
        far = [peer for peer in others if peer // size != rank // size]
        return [peer for peer in far if peer % size == rank % size] if on_rails else far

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
