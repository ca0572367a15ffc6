"""What every fault declares: its keys, its traits, what a soak expects and what it can cause.

A new kind subclasses `RankFault` or `ClusterFault`, and overrides what differs from the defaults.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from stress.fields.problems import FieldError, require_below
from stress.fields.steps import PLUGIN_PHASES, ROUND_PHASES, START_PHASES
from stress.fields.units import SecondsOrZero, Section
from stress.kinds import MISCOUNTED, FailureKind, Phase

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario
    from stress.scenario.server import Server

# The keys of a fault, or of `expect`, as a scenario's file has them.
Keys = dict[str, Any]

TIMEOUTS = (FailureKind.STALL, FailureKind.EP_TIMEOUT, FailureKind.COLLECTIVE_TIMEOUT)
BROKEN_CONNECTION = (
    *(FailureKind.NETWORK_ERROR, FailureKind.TRANSPORT_INIT),
    *(FailureKind.REQUEST_FAILED, FailureKind.UNKNOWN),
)
# A library that has waited too long may also raise an error of its own, trap or abort.
GIVING_UP = (*BROKEN_CONNECTION, FailureKind.LAUNCH_FAILURE, FailureKind.PROCESS_DIED)
_SHORTEST_TIMEOUT_S = 0.5


class Effect(Enum):
    """What a fault does to a sound system, and so what a soak expects of its trial."""

    # The run must fail. With a short `duration`, it must be clean instead.
    LETHAL = auto()
    # With a short `duration`, the run must be clean. Without one, the campaign gives `expect`.
    SLOWING = auto()
    # It is only more work, so the run must be clean.
    LOAD = auto()
    # Anything may follow, so the campaign gives `expect`.
    UNPREDICTABLE = auto()


class ServerAccess(Enum):
    """How far into a real server a fault must reach."""

    # Its API, so a `url` will do.
    API = auto()
    # Its processes or nodes, so epstress must start it.
    PROCESSES = auto()
    # The calls inside a rank, which takes `server.plugin`.
    PLUGIN = auto()


@dataclass(frozen=True)
class Symptom:
    """A run's first failure, as far as a fault needs to know it."""

    # A `FailureKind`, as the history stores it.
    kind: str
    step: int | None
    # The time from the last progress to the failure.
    waited_s: float
    # For wrong data, the `mismatch` column of the `failures` table.
    mismatch: str | None = None

    @property
    def is_wrong_payload(self) -> bool:
        """Whether the data itself was wrong, and not only the library's count of it."""
        return self.kind == FailureKind.WRONG_RESULT and self.mismatch != MISCOUNTED

    def can_follow_a_wait(self, duration_s: float | None) -> bool:
        """Whether making ranks wait for that long (None: for ever) can lead to this failure."""
        raised = self.kind in GIVING_UP and self.waited_s >= _SHORTEST_TIMEOUT_S
        # TCP's back-off can double the length of an outage.
        return (self.kind in TIMEOUTS or raised) and (duration_s or math.inf) >= self.waited_s / 2


@dataclass(frozen=True)
class TrialDraw:
    """What a soak offers a fault that is choosing its place in a trial."""

    kind: str
    scenario: Scenario
    # The fault's keys that the campaign gives. They override what is drawn.
    given: Keys
    random: Random
    # Draws a number from 0 to one less than its argument, favouring the edges.
    below: Callable[[int], int]
    # Gives each rank's batch size in a step.
    tokens_in: Callable[[int], list[int]]


class Fault(Section):
    """The fields of a subclass are its keys, and its docstring is what `epstress list` shows."""

    # The phases in which it can fire.
    phases: ClassVar[tuple[Phase, ...]] = ROUND_PHASES
    effect: ClassVar[Effect] = Effect.UNPREDICTABLE
    # The failure that a lethal fault must end in. None means that any failure will do.
    expected_failure: ClassVar[FailureKind | None] = None
    can_be_drawn: ClassVar[bool] = True
    needs_gpu: ClassVar[bool] = False
    # Whether it makes the exchanged data wrong.
    spoils_data: ClassVar[bool] = False
    # Whether it flips a bit that is always checked, so that a clean run means a check is broken.
    flips_a_checked_bit: ClassVar[bool] = False
    # Whether it makes a kernel fail, which also disturbs the ranks that share the GPU.
    fails_a_kernel: ClassVar[bool] = False
    fills_gpu_memory: ClassVar[bool] = False
    # What it needs to act on a real server. None if it cannot.
    server_access: ClassVar[ServerAccess | None] = None
    # The keys that it takes only on the synthetic ranks.
    synthetic_keys: ClassVar[tuple[str, ...]] = ()

    kind: str
    # On a server, in place of `step` and `layer`: the time from the start of the load.
    at: SecondsOrZero | None = None

    if TYPE_CHECKING:
        # Subclasses declare these themselves, since the order of fields is the order in a file.
        @property
        def step(self) -> int: ...

        @property
        def layer(self) -> int: ...

        @property
        def phase(self) -> Phase: ...

    @property
    def last_step(self) -> int:
        return self.step

    @property
    def firing_rank(self) -> int | None:
        """The rank that fires it. None if the driver does."""
        return None

    @property
    def stall_s(self) -> float:
        """For how long it stops a rank on purpose. It is infinite if the fault never ends."""
        return 0.0

    @property
    def thaw_after_s(self) -> float | None:
        """When the agent must send SIGCONT to a rank that this fault has stopped."""
        return None

    @property
    def undo_timeout_s(self) -> float:
        """How much longer than usual it may take the driver to undo."""
        return 0.0

    @property
    def killed_node(self) -> int | None:
        return None

    @property
    def frozen_node(self) -> int | None:
        return None

    @property
    def stopped_node(self) -> int | None:
        """The node whose agent it kills or freezes."""
        return self.frozen_node if self.killed_node is None else self.killed_node

    @property
    def added_request(self) -> tuple[int, int] | None:
        """The prompt and output lengths of a request that it adds to its rank's queue."""
        return None

    @property
    def excess_tokens(self) -> int:
        """By how many tokens it exceeds the capacity of the library's buffer."""
        return 0

    @property
    def dropped_receiver(self) -> int | None:
        """The rank to which the route must stop delivering the firing rank's messages."""
        return None

    def earliest_step(self, scenario: Scenario) -> int:
        """The first step in which it can fire, which is later if it waits for something."""
        return self.step

    def check_against(self, scenario: Scenario) -> None:
        """Raise `FieldError`, with a path inside this fault, if it does not fit the scenario."""
        if self.at is not None:
            raise FieldError(("at",), "is for a server. The synthetic ranks count steps: give step")
        require_below(("layer",), self.layer, scenario.model.layers, "layer")
        if self.needs_gpu and scenario.backend_info.needs_gpu is False:
            raise FieldError(("kind",), f"{self.kind} needs a GPU back end, not {scenario.backend}")
        if self.phase is Phase.GRAPH_CAPTURE and not scenario.workload.cuda_graph:
            raise FieldError(("phase",), "nothing is captured without workload.cuda_graph: true")

    def check_on_server(self, scenario: Scenario, server: Server) -> None:
        """The same as `check_against`, for a scenario with a server."""
        access, duration_s = self.server_access, scenario.workload.duration or 0.0
        if access is None:
            raise FieldError(("kind",), f"{self.kind} acts only on the synthetic ranks")
        if access is not ServerAccess.API and server.command is None:
            raise FieldError(("kind",), f"{self.kind} needs a server that epstress starts")
        if access is ServerAccess.PLUGIN and not server.plugin:
            raise FieldError(("kind",), f"{self.kind} acts inside a rank: set server.plugin: true")
        if self.at is None or self.at >= duration_s:
            raise FieldError(("at",), f"give a time within the load's {duration_s:g} s")
        unused = ("step", "layer", *self.synthetic_keys)
        for key in unused if access is ServerAccess.PLUGIN else (*unused, "phase"):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise FieldError((key,), f"{self.kind} takes no {key} on a server: leave it out")
        if access is ServerAccess.PLUGIN and self.phase not in PLUGIN_PHASES:
            raise FieldError(("phase",), f"on a server, it is one of {', '.join(PLUGIN_PHASES)}")

    def check_phase(self) -> None:
        if self.at is not None:
            return
        if self.phase not in self.phases:
            valid = ", ".join(self.phases)
            raise FieldError(
                ("phase",), f"{self.kind} cannot fire in {self.phase}. Valid: {valid}."
            )
        for field in ("step", "layer"):
            if self.phase in START_PHASES and getattr(self, field):
                raise FieldError((field,), f"{self.phase} comes before any step: leave {field} out")

    def can_cause(self, symptom: Symptom) -> bool:
        """By default it can cause anything, so its failure is never taken for a real one."""
        return True

    @classmethod
    def draw_phases(cls, draw: TrialDraw) -> list[Phase]:
        """The phases from which a soak chooses."""
        return list(cls.phases)

    @classmethod
    def draws_layer(cls, phase: str) -> bool:
        return phase not in (Phase.SYNC, Phase.REBALANCE)

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        """The keys that say where it acts, once its phase, step and layer have been drawn."""
        return {}

    @classmethod
    def draw_on_server(cls, draw: TrialDraw) -> Keys:
        """The keys that say where it acts on a server, once its time has been drawn."""
        return cls.draw_target(draw, {})

    @classmethod
    def expectation(cls, keys: Keys) -> Keys:
        """The `expect` of a trial in which the fault has these keys and is lethal."""
        return {} if cls.expected_failure is None else {"failure": cls.expected_failure.value}
