"""Captures a step as a CUDA graph, in one variant for each set of checks and faults it can have."""

import torch

from stress.faults.injector import Due, Injector
from stress.rank.rounds import Rounds
from stress.scenario.schema import Scenario


class Graphs:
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
