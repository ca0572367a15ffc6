"""A rank's life: init, warm-up, graph capture and the steps."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from stress.backends.protocol import Exchange
from stress.kinds import Phase
from stress.markers import position as at
from stress.markers.board import Board, Slot
from stress.markers.position import Stage
from stress.markers.ring import RingWriter
from stress.targets.synthetic.rank.compute import libraries
from stress.targets.synthetic.rank.connect import connect, facts_of, group_timeout_s
from stress.targets.synthetic.rank.host_work import HostWork
from stress.targets.synthetic.rank.injector import Injector
from stress.targets.synthetic.rank.job import Job
from stress.targets.synthetic.rank.neighbours.schedule import Neighbours
from stress.targets.synthetic.rank.recipe import Recipe
from stress.targets.synthetic.rank.rounds import Rounds
from stress.targets.synthetic.rank.serving import Serving
from stress.targets.synthetic.rank.step_sync import StepSync
from stress.targets.synthetic.rank.work import Work, blank_batch

Send = Callable[[str, dict[str, Any]], None]


class Loop:
    def __init__(self, job: Job, rank: int, recipe: Recipe, board: Board, send: Send) -> None:
        self._job = job
        self._rank = rank
        self._recipe = recipe
        self._board = board
        self._send = send
        self._injector = Injector(job.scenario, rank, board)
        self._neighbours: Neighbours

    def run(self, listener_fd: int | None) -> None:
        scenario, injector = self._job.scenario, self._injector
        exchange, work, serving = self._init(listener_fd)
        if serving is not None:
            self._serve(exchange, work, serving)
            return
        rounds = Rounds(exchange, work, injector, scenario.workload.microbatches == 2)
        self._warm_up(work, rounds, lambda: _plain_rounds(rounds, scenario.workload.check_every))
        # Only now has every library that loads lazily been loaded.
        self._send("facts", facts_of(exchange))
        if scenario.workload.cuda_graph:
            from stress.targets.synthetic.rank.graphs import Graphs

            graphs = self._stage(
                work, Stage.GRAPH_CAPTURE, lambda: Graphs(scenario, rounds, injector)
            )
            self._steps(work, graphs.replay)
        else:
            self._steps(work, lambda checked, due: rounds.step(scenario.model.layers, checked, due))

    def _serve(self, exchange: Exchange, work: Work, serving: Serving) -> None:
        self._warm_up(work, serving, serving.warm_up)
        self._send("facts", facts_of(exchange, libraries.versions(self._job.scenario)))
        if self._job.scenario.workload.cuda_graph:
            self._stage(work, Stage.GRAPH_CAPTURE, serving.capture)
        self._steps(work, serving.next_step)

    def _init(self, listener_fd: int | None) -> tuple[Exchange, Work, Serving | None]:
        scenario, serves = self._job.scenario, self._job.scenario.workload.requests is not None
        ring = RingWriter(self._board.host_ring)
        self._injector.fire_at_start(Phase.INIT)
        ring.write(at.pack(Stage.INIT), time.monotonic_ns(), -1)
        library = connect(
            self._job,
            self._rank,
            self._board,
            listener_fd,
            self._injector.drops(),
            lambda facts: self._send("facts", facts),
        )
        # With no requests, a batch that the low-latency buffer cannot hold counts as a prefill.
        exchange = library.for_step(not serves and max(scenario.tokens) > scenario.capacity)
        self._send("facts", facts_of(exchange, libraries.versions(scenario)))
        report = partial(self._send, "mismatch")
        shared = (self._recipe, exchange, self._board, report)
        work: Work
        if exchange.needs_gpu:
            from stress.targets.synthetic.rank.device_work import DeviceWork

            work = DeviceWork(*shared, scenario.workload.microbatches)
        else:
            work = HostWork(*shared, ring)
        self._injector.attach(exchange.setup.device, work.flush, work.drain, _oversend(exchange))
        serving = None
        if serves:
            sync = StepSync(library.setup, scenario.scheduler, group_timeout_s(scenario))
            serving = Serving(scenario, library, work, self._injector, sync)
        self._neighbours = Neighbours(
            scenario, library, self._recipe, work, self._injector, self._board, report
        )
        work.mark_stage(at.stage_exit(Stage.INIT))
        return exchange, work, serving

    def _warm_up(self, work: Work, rounds: Rounds, of_rounds: Callable[[], None]) -> None:
        def both() -> None:
            of_rounds()
            self._neighbours.warm_up(rounds)

        self._stage(work, Stage.WARMUP, both)

    def _stage(self, work: Work, stage: Stage, body: Callable[[], Any]) -> Any:
        self._injector.fire_at_start(Phase[stage.name])
        work.mark_stage(at.pack(stage))
        result = body()
        work.drain()
        work.mark_stage(at.stage_exit(stage))
        return result

    def _steps(self, work: Work, run_step: Callable[..., None]) -> None:
        check_every, due_in = self._job.scenario.workload.check_every, self._injector.due_in
        work.mark_stage(at.pack(Stage.STEPS))
        step = 0
        while self._may_start(step, work):
            work.keep_pace(step)
            self._neighbours.before_step(step)
            run_step(step % check_every == 0, due_in(step))
            step += 1
        self._neighbours.finish()
        work.drain()
        work.mark_stage(at.stage_exit(Stage.STEPS), step)
        work.drain()

    def _may_start(self, step: int, work: Work) -> bool:
        """A run of a set duration is held while the driver finds a step at which all can end."""
        slots = self._board.slots
        while step >= slots[Slot.LIMIT] and step < slots[Slot.END]:
            work.drain()
            slots[Slot.HELD] = step + 1
            time.sleep(0.002)
        slots[Slot.HELD] = 0
        if step >= slots[Slot.END]:
            return False
        slots[Slot.STARTED_STEPS] = step + 1
        return True


def _plain_rounds(rounds: Rounds, check_every: int) -> None:
    """Compiles every kernel that the steps will use, those of an unchecked step too."""
    for step in range(at.WARMUP_STEPS):
        rounds.step(layers=1, checked=step % check_every == 0)


def _oversend(exchange: Exchange) -> Callable[[int], object]:
    capacity = exchange.setup.max_tokens
    return lambda extra: exchange.dispatch(blank_batch(exchange, capacity + extra))()
