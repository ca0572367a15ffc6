"""Collectives and copies beside each dispatch, with every word of them checked."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from stress.kinds import Phase
from stress.scenario.neighbours import Transfer
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.neighbours.lanes import Lane
from stress.targets.synthetic.rank.neighbours.words import Pattern, Report, wrong_word

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Each round adds this to every word that is sent. It is odd, so a stale word tells its age.
_ROUND_FACTOR = 0x3C6EF35F
_OLDEST_STALE = 256
# Who adds to one part of a buffer: pairs of a sender and the index of its part.
_Addends = list[tuple[int, int]]


class Side:
    """One rank's side traffic. The host never waits for the GPU, so a CUDA graph can hold it."""

    def __init__(
        self,
        scenario: Scenario,
        rank: int,
        device: torch.device,
        group: dist.ProcessGroup | None,
        lane: Lane,
        report: Report,
    ) -> None:
        spec = scenario.workload.side_traffic
        assert spec is not None
        self.when = spec.when_on(rank)
        self._rank, self._ranks, self._layers = rank, scenario.topology.ranks, scenario.model.layers
        self._operations, self._group, self._lane = spec.operations, group, lane
        self._report = report
        pattern = Pattern(spec.size, scenario.seed, device)
        self._sent, self._received = (
            _Buffer(pattern, self._ranks, [parts(one) for one in spec.operations])
            for parts in (self._sent_parts, self._received_parts)
        )
        self._staging = torch.empty(
            pattern.words, dtype=torch.int32, pin_memory=device.type == "cuda"
        )
        # That of the warm-up is -1.
        self._round = torch.full((1,), -2, device=device)
        self._stamp = torch.zeros(1, dtype=torch.int32, device=device)
        self._untold = {"side_sent": self._sent, "side_received": self._received}

    def prepare(self) -> torch.Tensor:
        """Fills what this round sends, and returns it as one row."""
        self._round += 1
        self._stamp += _ROUND_FACTOR
        self._sent.words.copy_(self._sent.due(self._stamp))
        return self._sent.words.view(1, -1)

    def start(self) -> None:
        self._lane.start(self._transfer)

    def join(self) -> None:
        self._lane.join()

    def check(self) -> None:
        for buffer in (self._sent, self._received):
            buffer.check(self._stamp, self._round)
        self.collect()

    def collect(self) -> None:
        """Reports the first wrong word of each buffer, once it has reached the host."""
        for name in [name for name, buffer in self._untold.items() if buffer.note[-1]]:
            self._report({"buffer": name, **self._describe(self._untold.pop(name))})

    def _sent_parts(self, operation: Transfer) -> list[_Addends]:
        sent, _ = operation.parts(self._ranks)
        return [[(self._rank, part)] for part in range(sent)]

    def _received_parts(self, operation: Transfer) -> list[_Addends]:
        rank, everyone = self._rank, range(self._ranks)
        return {
            Transfer.ALL_GATHER: [[(sender, 0)] for sender in everyone],
            Transfer.ALL_REDUCE: [[(sender, 0) for sender in everyone]],
            Transfer.REDUCE_SCATTER: [[(sender, rank) for sender in everyone]],
            Transfer.ALL_TO_ALL: [[(sender, rank)] for sender in everyone],
            Transfer.SEND_RECV: [[((rank - 1) % self._ranks, 0)]],
            Transfer.COPY: [[(rank, 0)]],
        }[operation]

    def _transfer(self) -> None:
        group, buffers = self._group, (self._sent.by_operation, self._received.by_operation)
        for operation, sent, received in zip(self._operations, *buffers, strict=True):
            if operation is Transfer.ALL_GATHER:
                _all_gather(received, sent, group)
            elif operation is Transfer.ALL_REDUCE:
                dist.all_reduce(received.copy_(sent), group=group)
            elif operation is Transfer.REDUCE_SCATTER:
                _reduce_scatter(received, sent, group=group)
            elif operation is Transfer.ALL_TO_ALL:
                dist.all_to_all_single(received, sent, group=group)
            elif operation is Transfer.SEND_RECV:
                send = dist.P2POp(dist.isend, sent, (self._rank + 1) % self._ranks, group)
                receive = dist.P2POp(dist.irecv, received, (self._rank - 1) % self._ranks, group)
                for work in dist.batch_isend_irecv([send, receive]):
                    work.wait()
            else:
                self._staging.copy_(sent, non_blocking=True)
                received.copy_(self._staging, non_blocking=True)

    def _describe(self, buffer: "_Buffer") -> dict[str, Any]:
        number, index, seen, due, _ = buffer.note.tolist()
        part, element = divmod(index, buffer.words.shape[1])
        operation, addends = buffer.parts[part]
        senders = [sender for sender, _ in addends]
        where = f"the side {self._operations[operation]}"
        if buffer is self._sent:
            where = f"this rank's own send buffer of {where}"
        elif len(senders) == 1:
            where = f"rank {senders[0]}'s part of {where}"
        found = wrong_word(where, element, seen, due)
        age = (due - seen) * pow(_ROUND_FACTOR, -1, 2**32) % 2**32
        if age <= _OLDEST_STALE * len(senders):
            found |= {"mismatch": "stale", "message": f"{found['message']}: an earlier round's"}
        step, layer = divmod(number, self._layers) if number >= 0 else (None, None)
        return found | {
            "phase": Phase.WARMUP if step is None else Phase.SIDE_TRAFFIC,
            "step": step,
            "layer": layer,
            "sender": senders[0] if len(senders) == 1 else None,
            "senders": senders,
        }


class _Buffer:
    """The parts of all operations, one after another, so that one check covers them."""

    def __init__(self, pattern: Pattern, ranks: int, operations: list[list[_Addends]]) -> None:
        self.parts = [(index, one) for index, parts in enumerate(operations) for one in parts]

        def total(operation: int, addends: _Addends) -> torch.Tensor:
            numbers = ((operation * ranks + sender) * ranks + part for sender, part in addends)
            return functools.reduce(torch.add, (pattern.parts([number]) for number in numbers))

        self._base = torch.cat([total(*part) for part in self.parts])
        self._addends = self._base.new_tensor([[len(addends)] for _, addends in self.parts])
        self.words = torch.zeros_like(self._base)
        self.by_operation = [one.view(-1) for one in self.words.split([*map(len, operations)])]
        self._on_gpu = self.words.is_cuda
        # Of the first wrong word: its round, index, value and right value, and then a 1.
        self._first = torch.zeros(5, dtype=torch.int64, device=self.words.device)
        self._on_host = torch.zeros(5, dtype=torch.int64, pin_memory=self._on_gpu)
        self.note = self._on_host.numpy()

    def due(self, stamp: torch.Tensor) -> torch.Tensor:
        return self._base + self._addends * stamp

    def check(self, stamp: torch.Tensor, number: torch.Tensor) -> None:
        seen, due = self.words.view(-1), self.due(stamp).view(-1)
        if not self._on_gpu and torch.equal(seen, due):
            return
        found, index = (seen != due).view(torch.uint8).max(dim=0, keepdim=True)
        note = torch.cat([number, index, seen[index].long(), due[index].long(), found.long()])
        self._first.copy_(torch.where(self._first[-1:] != 0, self._first, note))
        self._on_host.copy_(self._first, non_blocking=True)
