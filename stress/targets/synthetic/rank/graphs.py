"""Captures a step as CUDA graphs: whole, or with requests in the pieces between attentions."""

from collections.abc import Callable, Hashable

import torch

from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.injector import Due, Injector
from stress.targets.synthetic.rank.rounds import Rounds
from stress.targets.synthetic.rank.work import Work


class Graphs:
    """One variant for each set of checks and faults that a step can have."""

    def __init__(self, scenario: Scenario, rounds: Rounds, injector: Injector) -> None:
        self._injector = injector
        self._graphs: dict[tuple[bool, Due], torch.cuda.CUDAGraph] = {}
        # Only one variant runs at a time, and none keeps a result, so they can share memory.
        pool = torch.cuda.graph_pool_handle()
        for due in injector.captured_variants():
            for checked in (True,) if scenario.workload.check_every == 1 else (True, False):
                graph = self._graphs[checked, due] = torch.cuda.CUDAGraph()
                # Thread-local, as the engines capture: NCCL's watchdog thread polls events.
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    injector.fire_in_capture()
                    rounds.step(scenario.model.layers, checked, due, replayed=True)

    def replay(self, checked: bool, due: Due) -> None:
        self._graphs[checked, self._injector.fire_between_replays(due) if due else ()].replay()


class Pieces:
    """Attention stays outside, as in vLLM's piecewise graphs: its work varies within a bucket."""

    def __init__(self, work: Work, injector: Injector) -> None:
        self._work = work
        self._injector = injector
        self._pool = torch.cuda.graph_pool_handle()
        # Each with the batches that it checks.
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, int]] = {}
        # A stream's first GEMM makes its workspace, which no graph may own.
        self._stream = torch.cuda.Stream()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()

    def capture(self, key: Hashable, piece: Callable[[], None]) -> None:
        """Without `torch.cuda.graph`, which would collect garbage for each of thousands."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            self._injector.fire_in_capture()
            piece()
            self._work.flush()
            graph.capture_end()
        self._graphs[key] = graph, self._work.checked_batches
        self._work.checked_batches = 0

    def replay(self, key: Hashable) -> bool:
        """False if there is no such graph."""
        if key not in self._graphs:
            return False
        graph, checked_batches = self._graphs[key]
        self._work.flush()
        graph.replay()
        self._work.checked_batches += checked_batches
        return True
