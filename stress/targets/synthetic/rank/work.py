"""What a rank does between the library's calls, on its CPU or on its GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stress.backends.protocol import Batch, Exchange, Received
from stress.markers.board import Board, Slot
from stress.markers.position import Point
from stress.targets.synthetic.rank.mismatches import Exhibit, MismatchExplainer, WrongCount
from stress.targets.synthetic.rank.recipe import Recipe


class Work(ABC):
    """Each check reports its first mismatch only. The rank goes on, so that senders recheck."""

    def __init__(
        self,
        recipe: Recipe,
        exchange: Exchange,
        board: Board,
        report: Callable[[dict[str, Any]], None],
    ) -> None:
        self._recipe = recipe
        self._board = board
        self._report = report
        self._rank = exchange.setup.rank
        # Those that the end of this step adds to the board. A graph adds its own at each replay.
        self.checked_batches = 0
        # Called whenever the host looks for what the device has found, also while it waits.
        self.on_collect: Callable[[], None] = lambda: None
        self._adopt(exchange)

    def _adopt(self, exchange: Exchange) -> None:
        recipe = self._recipe
        self._exchange = exchange
        self._by_expert = exchange.layout == "expert"
        self._casts = recipe.fp8 and exchange.casts_to_fp8
        self._diagnosis = MismatchExplainer(
            recipe, self._rank, self._by_expert, self._casts, exchange.sorts_topk
        )

    def reshape(self, exchange: Exchange, tokens: Sequence[int]) -> None:
        """Between steps, after `drain`: each rank's tokens from now on, and what carries them.

        No rank may have more than the most that any had when this was made.
        """
        self._recipe.tokens[:] = tokens
        self._adopt(exchange)

    def reroute(self) -> None:
        """Between steps, after `drain`: the recipe's `pool.tables` and `gains` have changed."""
        return

    @abstractmethod
    def mark_now(self, layer: int, point: Point, value: int = -1) -> None:
        """Write a marker of sync or attention. A graph never holds one."""

    @abstractmethod
    def mark_stage(self, position: int, value: int = -1) -> None:
        """Write a stage's enter or exit marker. Entering a stage starts its step 0."""

    @abstractmethod
    def mark(self, layer: int, point: Point) -> None:
        """Write a marker of the current step, at the latest by the next `flush`."""

    @abstractmethod
    def prepare(self, layer: int, microbatch: int) -> Batch:
        """This round's tokens."""

    @abstractmethod
    def experts(
        self, layer: int, microbatch: int, received: Received, checked: bool
    ) -> torch.Tensor:
        """Check what dispatch delivered, and return the rows for combine."""

    @abstractmethod
    def verify(
        self,
        layer: int,
        microbatch: int,
        batch: Batch,
        received: Received,
        rows: torch.Tensor,
        combined: torch.Tensor,
    ) -> None:
        """Check the combined output, and that what this rank sent is still as it was made."""

    @abstractmethod
    def end_step(self) -> None: ...

    def flush(self) -> None:
        """Start all that was asked for so far. Only then may other work use its results.

        It is called before each call into the library, which may block.
        """
        return

    def keep_pace(self, steps_started: int) -> None:
        """Called before each step. Returns once the work is not too far behind the caller."""
        return

    def drain(self) -> None:
        """Return once all work so far is done, and its markers and mismatches are out."""
        return

    def _tell(self, exhibit: Exhibit | WrongCount) -> None:
        slots, bit = self._board.slots, 1 << exhibit.check
        if not slots[Slot.REPORTED_MISMATCHES] & bit:
            self._report(self._diagnosis.describe(exhibit))
            slots[Slot.REPORTED_MISMATCHES] |= bit

    def _require_shape(self, name: str, tensor: torch.Tensor, *shape: int) -> None:
        if tuple(tensor.shape) != shape:
            raise ValueError(f"the back end's {name} has shape {tuple(tensor.shape)}, not {shape}")

    def _require_layout(self, received: Received) -> None:
        """The checks index by these shapes, and would read other memory if one were wrong."""
        recipe, rows = self._recipe, received.x.shape[-2]
        lead = (recipe.experts_per_rank, rows) if self._by_expert else (rows,)
        wire = torch.float8_e4m3fn if recipe.fp8 else torch.bfloat16
        parts: dict[str, tuple[torch.Tensor | None, int, torch.dtype | None]] = {}
        parts["x"] = (received.x, recipe.hidden, wire)
        if recipe.fp8:
            parts["scales"] = (
                received.scales,
                recipe.scale_words,
                self._exchange.setup.scale_dtype,
            )
        if not self._by_expert:
            parts["topk_idx"] = (received.topk_idx, recipe.num_topk, None)
            parts["topk_weights"] = (received.topk_weights, recipe.num_topk, torch.float32)
        for name, (tensor, width, dtype) in parts.items():
            if tensor is None or dtype not in (None, tensor.dtype):
                raise ValueError(f"the back end's received {name} is missing or not {dtype}")
            self._require_shape(f"received {name}", tensor, *lead, width)
        if (counts := received.counts) is not None:
            if counts.is_floating_point():
                raise ValueError(f"the back end's counts is {counts.dtype}, not integers")
            self._require_shape("counts", counts, lead[0] if self._by_expert else 1)
        if (totals := received.expert_totals) is not None:
            if self._by_expert:
                raise ValueError("the back end's expert_totals is only for layout 'token'")
            if getattr(totals, "dtype", None) not in (torch.int32, torch.int64):
                raise ValueError("the back end's expert_totals is not a tensor of int32 or int64")
            self._require_shape("expert_totals", totals, recipe.experts_per_rank)

    def _require_combined(self, combined: torch.Tensor, batch: Batch) -> None:
        self._require_shape("combined output", combined, *batch.x.shape)
        if combined.dtype != torch.bfloat16:
            raise ValueError(f"the back end's combined output is {combined.dtype}, not BF16")


def blank_batch(exchange: Exchange, tokens: int) -> Batch:
    """Zeros for the first experts, in the form that this back end is given its tokens."""
    setup = exchange.setup
    as_fp8, device = setup.fp8 and not exchange.casts_to_fp8, setup.device
    dtype = torch.float8_e4m3fn if as_fp8 else torch.bfloat16
    scales = torch.ones(tokens, setup.scale_words, dtype=setup.scale_dtype, device=device)
    return Batch(
        torch.zeros(tokens, setup.hidden, dtype=dtype, device=device),
        scales if as_fp8 else None,
        torch.arange(setup.num_topk, device=device).repeat(tokens, 1),
        torch.ones(tokens, setup.num_topk, device=device),
    )
