"""What a dispatch and combine library must offer to be tested.

T tokens, H hidden, K top-k, R ranks, L experts per rank, N received rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

# Rises only when a back end written for the last version would no longer work.
PROTOCOL_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a back end is told before it connects."""

    rank: int
    num_ranks: int
    ranks_per_node: int
    num_hosts: int
    device: torch.device
    hidden: int
    # Redundant experts included. Rank r holds those from r * experts_per_rank.
    num_experts: int
    experts_per_rank: int
    num_topk: int
    max_tokens: int
    fp8: bool
    cuda_graph: bool
    share_gpus: bool
    # The scenario's `backend_options`.
    options: Mapping[str, Any]
    # What to set the library's own timeout to. It is longer than the watchdog's for a step.
    timeout_s: float
    # Initialises torch.distributed's default group with "gloo" or "nccl", and returns it.
    join: Callable[[str], torch.distributed.ProcessGroup]
    # Int64 [R] counters in memory that the agent reads even while this rank is blocked.
    peer_counters: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    # The `drop` faults on what this rank sends: its own rank, the receiver's, and whether the
    # fault is in force now. Asking counts as firing it.
    drops: Sequence[tuple[int, int, Callable[[], bool]]] = ()
    # Whether the nodes are joined by the soft NIC, in place of NVSHMEM's or NCCL's host code.
    soft_nic: bool = False
    # With `fp8`: whether each scale is an exponent byte, packed with three others in an int32.
    ue8m0: bool = False
    # 2 if a second batch is dispatched before the first is combined.
    microbatches: int = 1

    @property
    def scale_words(self) -> int:
        """S: the 32-bit words that hold the scales of an FP8 row."""
        return self.hidden // (512 if self.ue8m0 else 128)

    @property
    def scale_dtype(self) -> torch.dtype:
        import torch

        return torch.int32 if self.ue8m0 else torch.float32


@dataclass(frozen=True)
class Batch:
    """One rank's tokens. The back end must not change them."""

    # BF16 [T, H], or with `scales` float8_e4m3fn.
    x: torch.Tensor
    # [T, S] of `Setup.scale_dtype`: float32 [T, H / 128], or for UE8M0 int32 [T, H / 512].
    scales: torch.Tensor | None
    # Int64 [T, K]: distinct global expert indices.
    topk_idx: torch.Tensor
    # Float32 [T, K].
    topk_weights: torch.Tensor

    def head(self, tokens: int) -> Batch:
        """A view of the first tokens."""
        scales = None if self.scales is None else self.scales[:tokens]
        return Batch(self.x[:tokens], scales, self.topk_idx[:tokens], self.topk_weights[:tokens])


@dataclass(frozen=True, kw_only=True)
class Received:
    """What dispatch delivered, in any order.

    Layout "token": `x` is [N, H], one row for each token that chose an expert here.
    Layout "expert": `x` is [L, N, H], one row for each token and local expert.
    """

    x: torch.Tensor
    # For FP8: as a `Batch` has them, shaped like `x` with S last, with any strides.
    scales: torch.Tensor | None = None
    # Layout "token": [N, K], local expert indices or -1, and the weights of the local ones.
    topk_idx: torch.Tensor | None = None
    topk_weights: torch.Tensor | None = None
    # How many leading rows are valid: integers [1] or [L], on the device. None means all N.
    counts: torch.Tensor | None = None
    # Layout "token", if the library tells its caller how many rows chose each local expert: the
    # `cumsum` of those counts, as int32 or int64 [L]. Outside a graph it may be on the host.
    expert_totals: torch.Tensor | None = None
    # Whatever combine needs.
    handle: Any = None


class Exchange(ABC):
    """One rank's end of a library. The constructor connects, and may raise `CannotStart`.

    Each call starts the transfer and returns a function that completes it. On a GPU, both only
    need to order work on the current stream. At most one transfer is in flight at a time, and at
    most two `Received` are alive.
    """

    protocol_version: ClassVar[int] = PROTOCOL_VERSION
    needs_gpu: ClassVar[bool] = True
    # The constructor may set the next three, if they depend on the options.
    layout: Literal["token", "expert"] = "token"
    # True: FP8 dispatch is given BF16 rows, and casts them with a scale of amax / 448. For UE8M0
    # it rounds that up to a power of two.
    casts_to_fp8: bool = False
    # In layout "token", a row's local experts keep their sender's slots. True: they come first
    # instead, in ascending order.
    sorts_topk: bool = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        """Send each token to the ranks that hold its experts."""

    @abstractmethod
    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        """Return the BF16 `rows`, laid out like `received.x`, and sum them into BF16 [T, H].

        In layout "token" the weights are already applied; in layout "expert" this applies them.
        """

    def for_step(self, prefill: bool) -> Exchange:
        """For a library with two modes: the one that carries a step. All ranks call it together."""
        return self

    def experts_moved(self, physical_to_logical: Sequence[int]) -> None:
        """With `workload.rebalance`: the map at the start, and after each switch between steps.

        `topk_idx` always names physical experts, so only a library with a map of its own needs it.
        """
        return

    def masked(self) -> torch.Tensor | None:
        """For a library that survives a dead peer: int32 [R], 1 for each that it has dropped."""
        return None

    def device_counters(self) -> Mapping[str, torch.Tensor]:
        """Counters [R] that live on the GPU, named as in `Setup.peer_counters`."""
        return {}

    def versions(self) -> Mapping[str, str]:
        """The libraries that it loaded, for the run's record."""
        return {}
