"""The steps of a run with requests: sync, then attention and a round in each layer."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from stress.backends.protocol import Exchange, Received
from stress.fields.steps import Operation
from stress.kinds import Phase
from stress.markers.load import Load
from stress.markers.position import Point
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.compute.layer import Layer
from stress.targets.synthetic.rank.compute.operations import Operations
from stress.targets.synthetic.rank.injector import Due, Injector
from stress.targets.synthetic.rank.rounds import Rounds
from stress.targets.synthetic.rank.step_sync import BatchMismatch, StepSync
from stress.targets.synthetic.rank.work import Work
from stress.traffic.plan import Plan, Step
from stress.traffic.scheduler import GroupBatch

if TYPE_CHECKING:
    from stress.targets.synthetic.rank.graphs import Pieces

T = TypeVar("T")

_WARMUP_TOKENS = 8
_DUMMY = GroupBatch(decodes=(1,))


class Serving(Rounds):
    def __init__(
        self, scenario: Scenario, library: Exchange, work: Work, injector: Injector, sync: StepSync
    ) -> None:
        super().__init__(library, work, injector, scenario.workload.microbatches == 2)
        self._scenario = scenario
        self._library = library
        self._sync = sync
        self._plan = Plan(scenario)
        self._rank, device = library.setup.rank, library.setup.device
        self._group = self._rank // scenario.scheduler.attention_tp
        syncs = scenario.compute.sync and device.type == "cuda"
        self._operations = Operations(syncs, injector.end_of)
        self._compute = Layer(scenario, self._rank, device, self._operations)
        self._pieces: Pieces | None = None
        self._tokens = 0

    def warm_up(self) -> None:
        """A prefill and a decode, so that both modes of a library compile their kernels."""
        scenario, sizes = self._scenario, self._plan.sizes
        tokens = min(_WARMUP_TOKENS, sizes.prefill_chunk, scenario.capacity)
        decodes = (_WARMUP_TOKENS,) * min(tokens, scenario.scheduler.max_num_seqs)
        self._compute.warm_up()
        for index, batch in enumerate((GroupBatch(prefills=((1, tokens),)), GroupBatch(decodes))):
            step = self._plan.step_of(index, [batch] * sizes.groups)
            self._begin(step)
            self._run_layer(0, step, checked=True)
            if scenario.workload.check_every > 1:
                self._run_layer(1, step, checked=False)
            self._work.end_step()

    def capture(self) -> None:
        """As the engines do: each bucket is run once and then captured, the largest first."""
        from stress.targets.synthetic.rank.graphs import Pieces

        scenario, sizes = self._scenario, self._plan.sizes
        pieces = Pieces(self._work, self._injector)
        self._captured_mode = self._exchange
        checks = (True,) if scenario.workload.check_every == 1 else (True, False)
        for bucket in reversed(sizes.buckets):
            batch = GroupBatch(decodes=(1,) * bucket)
            self._reshape(Step(0, (batch,) * sizes.groups, (bucket,) * sizes.groups, bucket))
            self._compute.attend(bucket)
            self._compute.shared_experts(self._tokens)
            if self._operations.sync:
                continue
            if self._compute.has_experts and scenario.model.shared_experts:
                pieces.capture((bucket,), partial(self._compute.shared_experts, self._tokens))
            if scenario.backend_info.can_capture and self._tokens <= scenario.capacity:
                for self._layer in range(scenario.model.layers):
                    for self._checked in checks:
                        pieces.capture((bucket, self._layer, self._checked), self._round)
        self._pieces = pieces

    def next_step(self, checked: bool, due: Due) -> None:
        step, self._due = next(self._plan), due
        for index in step.batches[self._group].faults:
            self._injector.prompt_started(index)
        self._begin(step)
        for layer in range(self._scenario.model.layers):
            self._run_layer(layer, step, checked)
        self._work.end_step()

    def _begin(self, step: Step) -> None:
        # A mismatch is described by the token counts of its own step.
        self._work.drain()
        self._layer = 0
        self._skips(Phase.SYNC)
        self._work.mark_now(0, Point.SYNC_ENTER)
        self._sync.agree_on(step)
        if broken := self._plan.broken_rule(step, self._group):
            raise BatchMismatch(broken)
        self._exchange = self._library.for_step(step.prefill)
        self._work.mark_now(0, Point.SYNC_EXIT)
        self._reshape(step)

    def _reshape(self, step: Step) -> None:
        tokens, batch = self._plan.rank_tokens(step), step.batches[self._group]
        self._work.reshape(self._exchange, tokens)
        self._tokens = tokens[self._rank]
        if not batch.tokens and self._scenario.scheduler.idle_batch == "dummy":
            batch = _DUMMY
        self._load = _load_of(batch, step.padded[self._group]).pack()
        if self._compute.attention is not None:
            self._compute.attention.plan(batch)

    def _run_layer(self, layer: int, step: Step, checked: bool) -> None:
        self._layer, self._checked = layer, checked
        work, pieces = self._work, self._pieces
        self._skips(Phase.ATTENTION)
        work.mark_now(layer, Point.ATTENTION_ENTER, self._load)
        addend = self._compute.attend(step.padded[self._group])
        # Their time goes with the rank's own tokens, as that of attention does.
        if not (pieces and pieces.replay((step.bucket,))):
            self._compute.shared_experts(self._tokens)
        work.mark_now(layer, Point.ATTENTION_EXIT)
        if self._scenario.scheduler.attention_tp > 1:
            work.mark_now(layer, Point.SYNC_ENTER_TP)
            if self._compute.attention is not None:
                with self._operations(Operation.ALL_REDUCE):
                    self._sync.all_reduce(addend)
            work.mark_now(layer, Point.SYNC_EXIT_TP)
        # A step with a fault in it runs the same kernels with no graph.
        replays = pieces and not self._due and self._exchange is self._captured_mode
        if not (pieces and replays and pieces.replay((step.bucket, layer, checked))):
            self._round()

    def _call(self, enter: Point, call: Callable[[], T], leave: Point) -> T:
        def named() -> T:
            with self._operations(Operation(enter.phase.value)):
                return call()

        return super()._call(enter, named, leave)

    def _experts(self, enter: Point, received: Received, leave: Point) -> torch.Tensor:
        self._mark(enter)
        rows = self._work.experts(self._layer, enter.microbatch, received, self._checked)
        self._work.flush()
        self._compute.routed_experts(received, self._exchange.layout == "expert", self._tokens)
        self._mark(leave)
        return rows


def _load_of(batch: GroupBatch, padded: int) -> Load:
    return Load(
        tokens=padded,
        prefills=len(batch.prefills),
        prefill_pairs=sum(new * (cached + new) for cached, new in batch.prefills),
        prefill_keys=sum(map(sum, batch.prefills)),
        decode_keys=sum(batch.decodes),
        longest_decode=max(batch.decodes, default=0),
    )
