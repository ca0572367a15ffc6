"""The recipe once more in plain torch, a token at a time, and a bench that plays a rank's peers."""

import time

import numpy as np
import torch

from stress.backends.protocol import Exchange, Received, Setup
from stress.markers import position as at
from stress.markers.board import Board
from stress.markers.position import Point, Stage
from stress.markers.ring import RingWriter
from stress.targets.synthetic.rank.host_work import HostWork
from stress.targets.synthetic.rank.recipe import Recipe

WORD = 2**32 - 1
# A board stays registered with the GPU, so its memory must never be unmapped.
_BOARDS = []


def mix(word):
    word = (word ^ word >> 16) * 0x85EBCA6B & WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & WORD
    return word ^ word >> 16


class Token:
    def __init__(self, recipe, step, layer, rank, index):
        round_id = ((step + 2) * recipe.layers + layer) * 2 & WORD
        key = mix(mix(recipe.seed + round_id * 0x9E3779B1 & WORD) ^ (rank << 20 | index))
        window = torch.tensor(recipe.table[key % 2**14 * 16 :][: recipe.hidden].astype(np.int32))
        if recipe.fp8:
            self.values = window.to(torch.uint8).view(torch.float8_e4m3fn).float()
        else:
            self.values = window.to(torch.int16).view(torch.bfloat16).float()
        identity = round_id << 32 | rank << 20 | index
        for element in range(16):
            nibble = identity >> 4 * element & 15
            self.values[element] = (1 + nibble % 8 / 8) * (-1 if nibble >= 8 else 1)
        blocks = range(recipe.hidden // 128)
        self.scales = torch.tensor([2.0 ** (((key >> 28) + 3 * b) % 8 - 4) for b in blocks])
        self.scale_words = self.scales
        if recipe.ue8m0:
            self.scale_words = (self.scales.log2() + 127).to(torch.uint8).view(torch.int32)
        pool = recipe.pool
        table = pool.tables[layer % len(pool.tables)]
        chosen = table[(key >> 14) % len(table)].tolist()
        self.experts = [(expert + pool.shift(step)) % pool.num_experts for expert in chosen]
        self.weights = [1.0 + (key >> slot % 32 & 1) for slot in range(len(chosen))]
        self.rank, self.index = rank, index


class Bench:
    """One rank's `Work` in a round. The test stands where the library would."""

    def __init__(self, scenario, device, kernels, layout="token", rank=1, masked=None):
        self.recipe, self.rank, self.device = Recipe(scenario), rank, torch.device(device)
        self.scenario, self.sorts = scenario, layout == "sorted"
        self.by_expert, self.masked = layout == "expert", masked or ()
        self.board, self.found = Board.create(scenario.topology.ranks), []
        _BOARDS.append(self.board)
        self.local = range(rank * scenario.experts_per_rank, (rank + 1) * scenario.experts_per_rank)
        shared = (self.recipe, self._exchange(scenario, masked), self.board, self.found.append)
        if kernels:
            from stress.targets.synthetic.rank.device_work import DeviceWork

            self.work = DeviceWork(*shared, 1)
        else:
            self.work = HostWork(*shared, RingWriter(self.board.host_ring))
        self.step = self.layer = 0
        self.work.mark_stage(at.pack(Stage.STEPS))

    def tokens(self, rank, step=None):
        step = self.step if step is None else step
        indices = range(self.recipe.tokens[rank])
        return [Token(self.recipe, step, self.layer, rank, index) for index in indices]

    def arrivals(self, step=None):
        """(token, local expert) for each row that is due here. The expert is 0 in layout token."""
        ranks = [rank for rank in range(len(self.recipe.tokens)) if rank not in self.masked]
        rows = []
        for token in (token for rank in ranks for token in self.tokens(rank, step)):
            here = [e - self.local.start for e in token.experts if e in self.local]
            rows += [(token, expert) for expert in (here if self.by_expert else [0] * bool(here))]
        return rows[::-1]

    def received(self, arrivals):
        recipe, experts = self.recipe, len(self.local) if self.by_expert else 1
        shape = (experts, int(recipe.tokens.sum()) + 2)
        x = torch.full((*shape, recipe.hidden), 3.0)
        # Column-major, as DeepEP's low-latency scales are.
        dtype = torch.int32 if recipe.ue8m0 else torch.float32
        scales = torch.zeros(experts, recipe.scale_words, shape[1], dtype=dtype).transpose(1, 2)
        indices = torch.zeros(*shape, recipe.num_topk, dtype=torch.int64)
        weights, counts = torch.zeros(indices.shape), [0] * experts
        for token, expert in arrivals:
            slot = expert, counts[expert]
            local = [e - self.local.start if e in self.local else -1 for e in token.experts]
            x[slot], scales[slot] = token.values, token.scale_words[: recipe.scale_words]
            listed = list(zip(local, token.weights, strict=True))
            if self.sorts:
                listed.sort(key=lambda pair: (pair[0] < 0, pair[0]))
            indices[slot], weights[slot] = torch.tensor(listed).T
            counts[expert] += 1
        parts = {"x": x.to(torch.float8_e4m3fn if recipe.fp8 else torch.bfloat16)}
        parts |= {"scales": scales} if recipe.fp8 else {}
        if not self.by_expert:
            parts |= {"topk_idx": indices, "topk_weights": weights}
            parts = {name: tensor[0] for name, tensor in parts.items()}
            chosen = [e for token, _ in arrivals for e in token.experts]
            parts["expert_totals"] = torch.tensor([chosen.count(e) for e in self.local]).cumsum(0)
        parts["counts"] = torch.tensor(counts, dtype=torch.int32)
        return Received(**{name: tensor.to(self.device) for name, tensor in parts.items()})

    def addend(self, token, rank):
        per_rank = len(self.local)
        pairs = zip(token.experts, token.weights, strict=True)
        gain = sum(w * self.recipe.gains[e] for e, w in pairs if e // per_rank == rank)
        return token.values.sign() * float(gain)

    def combined(self):
        ranks = [rank for rank in range(len(self.recipe.tokens)) if rank not in self.masked]
        sums = [sum(self.addend(token, r) for r in ranks) for token in self.tokens(self.rank)]
        rows = torch.stack(sums) if sums else torch.zeros(0, self.recipe.hidden)
        return rows.bfloat16().to(self.device)

    def round(self, received=None, combined=None, meddle=lambda batch, rows: None):
        """Returns the batch and the expert outputs."""
        work, layer = self.work, self.layer
        batch = work.prepare(layer, 0)
        received = self.received(self.arrivals()) if received is None else received
        work.mark(layer, Point.EXPERTS_ENTER)
        rows = work.experts(layer, 0, received, True)
        work.mark(layer, Point.EXPERTS_EXIT)
        work.flush()
        meddle(batch, rows)
        combined = self.combined() if combined is None else combined
        work.verify(layer, 0, batch, received, rows, combined)
        work.end_step()
        work.drain()
        self.step += 1
        return batch, rows

    def _exchange(self, scenario, masked):
        ranks = scenario.topology.ranks
        flags = [rank in self.masked for rank in range(ranks)]
        mask = torch.tensor(flags, dtype=torch.int32, device=self.device)

        class Absent(Exchange):
            layout = "expert" if self.by_expert else "token"
            casts_to_fp8 = self.by_expert
            sorts_topk = self.sorts
            dispatch = combine = None

            def masked(self):
                return None if masked is None else mask

        setup = Setup(
            rank=self.rank,
            num_ranks=ranks,
            ranks_per_node=ranks,
            num_hosts=1,
            device=self.device,
            hidden=scenario.model.hidden,
            num_experts=scenario.model.physical_experts,
            experts_per_rank=scenario.experts_per_rank,
            num_topk=scenario.model.num_topk,
            max_tokens=scenario.capacity,
            fp8=self.recipe.fp8,
            ue8m0=self.recipe.ue8m0,
            cuda_graph=False,
            share_gpus=False,
            options={},
            timeout_s=1,
            join=None,
        )
        return Absent(setup)


def host_clock():
    """Triton's interpreter has no `globaltimer`."""
    import triton.language as tl

    return tl.full([], time.monotonic_ns(), tl.int64)
