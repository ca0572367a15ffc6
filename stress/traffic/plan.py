"""Every group's batch in every step, padded as the engines pad. It depends on the scenario alone.

Arrivals are timed in steps and not in seconds, so a slow host runs the same plan as a fast one.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stress.scenario.schema import Scenario
from stress.traffic.arrivals import Request, arrivals
from stress.traffic.scheduler import GroupBatch, GroupScheduler


@dataclass(frozen=True)
class Step:
    index: int
    # By attention group.
    batches: tuple[GroupBatch, ...]
    padded: tuple[int, ...]
    # The graph bucket that every group is padded to, if there is one.
    bucket: int | None

    @property
    def prefill(self) -> bool:
        return any(batch.prefills for batch in self.batches)


class Plan(Iterator[Step]):
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._spec = spec = scenario.scheduler
        self.sizes = sizes = spec.sized_for(scenario.topology.ranks)
        self._groups = [GroupScheduler(spec, sizes.prefill_chunk) for _ in range(sizes.groups)]
        self._arrivals = arrivals(scenario)
        self._coming = next(self._arrivals, None)
        self._dropped: dict[int, list[tuple[int, Request]]] = {}
        for index, fault in enumerate(scenario.faults):
            if fault.added_request is not None and fault.firing_rank is not None:
                request = Request(fault.step, *fault.added_request, index)
                due = self._dropped.setdefault(fault.step, [])
                due.append((fault.firing_rank // spec.attention_tp, request))
        self._index = self._clock = self._turn = 0
        self.arrived = self.turned_away = 0
        # The first request that was too long for the KV budget, and its step.
        self.too_long: tuple[int, Request] | None = None

    @property
    def finished(self) -> int:
        return sum(group.finished for group in self._groups)

    def __next__(self) -> Step:
        for group, request in self._dropped.get(self._index, ()):
            self._add(group, request)
        # An engine with nothing to do takes no steps, so the wait for a request is left out.
        if self._coming is not None and all(group.idle for group in self._groups):
            self._clock = max(self._clock, self._coming.arrival)
        while self._coming is not None and self._coming.arrival <= self._clock:
            self._add(self._turn, self._coming)
            self._turn = (self._turn + 1) % len(self._groups)
            self._coming = next(self._arrivals, None)
        step = self.step_of(self._index, [group.step() for group in self._groups])
        self._index += 1
        self._clock += 1
        return step

    def step_of(self, index: int, batches: Sequence[GroupBatch]) -> Step:
        spec, buckets = self._spec, self.sizes.buckets
        tokens = [max(batch.tokens, int(spec.idle_batch == "dummy")) for batch in batches]
        tokens = [count + -count % spec.attention_tp for count in tokens]
        most, prefill = max(tokens), any(batch.prefills for batch in batches)
        bucket = None
        if buckets and 0 < most <= buckets[-1] and (spec.mixed_batches or not prefill):
            bucket = buckets[bisect.bisect_left(buckets, most)]
        if bucket or spec.pads_to_largest(tokens, prefill, self._scenario.workload.microbatches):
            tokens = [bucket or most] * len(tokens)
        return Step(index, tuple(batches), tuple(tokens), bucket)

    def rank_tokens(self, step: Step) -> list[int]:
        """What each rank dispatches in one call: its share of its group's padded batch."""
        size = self._spec.attention_tp
        parts = size * self._scenario.workload.microbatches
        return [-(-tokens // parts) for tokens in step.padded for _ in range(size)]

    def broken_rule(self, step: Step, group: int) -> str | None:
        """The first of the scheduler's invariants that this group's batch breaks."""
        spec, batch, padded = self._spec, step.batches[group], step.padded[group]
        if not batch.tokens and spec.idle_batch == "dummy":
            requests = padded if spec.dummy_requests == "padded" else 1
            if requests > spec.max_num_seqs:
                return (
                    f"an idle rank's dummy batch is padded to {padded:,} tokens and taken for as "
                    f"many requests, which is over max_num_seqs, {spec.max_num_seqs:,}"
                )
        budgeted = batch.tokens if spec.mixed_batches or batch.prefills else 0
        for what, count, limit, name in (
            ("requests", batch.requests, spec.max_num_seqs, "max_num_seqs"),
            ("tokens", budgeted, self.sizes.prefill_chunk, "prefill_chunk"),
            ("KV tokens", batch.kv_tokens, spec.kv_tokens, "kv_tokens"),
            ("tokens", batch.tokens, padded, "its padded size"),
            ("padded tokens", padded, self.sizes.most_tokens, "the size of the buffers"),
        ):
            if count > limit:
                return f"a batch has {count:,} {what}, which is over {name}, {limit:,}"
        if padded % spec.attention_tp:
            return f"{padded:,} padded tokens do not divide among {spec.attention_tp} ranks"
        if (step.bucket or spec.padding == "max") and padded != max(step.padded):
            return f"a batch is padded to {padded:,} tokens, and another to {max(step.padded):,}"
        return None

    def _add(self, group: int, request: Request) -> None:
        self.arrived += 1
        if not self._groups[group].add(request):
            self.turned_away += 1
            if self.too_long is None and request.prompt + request.output > self._spec.kv_tokens:
                self.too_long = (self._index, request)
