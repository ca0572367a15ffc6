"""Payload, experts, checks and markers as kernels on the rank's stream. The host never waits."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stress.backends.protocol import Batch, Exchange, Received
from stress.markers import position as at
from stress.markers.board import DEVICE_RING_RECORDS, Board, Slot
from stress.markers.position import Point
from stress.targets.synthetic.rank import kernel_arrivals, kernel_state, kernels
from stress.targets.synthetic.rank.mismatches import Check, Exhibit, WrongCount
from stress.targets.synthetic.rank.recipe import Recipe
from stress.targets.synthetic.rank.work import Work, blank_batch

_PORTABLE_AND_MAPPED = 3
_MAX_BLOCK_PAIRS = 4096
# As many as a Hopper GPU runs at once: four on each SM. More or fewer were slower.
_ROW_PROGRAMS = 528
# How far the host may run ahead: enough to hide a late wake-up, and little to drain.
_ROUNDS_AHEAD = 32
_PUBLISH_EVERY_S = 0.1


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]


_MARK = _Launch(kernels.mark, 1, {"num_warps": 1})


class DeviceWork(Work):
    def __init__(
        self,
        recipe: Recipe,
        exchange: Exchange,
        board: Board,
        report: Callable[[dict[str, Any]], None],
        microbatches: int,
    ) -> None:
        super().__init__(recipe, exchange, board, report)
        self._device = exchange.setup.device
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            pinned = torch.cuda.cudart().cudaHostRegister(
                board.words.ctypes.data, board.words.nbytes, _PORTABLE_AND_MAPPED
            )
            torch.cuda.check_error(pinned)
        self._tokens = int(recipe.tokens[self._rank])
        self._batches = [blank_batch(exchange, self._tokens) for _ in range(microbatches)]
        # By whether the library casts. They are never freed, since graphs write to them.
        self._whole_batches = {self._casts: self._batches}
        self._most_tokens = self._tokens
        self._checksums: dict[int, torch.Tensor] = {}
        self._shared = self._shapes()
        self._shared |= self._tensors()
        self._pool_tables = torch.tensor(recipe.pool.tables, device=self._device).unbind()
        self._takes: dict[Any, dict[str, Any]] = {}
        # The markers that no launch has taken yet, and the launch that will.
        self._marked_layer = 0
        self._points: list[Point] = []
        self._held: _Launch | None = None
        self._steps_ahead = max(2, _ROUNDS_AHEAD // recipe.layers)
        self._published_s = 0.0
        self._measure_clock()

    def reshape(self, exchange: Exchange, tokens: Sequence[int]) -> None:
        super().reshape(exchange, tokens)
        self._tokens, shared = tokens[self._rank], self._shared
        if self._casts not in self._whole_batches:
            whole = [blank_batch(exchange, self._most_tokens) for _ in self._batches]
            self._whole_batches[self._casts] = whole
        self._batches = [batch.head(self._tokens) for batch in self._whole_batches[self._casts]]
        if len(shared["seen"]) < self._most_rows:
            shared["seen"] = shared["seen"].new_full((self._most_rows,), -1)
        shared |= {"T": self._tokens, "CASTS": self._casts, "BY_EXPERT": self._by_expert}
        shared["tokens"].copy_(torch.from_numpy(self._recipe.tokens))
        self._takes.clear()

    def reroute(self) -> None:
        """In place, since graphs hold the addresses."""
        for on_device, table in zip(self._pool_tables, self._recipe.pool.tables, strict=True):
            on_device.copy_(torch.from_numpy(table))
        self._shared["gains"].copy_(torch.from_numpy(self._recipe.gains))

    def mark_now(self, layer: int, point: Point, value: int = -1) -> None:
        self.flush()
        offset = layer << at.LAYER_SHIFT | point
        self._launch(kernels.mark_now, 1, offset=offset, value=value, num_warps=1)

    def mark_stage(self, position: int, value: int = -1) -> None:
        self.flush()
        self._launch(kernels.mark_stage, 1, position=position, value=value, num_warps=1)

    def mark(self, layer: int, point: Point) -> None:
        is_full = len(self._points) == kernel_state.GROUP_MARKERS.value
        if is_full or (self._points and layer != self._marked_layer):
            self.flush()
        self._marked_layer = layer
        self._points.append(point)

    def flush(self) -> None:
        if self._points or self._held:
            self._release()

    def end_step(self) -> None:
        if self._held and self._held.kernel is not kernels.verify:
            self.flush()
        self._release(self.checked_batches)
        self.checked_batches = 0

    def prepare(self, layer: int, microbatch: int) -> Batch:
        batch = self._batches[microbatch]
        self._hold(kernels.prepare, self._tokens, layer, microbatch, **self._words_of(batch))
        return batch

    def experts(
        self, layer: int, microbatch: int, received: Received, checked: bool
    ) -> torch.Tensor:
        self._require_layout(received)
        shape, scales = received.x.shape, received.scales
        out = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        checksums = torch.empty(shape[:-1], dtype=torch.int32, device=self._device)
        self._checksums[microbatch] = checksums
        strides = (0, 0, 0, *(() if scales is None else scales.stride()))[-3:]
        programs, rows = self._over_rows(received)
        at_once = kernel_arrivals.TOKENS_AT_ONCE.value
        blocks = self._shared["R"] * -(-self._shared["MAX_T"] // at_once)
        totals = self._totals(received.expert_totals if checked else None)
        counters = totals["TOTALS"] + min(blocks, _ROW_PROGRAMS) if checked else 0
        self._refresh_mask(checked)
        self._hold(
            kernels.experts,
            counters + programs,
            layer,
            microbatch,
            **self._words_of(received),
            **rows,
            **totals,
            **dict(zip(("by_expert", "by_row", "by_block"), strides, strict=True)),
            counters=counters,
            out=out.view(torch.int32),
            checksums=checksums,
            CHECKED=checked,
            SORTED=self._exchange.sorts_topk,
        )
        return out

    def verify(
        self,
        layer: int,
        microbatch: int,
        batch: Batch,
        received: Received,
        rows: torch.Tensor,
        combined: torch.Tensor,
    ) -> None:
        self._require_combined(combined, batch)
        checksums = self._checksums.pop(microbatch, None)
        programs, counts = self._over_rows(received)
        self._refresh_mask(True)
        self._hold(
            kernels.verify,
            2 * self._tokens + (0 if checksums is None else programs),
            layer,
            microbatch,
            **self._words_of(batch),
            **counts,
            out=rows.view(torch.int32),
            checksums=self._shared["seen"] if checksums is None else checksums,
            combined=_pairs(combined),
        )
        self.checked_batches += checksums is not None

    def keep_pace(self, steps_started: int) -> None:
        slots = self._board.slots
        behind = at.pack(at.Stage.STEPS, max(0, steps_started - self._steps_ahead))
        while slots[Slot.PROGRESS] < behind:
            self._collect()
            # Raises if a kernel has failed.
            torch.cuda.current_stream().query()
            time.sleep(0.0002)
        self._collect()
        if time.monotonic() - self._published_s > _PUBLISH_EVERY_S:
            self._publish()

    def drain(self) -> None:
        if self._held:
            self.flush()
        # Only a later kernel can publish the end of a step.
        self._release()
        self._publish()
        # A blocking sync would keep a mismatch untold for as long as a peer stays away.
        while self._on_gpu and not torch.cuda.current_stream().query():
            self._collect()
            time.sleep(0.0002)
        self._collect()

    def _shapes(self) -> dict[str, Any]:
        recipe, pairs = self._recipe, self._recipe.hidden // 2
        shapes = {
            "RING": DEVICE_RING_RECORDS,
            "POOL": recipe.pool.tables.shape[1],
            "K": recipe.num_topk,
            "KP": _power_of_2(recipe.num_topk),
            "E": recipe.pool.num_experts,
            "L": recipe.experts_per_rank,
            "R": len(recipe.tokens),
            "MAX_T": max(1, int(recipe.tokens.max())),
            "H2": pairs,
            "BLOCK": min(_MAX_BLOCK_PAIRS, _power_of_2(pairs)),
            "SP": _power_of_2(recipe.scale_words),
            "FP8": 4 if recipe.ue8m0 else int(recipe.fp8),
            "CASTS": self._casts,
            "BY_EXPERT": self._by_expert,
            "SHRINKS": self._exchange.masked() is not None,
        }
        exhibit = pairs + max(shapes["SP"] + 2 * shapes["K"], shapes["R"])
        return {**shapes, "EXHIBIT": exhibit, "rank": self._rank, "T": self._tokens}

    def _tensors(self) -> dict[str, torch.Tensor]:
        recipe, shapes, pool = self._recipe, self._shared, self._recipe.pool
        plan = [recipe.seed, recipe.layers, pool.shift_every, pool.shift_by, pool.num_experts]
        on_device = {
            "state": np.zeros(kernel_state.STATE_WORDS, np.int64),
            "plan": np.array(plan, np.int64),
            "table": recipe.table.view(np.int16 if recipe.fp8 else np.int32),
            "gains": recipe.gains,
            "tokens": recipe.tokens,
            "mask": np.zeros(shapes["R"], np.int32),
            "seen": np.full(self._most_rows, -1, np.int32),
            "peer_rows": np.zeros(shapes["R"], np.int64),
        }
        notes, exhibits = (
            torch.zeros(len(Check), words, dtype=dtype, pin_memory=self._on_gpu)
            for words, dtype in (
                (kernel_state.NOTE_WORDS.value, torch.int64),
                (shapes["EXHIBIT"], torch.int32),
            )
        )
        return {
            **{name: torch.tensor(array, device=self._device) for name, array in on_device.items()},
            "notes": notes,
            "exhibits": exhibits,
            "ring": torch.from_numpy(self._board.device_ring),
            "progress": torch.from_numpy(self._board.slot_words[Slot.PROGRESS :]),
        }

    def _launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """Each kernel takes, by name, what it needs of the shared tensors and shapes."""
        if kernel not in self._takes:
            names = set(kernel.arg_names)
            self._takes[kernel] = {k: value for k, value in self._shared.items() if k in names}
        kernel[(programs,)](**self._takes[kernel], **arguments)

    def _hold(self, kernel: Any, programs: int, layer: int, batch: int, **arguments: Any) -> None:
        """Keep a launch back until the next flush, so that it writes the markers after it too."""
        if self._held:
            self.flush()
        arguments |= {"layer": layer, "microbatch": batch, "pool": self._pool_of(layer)}
        # Where the rows are too few to fill the GPU, each gets more threads.
        warps = 8 if self._most_rows <= _ROW_PROGRAMS // 2 else 4
        arguments |= {"before": self._take_markers(), "num_warps": warps}
        self._held = _Launch(kernel, 1 + programs, arguments)

    def _release(self, checked_batches: int = -1) -> None:
        """Launch the held kernel, or `mark` if none is held.

        Unless `checked_batches` is -1, that launch also ends the step.
        """
        (kernel, programs, arguments), self._held = self._held or _MARK, None
        if "checked_batches" in kernel.arg_names:
            arguments = {**arguments, "checked_batches": checked_batches}
        self._launch(kernel, programs, **arguments, after=self._take_markers())

    @property
    def _most_rows(self) -> int:
        """The most rows that one dispatch can deliver to this rank."""
        shapes = self._shared
        return int(shapes["R"] * shapes["MAX_T"] * (shapes["K"] if self._by_expert else 1))

    def _pool_of(self, layer: int) -> torch.Tensor:
        return self._pool_tables[self._recipe.pool.table_of(layer)]

    def _take_markers(self) -> int:
        points, self._points = self._points, []
        return kernel_state.pack_markers(self._marked_layer, points)

    def _words_of(self, rows: Batch | Received) -> dict[str, torch.Tensor]:
        """What is absent is never read, but Triton needs a pointer for it."""
        unused = self._shared["seen"]
        idx, weights = rows.topk_idx, rows.topk_weights
        return {
            "x": _pairs(rows.x),
            "scales": unused if rows.scales is None else rows.scales.view(torch.int32),
            "topk_idx": unused if idx is None else idx.contiguous(),
            "topk_weights": unused if weights is None else weights.contiguous().view(torch.int32),
        }

    def _over_rows(self, received: Received) -> tuple[int, dict[str, Any]]:
        """The programs that share the received rows, and the arguments that tell them how."""
        groups, rows = (1, *received.x.shape[:-1])[-2:]
        counted = received.counts is not None
        counts = self._shared["seen"] if received.counts is None else received.counts.contiguous()
        shape = {"N": rows, "G": groups, "GP": _power_of_2(groups)}
        return min(groups * rows, _ROW_PROGRAMS), {"counts": counts, "COUNTED": counted, **shape}

    def _totals(self, totals: torch.Tensor | None) -> dict[str, Any]:
        """The arguments with which `experts` checks the library's counts."""
        if totals is None:
            return {"TOTALS": 0, "totals": self._shared["seen"]}
        if totals.is_cpu:
            # A clone is never pinned, so CUDA reads it now and the back end may reuse the original.
            totals = totals.clone().to(self._device, non_blocking=True)
        return {"TOTALS": len(totals), "totals": totals.contiguous()}

    def _refresh_mask(self, checked: bool) -> None:
        mask = self._exchange.masked() if checked else None
        if mask is not None:
            self._shared["mask"].copy_(mask)

    def _publish(self) -> None:
        """Queue a copy of the counters to where the agent reads them."""
        self._published_s = time.monotonic()
        counters = {**self._exchange.device_counters(), "rows": self._shared["peer_rows"]}
        if (mask := self._exchange.masked()) is not None:
            counters["masked"] = mask.long()
        for name, counter in counters.items():
            torch.from_numpy(self._board.peers[name]).copy_(counter, non_blocking=True)
        if self._on_gpu:
            self._board.slots[Slot.GPU_BYTES] = torch.cuda.memory_reserved()

    def _collect(self) -> None:
        self.on_collect()
        slots = self._board.slots
        untold = slots[Slot.PROGRESS] & at.POINT_MASK & ~slots[Slot.REPORTED_MISMATCHES]
        for check in Check if untold else ():
            if untold >> check & 1:
                self._tell(self._exhibit(check))

    def _exhibit(self, check: Check) -> Exhibit | WrongCount:
        shapes, recipe = self._shared, self._recipe
        position, microbatch, row, expert = shapes["notes"][check].tolist()
        now = recipe.round_at(position, microbatch)
        if check is Check.COUNT:
            delivered = int(shapes["exhibits"][check, 0])
            return WrongCount(now, expert if expert >= 0 else None, row, delivered)
        pairs, rest = np.split(shapes["exhibits"][check].numpy(), [shapes["H2"]])
        as_fp8 = recipe.fp8 and (
            check is Check.RECEIVED or (check is Check.SENT and not self._casts)
        )
        routing = rest[shapes["SP"] :][: 2 * recipe.num_topk]
        routed = check is Check.RECEIVED and not self._by_expert
        has_expert = self._by_expert and check not in (Check.SENT, Check.COMBINED)
        masked = np.flatnonzero(rest[: shapes["R"]]) if check is Check.COMBINED else rest[:0]
        return Exhibit(
            check=check,
            round=now,
            row=row,
            expert=expert if has_expert else None,
            elements=pairs.astype(np.int16).view(np.uint8) if as_fp8 else pairs.view(np.uint16),
            scales=rest[: recipe.scale_words].view(np.float32) if as_fp8 else None,
            topk_idx=routing[: recipe.num_topk] if routed else None,
            topk_weights=routing[recipe.num_topk :].view(np.float32) if routed else None,
            masked=tuple(masked.tolist()),
        )

    def _measure_clock(self) -> None:
        """The offset of the reading that was taken in the shortest time."""
        reading, samples = self._shared["notes"][0], []
        for _ in range(8):
            before = time.monotonic_ns()
            kernels.read_clock[(1,)](reading, num_warps=1)
            if self._on_gpu:
                torch.cuda.current_stream().synchronize()
            after = time.monotonic_ns()
            samples.append((after - before, (before + after) // 2 - int(reading[0])))
        self._board.slots[Slot.DEVICE_CLOCK_OFFSET_NS] = min(samples)[1]


def _pairs(rows: torch.Tensor) -> torch.Tensor:
    dtype = torch.int32 if rows.element_size() == 2 else torch.int16
    return rows.contiguous().view(dtype) if rows.numel() else rows.new_empty(0, dtype=dtype)


def _power_of_2(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()
