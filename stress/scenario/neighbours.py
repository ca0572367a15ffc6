"""What goes on beside the rounds: side traffic, the rebalancing of experts, and idle gaps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stress.fields.problems import FieldError, Path
from stress.fields.units import AnyCase, Bytes, Count, Seconds, Section
from stress.kinds import Word

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class Transfer(Word):
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    # To the next rank, and from the one before.
    SEND_RECV = "send_recv"
    # To the host's memory and back.
    COPY = "copy"

    def parts(self, ranks: int) -> tuple[int, int]:
        """How many times `size` a rank sends, and receives."""
        scatters = self in (Transfer.REDUCE_SCATTER, Transfer.ALL_TO_ALL)
        gathers = self in (Transfer.ALL_GATHER, Transfer.ALL_TO_ALL)
        return ranks if scatters else 1, ranks if gathers else 1


class When(Word):
    """When a rank starts its side traffic, counted from its dispatch."""

    BEFORE = "before"
    # Between the call that sends and the call that receives.
    DURING = "during"
    AFTER = "after"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Size = Annotated[Bytes, Field(ge=16, le=2**30)]


class SideTraffic(Section):
    """In every round, on a stream and a communicator of its own. It ends before combine."""

    operations: Annotated[
        list[Annotated[Transfer, AnyCase]],
        Field(min_length=1, max_length=16),
        BeforeValidator(_listed),
    ] = [Transfer.ALL_GATHER]
    # What one rank has for one peer.
    size: _Size = 2**16
    # A list is dealt out to the ranks in turn.
    when: Annotated[
        list[Annotated[When, AnyCase]], Field(min_length=1), BeforeValidator(_listed)
    ] = [When.AFTER]
    # The most thread blocks, and so SMs, that NCCL may use for it.
    max_ctas: Annotated[Count, Field(le=64)] | None = None

    @property
    def needs_peers(self) -> bool:
        return any(operation is not Transfer.COPY for operation in self.operations)

    def when_on(self, rank: int) -> When:
        return self.when[rank % len(self.when)]


class Periodic(Section):
    every: Count = 1000
    # By default `every`.
    first_step: Count | None = None

    @property
    def starts(self) -> range:
        """The steps before which it begins."""
        return range(self.first_step or self.every, 2**63, self.every)


class Rebalance(Periodic):
    """EPLB: the loads are gathered, the experts' weights move, and the expert map switches."""

    # In the background the steps go on while the weights move.
    mode: Annotated[Literal["blocking", "background"], AnyCase] = "blocking"
    # Of one expert's weights in one layer.
    expert_size: _Size = 2**16
    # By default NCCL when it blocks on a GPU, as in SGLang, and otherwise Gloo, as in vLLM.
    transport: Annotated[Literal["gloo", "nccl"], AnyCase] | None = None

    def library(self, on_gpu: bool) -> str:
        return self.transport or ("nccl" if on_gpu and self.mode == "blocking" else "gloo")


class Idle(Periodic):
    """A quiet spell on every rank, between two steps."""

    duration: Seconds = 1.0


def check_neighbours(scenario: "Scenario") -> None:
    for broken, path, message in _rules(scenario):
        if broken:
            raise FieldError(("workload", *path), message)


def _rules(scenario: "Scenario") -> Iterator[tuple[object, Path, str]]:
    """For each rule: whether it is broken, the key at fault and the message."""
    workload, spec, ranks = scenario.workload, scenario.backend_info, scenario.topology.ranks
    side, rebalance, steps = workload.side_traffic, workload.rebalance, workload.steps
    needs_all = "needs every rank, but enable_shrink and enable_mask go on without a lost one"
    nccl_is_replaced = scenario.topology.has_soft_nic and spec.soft_nic_library == "nccl"
    no_nccl = f"the soft NIC stands in for NCCL under {spec.name}"
    if side is not None:
        path: Path = ("side_traffic",)
        yield side.needs_peers and scenario.survives, path, needs_all
        yield (
            side.needs_peers and nccl_is_replaced,
            (*path, "operations"),
            f"{no_nccl}, so only copy can run beside it",
        )
        yield (
            ranks == 1 and Transfer.SEND_RECV in side.operations,
            (*path, "operations"),
            "send_recv needs two ranks",
        )
        yield (
            side.max_ctas and (spec.needs_gpu is False or not side.needs_peers),
            (*path, "max_ctas"),
            "is for NCCL, so it needs a GPU back end and an operation other than copy",
        )
        yield len(side.when) > ranks, (*path, "when"), f"has more entries than the {ranks} ranks"
        yield (
            scenario.compute.sync and side.needs_peers and len(set(side.when)) > 1,
            (*path, "when"),
            "must be the same on every rank with workload.compute.sync, or the syncs deadlock",
        )
    if rebalance is not None:
        path = ("rebalance",)
        yield scenario.survives, path, needs_all
        yield (
            rebalance.transport == "nccl" and spec.needs_gpu is False,
            (*path, "transport"),
            f"nccl needs a GPU back end, not {spec.name}",
        )
        yield (
            nccl_is_replaced and rebalance.library(on_gpu=True) == "nccl",
            (*path, "transport"),
            f"{no_nccl}: give gloo",
        )
    for key, periodic in (("rebalance", rebalance), ("idle", workload.idle)):
        if periodic is not None and steps is not None:
            yield (
                periodic.starts[0] >= steps,
                (key, "first_step" if periodic.first_step else "every"),
                f"it would first come before step {periodic.starts[0]}, and the run ends with step "
                f"{steps - 1}: give a lower first_step, or more workload.steps",
            )
