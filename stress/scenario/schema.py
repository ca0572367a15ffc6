"""A scenario: what to run, on what, what to break and what to expect."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stress.backends.registry import backend_name, backend_spec
from stress.backends.spec import BackendSpec
from stress.faults.base import Fault
from stress.faults.registry import fault_kinds, one_of
from stress.fields.problems import FieldError, inside
from stress.fields.units import AnyCase, Index, Seconds, SecondsOrAuto, SecondsOrZero, Section
from stress.kinds import FailureKind
from stress.scenario import consistency, server_rules
from stress.scenario.expect import Expect, ExpectedCulprit
from stress.scenario.model import Model
from stress.scenario.neighbours import check_neighbours
from stress.scenario.rdma_schedule import RdmaSchedule
from stress.scenario.server import Server, ServerSpec
from stress.scenario.serving import Compute, Scheduler, Sizes
from stress.scenario.serving_rules import check_serving
from stress.scenario.topology import Require, Topology
from stress.scenario.workload import MAX_STEPS, MAX_TOKENS, Workload

__all__ = ["MAX_STEPS", "MAX_TOKENS", "Deadlines", "Expect", "ExpectedCulprit", "Scenario"]

if TYPE_CHECKING:
    AnyFault = Fault
else:
    AnyFault = one_of(fault_kinds().values())


DEFAULT_STEP_S = 30.0


class Deadlines(Section):
    """`startup`, `warmup` and `step` each bound the longest time with no progress."""

    placement: Seconds = 120.0
    startup: Seconds = 120.0
    warmup: Seconds = 300.0
    step: SecondsOrAuto = DEFAULT_STEP_S
    # How long to wait for the library's own timeout after a stall. None: that timeout, if no
    # fault asked for the stall.
    linger: SecondsOrZero | None = None

    @property
    def is_auto(self) -> bool:
        """Whether the deadline of the steps follows the run's own step times."""
        return self.step == "auto"

    @property
    def step_s(self) -> float:
        """`step` as a fixed time. With `auto` it is the default, which holds during a fault."""
        return DEFAULT_STEP_S if self.step == "auto" else self.step

    def seconds(self, key: str) -> float:
        return self.step_s if key == "step" else float(getattr(self, key))

    @property
    def longest_step_s(self) -> float:
        """The most that the deadline of a step can be."""
        return max(self.warmup, self.step_s) if self.is_auto else self.step_s


class Scenario(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)] = "scenario"
    description: str | None = None
    # How an incident is reproduced: upstream code fails by itself, a fault provokes a real
    # library's error, or the scheduler follows an engine's rule.
    reproduction: Annotated[Literal["real_bug", "injected", "modelled"], AnyCase] | None = None
    # The failures that this run tries to provoke with no fault.
    hunt: list[Annotated[FailureKind, AnyCase]] | None = None
    seed: Index = 0
    topology: Topology = Topology()
    # In place of `backend` and `model`.
    server: Server | None = None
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
    faults: Annotated[list[AnyFault], Field(max_length=1000)] = []
    expect: Expect = Expect()

    @property
    def backend_info(self) -> BackendSpec:
        return backend_spec(self.backend) if self.server is None else ServerSpec(self.server.engine)

    @property
    def knows_ranks(self) -> bool:
        """False if their number is left to be read from the server's processes."""
        return self.server is None or "ranks_per_node" in self.topology.model_fields_set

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
        given = self.workload.max_tokens_per_rank
        return given or self.backend_info.default_capacity(self) or max(1, *self.tokens)

    @property
    def scheduler(self) -> Scheduler:
        given = self.workload.scheduler or Scheduler()
        return given.on(self.backend_info.has_fixed_shapes, self.topology.ranks)

    @property
    def compute(self) -> Compute:
        return self.workload.compute or Compute()

    @property
    def sizes(self) -> Sizes:
        return self.scheduler.sized_for(self.topology.ranks)

    @property
    def local_heads(self) -> int:
        return self.model.local_heads(self.scheduler.attention_tp)

    @property
    def local_kv_heads(self) -> int:
        return self.model.local_kv_heads(self.scheduler.attention_tp)

    @property
    def experts_per_rank(self) -> int:
        """Rank r holds the experts from r times this; the last ranks may hold fewer."""
        return -(-self.model.physical_experts // self.topology.ranks)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """A row's logical size in dispatch, with its scales, and in combine."""
        hidden = self.model.hidden
        return hidden + self.model.scale_bytes if self.model.is_fp8 else 2 * hidden, 2 * hidden

    @property
    def survives(self) -> bool:
        """Whether the library is set to drop a dead peer and go on."""
        return self.backend_info.survives_peer_loss(self)

    @property
    def library_timeout_s(self) -> float | None:
        """When the library's kernels give up on a peer. None if the watchdog need not wait."""
        return self.backend_info.timeout_s(self)

    @property
    def patience_s(self) -> float:
        """Long enough for the library's own timeout to have fired and been printed."""
        timeout_s = self.library_timeout_s
        return 0.0 if timeout_s is None else timeout_s * 1.2 + 5

    def rdma_peers(self, rank: int) -> list[int]:
        """The other ranks to which this one's kernels post RDMA requests."""
        return self.backend_info.rdma_peers(self, rank)

    def as_data(self) -> dict[str, Any]:
        """A new dict with every default spelled out, so that it replays the same later."""
        data = self.model_dump(mode="json", exclude_none=True)
        data["backend_options"] = self.options.model_dump(mode="json", exclude_none=True)
        if self.server is not None:
            server_rules.drop_synthetic_keys(data)
        if not self.knows_ranks:
            del data["topology"]["ranks_per_node"]
        return data

    @model_validator(mode="before")
    @classmethod
    def _suits_a_server(cls, value: Any) -> Any:
        has_server = isinstance(value, dict) and value.get("server") is not None
        return server_rules.with_server_defaults(value) if has_server else value

    @field_validator("env")
    @classmethod
    def _can_be_exported(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                raise FieldError((name,), "is not a valid environment variable")
        return env

    @model_validator(mode="after")
    def _is_consistent(self) -> "Scenario":
        if self.server is None:
            self._check_synthetic_ranks()
        else:
            server_rules.check_server(self, self.server)
        if self.hunt and self.expect.a_failure:
            raise FieldError(
                ("hunt",), "a hunt may end either way: leave the failure out of expect"
            )
        with inside("expect"):
            self.expect.check_against(self.topology, self.knows_ranks)
        return self

    def _check_synthetic_ranks(self) -> None:
        server_rules.check_without_server(self)
        spec, topology, model, workload = (
            self.backend_info,
            self.topology,
            self.model,
            self.workload,
        )
        consistency.check_backend(spec, self.backend_options, self.route, workload)
        consistency.check_soft_nic(spec, topology, model, self.rdma_schedule)
        check_serving(
            workload,
            model,
            topology,
            spec,
            self.expect,
            guard_pages=self.guard_pages,
            survives=self.survives,
        )
        consistency.check_tokens(self.tokens, topology)
        consistency.check_routing(workload.routing, model, topology, self.experts_per_rank)
        check_neighbours(self)
        spec.check_against(self)
        for index, fault in enumerate(self.faults):
            with inside("faults", index):
                fault.check_against(self)
