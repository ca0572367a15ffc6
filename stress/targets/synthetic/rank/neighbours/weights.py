"""A rank's expert weights, and their move to the slots of a new map."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.neighbours.words import Pattern, wrong_word
from stress.traffic.placement import ExpertMap, first_map, sources


class Weights:
    """They arrive in a spare buffer, so that those in use stay as they are until the switch."""

    def __init__(
        self,
        scenario: Scenario,
        rank: int,
        device: torch.device,
        group: dist.ProcessGroup,
        wire: torch.device,
    ) -> None:
        """`wire` is where the group's library needs what it sends."""
        spec, model = scenario.workload.rebalance, scenario.model
        assert spec is not None
        self._rank, self._per_rank, self._experts = (
            rank,
            scenario.experts_per_rank,
            model.num_experts,
        )
        self._own = slice(rank * self._per_rank, (rank + 1) * self._per_rank)
        self._group, self._wire = group, wire
        self._pattern = Pattern(spec.expert_size, scenario.seed, device)
        # [layers, local experts, words]
        self.held = torch.stack([self._due(n, first_map(model)) for n in range(model.layers)])
        self._spare = torch.zeros_like(self.held)

    def stage(self, old: ExpertMap, new: ExpertMap) -> list[dict[str, Any]]:
        """Layer by layer. Returns what was wrong in those that it sent from, and in the new."""
        source = sources(old, new, self._per_rank)
        found = []
        for layer, (held, spare) in enumerate(zip(self.held, self._spare, strict=True)):
            self._move(held, spare, source)
            found += self._check("weights_sent", held, layer, old, np.arange(len(old)))
            found += self._check("weights_received", spare, layer, new, source)
        return found

    def switch(self) -> None:
        self.held.copy_(self._spare)

    def _move(self, held: torch.Tensor, spare: torch.Tensor, source: NDArray[Any]) -> None:
        """One message each way for each pair of ranks. A rank with no move makes no call."""
        sender, row = np.divmod(source, self._per_rank)
        receiver, slot = np.divmod(np.arange(len(source)), self._per_rank)
        ours, wanted = sender == self._rank, receiver == self._rank
        calls, arrivals = [], []
        for peer in np.union1d(receiver[ours], sender[wanted]).tolist():
            outgoing = held[row[ours & (receiver == peer)].tolist()]
            slots = slot[wanted & (sender == peer)].tolist()
            if peer == self._rank:
                arrivals.append((slots, outgoing))
                continue
            if len(outgoing):
                calls.append(dist.P2POp(dist.isend, outgoing.to(self._wire), peer, self._group))
            if slots:
                incoming = held.new_zeros((len(slots), held.shape[1]), device=self._wire)
                calls.append(dist.P2POp(dist.irecv, incoming, peer, self._group))
                arrivals.append((slots, incoming))
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()
        for slots, incoming in arrivals:
            spare[slots] = incoming.to(spare.device)

    def _due(self, layer: int, expert_map: ExpertMap) -> torch.Tensor:
        return self._pattern.parts(
            [layer * self._experts + e for e in expert_map[self._own].tolist()]
        )

    def _check(
        self,
        buffer: str,
        seen: torch.Tensor,
        layer: int,
        expert_map: ExpertMap,
        source: NDArray[Any],
    ) -> list[dict[str, Any]]:
        due = self._due(layer, expert_map)
        if torch.equal(seen, due):
            return []
        row, element = divmod(int((seen != due).view(torch.uint8).argmax()), seen.shape[1])
        expert, sender = expert_map[self._own][row], int(source[self._own][row]) // self._per_rank
        whose = "this rank's own" if sender == self._rank else f"rank {sender}'s"
        where = f"{whose} copy of the weights of expert {expert}"
        found = wrong_word(where, element, int(seen[row, element]), int(due[row, element]))
        origin = {"row": row, "sender": sender, "senders": [sender]}
        return [{**found, **origin, "buffer": buffer, "layer": layer}]
