"""What a rank computes in a layer. It takes real time, and the checked rows never depend on it."""

from collections.abc import Callable

import torch

from stress.backends.protocol import Received
from stress.fields.steps import Operation
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.compute import libraries
from stress.targets.synthetic.rank.compute.attention import Attention, Gqa, Mla, weights
from stress.targets.synthetic.rank.compute.metadata import GuardedMetadata, Metadata
from stress.targets.synthetic.rank.compute.operations import Operations

Linear = Callable[[torch.Tensor], torch.Tensor]

# An expert takes its rows in slabs, so a hot one needs no more memory than a cold one.
_SLAB_ROWS = 2048


class Layer:
    """One set of weights stands for every layer and every expert."""

    def __init__(
        self, scenario: Scenario, rank: int, device: torch.device, operations: Operations
    ) -> None:
        self._scenario = scenario
        self._operations = operations
        model, compute = scenario.model, scenario.compute
        torch.manual_seed((scenario.seed + rank) % 2**63)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        rows = max(scenario.sizes.most_tokens, _SLAB_ROWS)
        rows = 0 if compute.attention == compute.gemm == "none" else rows
        self._x = x = torch.randn(rows, model.hidden, dtype=dtype, device=device)
        self.attention: Attention | None = None
        if compute.attention != "none":
            metadata = (GuardedMetadata if scenario.guard_pages else Metadata)(device)
            kind = Mla if model.attention == "mla" else Gqa
            self.attention = kind(scenario, x, metadata, operations)
        self.has_experts = compute.gemm != "none"
        if self.has_experts:
            linear = libraries.Fp8Linear if compute.gemm == "deepgemm" else _torch_linear
            self._gate_and_up: Linear = linear(weights(2 * model.intermediate, model.hidden, x))
            self._down: Linear = linear(weights(model.hidden, model.intermediate, x))

    def warm_up(self) -> None:
        for rows in libraries.GEMM_ROWS if self._scenario.compute.gemm == "deepgemm" else ():
            with self._operations(Operation.ROUTED_EXPERTS):
                self._expert(rows)

    def attend(self, tokens: int) -> torch.Tensor:
        x = self._x[:tokens]
        return x if self.attention is None or not tokens else self.attention(x)

    def shared_experts(self, tokens: int) -> None:
        if self.has_experts:
            with self._operations(Operation.SHARED_EXPERTS):
                for _ in range(self._scenario.model.shared_experts):
                    self._expert(tokens)

    def routed_experts(self, received: Received, by_expert: bool, tokens: int) -> None:
        """`tokens` is each rank's batch, which is all that a graph can go by."""
        if self.has_experts:
            loads = self._loads(received, by_expert, tokens)
            with self._operations(Operation.ROUTED_EXPERTS):
                for rows in loads:
                    self._expert(rows)

    def _loads(self, received: Received, by_expert: bool, tokens: int) -> list[int]:
        local, counts = self._scenario.experts_per_rank, received.counts
        if self._x.is_cuda and torch.cuda.is_current_stream_capturing():
            return [-(-tokens * self._scenario.model.num_topk // local)] * local
        # What a broken library returns is for the checks to find, so it is only clamped here.
        rows = received.x.shape[-2]
        if by_expert:
            return [rows] * local if counts is None else counts.clamp(0, rows).tolist()
        assert received.topk_idx is not None
        chosen = received.topk_idx[: rows if counts is None else max(0, int(counts[0]))]
        return (chosen.flatten().clamp(-1, local) + 1).bincount()[1 : local + 1].tolist()

    def _expert(self, rows: int) -> None:
        for done in range(0, rows, _SLAB_ROWS):
            gate, up = self._gate_and_up(self._x[: min(_SLAB_ROWS, rows - done)]).chunk(2, dim=1)
            self._down(torch.nn.functional.silu(gate) * up)


def _torch_linear(weight: torch.Tensor) -> Linear:
    return lambda x: x @ weight.T
