"""The base of the faults that a rank fires on itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from signal import Signals
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import model_validator

from stress.faults.base import Fault, Keys, ServerAccess, Symptom, TrialDraw
from stress.fields.problems import FieldError, require_below
from stress.fields.steps import (
    NEIGHBOUR_PHASES,
    PLUGIN_PHASES,
    ROUND_PHASES,
    START_PHASES,
    STEP_PHASES,
    Operation,
)
from stress.fields.units import AnyCase, Index
from stress.kinds import Phase

if TYPE_CHECKING:
    import torch

    from stress.faults.actions.gpu import GpuActions
    from stress.scenario.schema import Scenario
    from stress.scenario.server import Server


class Trigger(Enum):
    """What makes a rank fire the fault."""

    # The rank is about to enter the phase, and calls `act` or `act_on_gpu`.
    CALL = auto()
    # The rank has the rows of a call at hand, and calls `tamper`.
    ROWS = auto()
    # The rank has begun to capture a CUDA graph, and calls `act`.
    CAPTURE = auto()
    # The scheduler puts the fault's `added_request` in a batch.
    PLAN = auto()
    # The rank switches its expert map.
    SWITCH = auto()


class RankFault(Fault):
    """Fires just before its rank enters the given step, layer and phase."""

    phases: ClassVar[tuple[Phase, ...]] = START_PHASES + STEP_PHASES + NEIGHBOUR_PHASES
    trigger: ClassVar[Trigger] = Trigger.CALL
    # Whether a CUDA graph can hold it at its exact place. Otherwise it fires between replays.
    can_capture: ClassVar[bool] = False
    # Whether the rank then leaves out the call.
    skips_call: ClassVar[bool] = False
    # On a server: the signal that the agent sends the rank, or else what the plugin does.
    server_action: ClassVar[Signals | Literal["wait", "skip", "corrupt"] | None] = None

    rank: Index
    step: Index = 0
    layer: Index = 0
    phase: Annotated[Phase, AnyCase] = Phase.DISPATCH

    @property
    def firing_rank(self) -> int:
        return self.rank

    @property
    def awaited_operation(self) -> Operation | None:
        """If set, the fault waits from its place until this operation ends."""
        return None

    @property
    def tampered_side(self) -> str | None:
        """Which rows `tamper` is given: "sent" or "received"."""
        return None

    def act(self) -> None:
        """Do the harm, in the rank's process, and return when it is over."""

    def prepare(self) -> None:
        """Called in the rank at the end of init. Raise `CannotStart` if something is missing."""

    def prepare_gpu(self, gpu: GpuActions) -> None:
        """Load what the action needs, since doing so when it fires would look like a stall."""

    def act_on_gpu(
        self, gpu: GpuActions, index: int, last: bool, note_fired: Callable[[], None]
    ) -> None:
        """Replaces `act` if the fault `needs_gpu`. The stream is empty.

        `index` is its place in `faults`, and `last` says whether this is its last step.
        """
        note_fired()
        self.act()

    def enqueue(self, gpu: GpuActions, index: int, last: bool) -> None:
        """Put the fault on the stream, where it fires when the stream comes to it."""
        gpu.note(index)

    def tamper(
        self, rows: torch.Tensor, counts: torch.Tensor | None, scales: torch.Tensor | None
    ) -> torch.Tensor:
        """Alter the rows in place. Returns a bool [1] that says whether there was one to alter."""
        raise NotImplementedError

    def check_against(self, scenario: Scenario) -> None:
        if scenario.workload.requests is None:
            if self.phase in (Phase.SYNC, Phase.ATTENTION):
                raise FieldError((), f"there is no {self.phase} without workload.requests")
            if self.awaited_operation is not None:
                raise FieldError(("operation",), "has no effect without workload.requests")
        if self.phase in NEIGHBOUR_PHASES and getattr(scenario.workload, self.phase) is None:
            raise FieldError((), f"there is no {self.phase} without workload.{self.phase}")
        rebalance = scenario.workload.rebalance
        is_at_a_start = self.phase is Phase.REBALANCE and self.trigger is not Trigger.SWITCH
        if rebalance is not None and is_at_a_start and self.step not in rebalance.starts:
            steps = ", ".join(map(str, rebalance.starts[:2]))
            raise FieldError(("step",), f"rebalancing begins only in steps {steps}, and so on")
        require_below(("rank",), self.rank, scenario.topology.ranks, "rank")
        super().check_against(scenario)

    def check_on_server(self, scenario: Scenario, server: Server) -> None:
        super().check_on_server(scenario, server)
        if scenario.knows_ranks:
            require_below(("rank",), self.rank, scenario.topology.ranks, "rank")

    def wait_can_cause(self, symptom: Symptom, duration_s: float | None) -> bool:
        """`can_cause`, for a fault that holds its rank up for that long (None: for ever)."""
        # A rank that has come to a later step is no longer held up by its fault.
        is_over = duration_s is not None and (symptom.step or 0) > self.last_step + 1
        return not is_over and symptom.can_follow_a_wait(duration_s)

    @classmethod
    def draw_phases(cls, draw: TrialDraw) -> list[Phase]:
        """Start-up is avoided, since a stall there waits out the deadlines that compilers need."""
        workload = draw.scenario.workload
        in_a_step: tuple[Phase, ...] = STEP_PHASES if workload.requests else ROUND_PHASES
        in_a_step += (Phase.SIDE_TRAFFIC,) if workload.side_traffic else ()
        return [phase for phase in cls.phases if phase in in_a_step] or list(cls.phases)

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        return {"rank": draw.below(draw.scenario.topology.ranks)}

    @classmethod
    def draw_on_server(cls, draw: TrialDraw) -> Keys:
        if not (draw.scenario.knows_ranks or "rank" in draw.given):
            raise FieldError(
                ("topology",), f"give ranks_per_node, so that {draw.kind} can be drawn"
            )
        where: Keys = {"rank": draw.below(draw.scenario.topology.ranks)}
        if cls.server_access is ServerAccess.PLUGIN:
            # A rank that always has requests never comes to a dummy batch.
            where["phase"] = draw.random.choice(PLUGIN_PHASES[:-1]).value
        return where

    @classmethod
    def expectation(cls, keys: Keys) -> Keys:
        """It names the step, so that an earlier failure of the same kind does not pass for it."""
        where = {"step": keys.get("step"), "culprit": {"rank": keys["rank"]}}
        return super().expectation(keys) | where

    @model_validator(mode="after")
    def _fits_its_phase(self) -> RankFault:
        self.check_phase()
        if not self.draws_layer(self.phase) and self.layer:
            raise FieldError(("layer",), f"{self.phase} comes before the layers: leave layer out")
        return self


class RepeatingFault(RankFault):
    """Fires again in every step up to and including `until_step`."""

    synthetic_keys = ("until_step",)

    until_step: Index | None = None

    @property
    def last_step(self) -> int:
        return self.step if self.until_step is None else self.until_step

    @model_validator(mode="after")
    def _ends_after_it_starts(self) -> RepeatingFault:
        if self.until_step is not None and self.phase in START_PHASES:
            raise FieldError(("until_step",), f"{self.phase} happens once: leave until_step out")
        if self.last_step < self.step:
            raise FieldError(("until_step",), f"must not be before step {self.step}")
        return self


class GpuFault(RankFault):
    """Needs a CUDA context, which a rank has from warm-up on."""

    phases: ClassVar[tuple[Phase, ...]] = (Phase.WARMUP, Phase.GRAPH_CAPTURE, *STEP_PHASES)
    needs_gpu = True


def rank_faults(faults: Sequence[Fault], rank: int) -> dict[int, RankFault]:
    """The faults that this rank fires on itself, by their index."""
    return {
        index: fault
        for index, fault in enumerate(faults)
        if isinstance(fault, RankFault) and fault.rank == rank
    }
