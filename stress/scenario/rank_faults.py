"""The faults that a rank fires on itself, on the host or on its GPU."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from stress.kinds import Phase
from stress.scenario.problems import FieldError
from stress.scenario.requests import Length
from stress.scenario.serving import Operation
from stress.scenario.units import AnyCase, Count, Fraction, Index, Seconds, Section, Whole

START_PHASES = (Phase.INIT, Phase.WARMUP, Phase.GRAPH_CAPTURE)
ROUND_PHASES = (Phase.DISPATCH, Phase.EXPERTS, Phase.COMBINE)
# The first two exist only with `workload.requests`.
STEP_PHASES = (Phase.SYNC, Phase.ATTENTION, *ROUND_PHASES)
MAX_DEVICE_SPIN_S = 600.0


class RankFault(Section):
    """Fires just before the enter marker of its step, layer and phase."""

    phases: ClassVar[tuple[Phase, ...]] = START_PHASES + STEP_PHASES
    needs_gpu: ClassVar[bool] = False

    kind: str
    rank: Index
    step: Index = 0
    layer: Index = 0
    phase: Annotated[Phase, AnyCase] = Phase.DISPATCH

    @property
    def last_step(self) -> int:
        return self.step

    @model_validator(mode="after")
    def _fits_its_phase(self) -> "RankFault":
        if self.phase not in self.phases:
            valid = ", ".join(self.phases)
            raise FieldError(
                ("phase",), f"{self.kind} cannot fire in {self.phase}. Valid: {valid}."
            )
        for field in ("step", "layer"):
            if self.phase in START_PHASES and getattr(self, field):
                raise FieldError((field,), f"{self.phase} comes before any step: leave {field} out")
        if self.phase is Phase.SYNC and self.layer:
            raise FieldError(("layer",), "sync comes before the layers: leave layer out")
        return self


class _Repeating(RankFault):
    # It fires again in every step up to and including this one.
    until_step: Index | None = None

    @property
    def last_step(self) -> int:
        return self.step if self.until_step is None else self.until_step

    @model_validator(mode="after")
    def _ends_after_it_starts(self) -> "_Repeating":
        if self.until_step is not None and self.phase in START_PHASES:
            raise FieldError(("until_step",), f"{self.phase} happens once: leave until_step out")
        if self.last_step < self.step:
            raise FieldError(("until_step",), f"must not be before step {self.step}")
        return self


class Kill(RankFault):
    """SIGKILL."""

    kind: Literal["kill"]


class Freeze(RankFault):
    """SIGSTOP, and SIGCONT after `duration` if there is one."""

    kind: Literal["freeze"]
    duration: Seconds | None = None


class Hang(RankFault):
    """Spins with no signal, for `duration` if there is one."""

    kind: Literal["hang"]
    duration: Seconds | None = None


class Delay(_Repeating):
    """Arrives `duration` late, in every step up to `until_step`."""

    kind: Literal["delay"]
    duration: Seconds


class Skip(RankFault):
    """Leaves out the call (a dispatch together with its combine) and carries on."""

    phases: ClassVar[tuple[Phase, ...]] = ROUND_PHASES
    kind: Literal["skip"]


class Corrupt(RankFault):
    """Flips a sign bit in the send buffer or, with `side: received`, any `bit` of what arrived."""

    phases: ClassVar[tuple[Phase, ...]] = (Phase.DISPATCH, Phase.COMBINE)
    kind: Literal["corrupt"]
    side: Annotated[Literal["sent", "received"], AnyCase] = "sent"
    bit: Index | None = None
    from_rank: Index | None = None

    @model_validator(mode="after")
    def _fits_its_side(self) -> "Corrupt":
        for field in ("bit", "from_rank"):
            if self.side == "sent" and getattr(self, field) is not None:
                raise FieldError((field,), f"{field} needs side: received")
        if self.phase is Phase.COMBINE and self.from_rank is not None:
            raise FieldError(("from_rank",), "a combined row has many senders: leave from_rank out")
        return self


class LongContext(RankFault):
    """Puts a prompt of this many `tokens` at the head of the rank's queue."""

    phases: ClassVar[tuple[Phase, ...]] = (Phase.ATTENTION,)
    kind: Literal["long_context"]
    phase: Annotated[Phase, AnyCase] = Phase.ATTENTION
    layer: Literal[0] = 0
    tokens: Length
    output: Length = 1


class _GpuFault(RankFault):
    phases: ClassVar[tuple[Phase, ...]] = (Phase.WARMUP, Phase.GRAPH_CAPTURE, *STEP_PHASES)
    needs_gpu: ClassVar[bool] = True


class KernelFault(_GpuFault):
    # The kernel waits to be the last of this operation, and nothing waits for it.
    operation: Annotated[Operation, AnyCase] | None = None


class Trap(KernelFault):
    """A kernel executes `trap`."""

    kind: Literal["trap"]


class IllegalAddress(KernelFault):
    """A kernel stores to an unmapped address."""

    kind: Literal["illegal_address"]


class CaptureViolation(_GpuFault):
    """Waits for the device while a CUDA graph is being captured."""

    phases: ClassVar[tuple[Phase, ...]] = (Phase.GRAPH_CAPTURE,)
    kind: Literal["capture_violation"]
    phase: Annotated[Phase, AnyCase] = Phase.GRAPH_CAPTURE


class TmaDescriptor(_GpuFault):
    """Asks the driver for a TMA descriptor whose outer `stride` is this many bytes."""

    kind: Literal["tma_descriptor"]
    # What an int32 element count of 3 * 2**30 becomes as a BF16 byte stride.
    stride: Annotated[Whole, Field(ge=0, lt=2**64)] = 2305843007066210304


class FillMemory(_GpuFault):
    """Takes GPU memory until `level` of the card is in use, and keeps it."""

    kind: Literal["fill_memory"]
    level: Fraction = 1.0


class SmContention(_Repeating):
    """Keeps `sms` multiprocessors (default: all) busy from a side stream for `duration`."""

    phases: ClassVar[tuple[Phase, ...]] = STEP_PHASES
    needs_gpu: ClassVar[bool] = True
    kind: Literal["sm_contention"]
    duration: Annotated[Seconds, Field(le=MAX_DEVICE_SPIN_S)]
    sms: Annotated[Count, Field(le=4096)] | None = None


class OverCapacity(RankFault):
    """Hands the library `extra` more tokens than its buffer was made for."""

    phases: ClassVar[tuple[Phase, ...]] = (Phase.DISPATCH,)
    needs_gpu: ClassVar[bool] = True
    kind: Literal["over_capacity"]
    extra: Annotated[Count, Field(le=2**20)] = 1


AnyRankFault = (
    Kill
    | Freeze
    | Hang
    | Delay
    | Skip
    | Corrupt
    | LongContext
    | Trap
    | IllegalAddress
    | CaptureViolation
    | TmaDescriptor
    | FillMemory
    | SmContention
    | OverCapacity
)
