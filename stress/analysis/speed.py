"""Steps per second, call times, and bandwidth as DeepEP counts it."""

import functools
import math
from collections import Counter
from typing import Any

import numpy as np

from stress.history.records import PhaseRow
from stress.kinds import Phase
from stress.scenario.schema import Scenario
from stress.traffic.routing import draw_pool


class Speed:
    """Running totals of the summaries in `phases`."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._calls: Counter[str] = Counter()
        self._median_sums_s: dict[str, float] = {}
        self._rows = self._counted_batches = 0.0
        self.first_step_s = math.inf
        self._last_step_s = -math.inf
        self._clock = "host"

    def add(self, row: PhaseRow) -> None:
        if row.detail != "summary" or row.p50_s is None or row.exit_s is None:
            return
        self._calls[row.phase] += row.count
        self._median_sums_s[row.phase] = (
            self._median_sums_s.get(row.phase, 0) + row.p50_s * row.count
        )
        self.first_step_s = min(self.first_step_s, row.enter_s)
        self._last_step_s = max(self._last_step_s, row.exit_s)
        self._clock = row.clock
        if row.rows is not None:
            self._rows += row.rows * row.count
            self._counted_batches += row.count

    def figures(self, steps: int, shared_gpu: bool) -> dict[str, Any] | None:
        """Means over ranks. An overlapped call's time includes other work, so it gives no rate."""
        if not steps or self._last_step_s <= self.first_step_s:
            return None
        figures: dict[str, Any] = {
            "shared_gpu": shared_gpu,
            "clock": self._clock,
            "steps_per_s": steps / (self._last_step_s - self.first_step_s),
        }
        for phase, row_bytes in zip(
            (Phase.DISPATCH, Phase.COMBINE), self._row_bytes(), strict=True
        ):
            if not self._calls[phase]:
                continue
            seconds = self._median_sums_s[phase] / self._calls[phase]
            figures[f"{phase}_us"] = seconds * 1e6
            if self._counted_batches and seconds and self._scenario.workload.overlap == "none":
                rows = self._rows / self._counted_batches
                figures[f"{phase}_gb_per_s"] = rows * row_bytes / seconds / 1e9
                if rdma_rows := self._rdma_rows:
                    figures[f"{phase}_rdma_gb_per_s"] = rdma_rows * row_bytes / seconds / 1e9
        return figures

    def _row_bytes(self) -> tuple[int, int]:
        scenario = self._scenario
        dispatch, combine = scenario.row_bytes
        return dispatch + scenario.backend_info.row_header_bytes(scenario), combine

    @functools.cached_property
    def _rdma_rows(self) -> float | None:
        """V1 sends a token once to each node that it has an expert on, its own included."""
        scenario = self._scenario
        group = scenario.backend_info.forwarding_group_ranks
        if group is None or scenario.topology.ranks <= group:
            return None
        if scenario.workload.requests is not None:
            return None
        nodes = np.sort(draw_pool(scenario).experts // (scenario.experts_per_rank * group))
        return float((1 + (np.diff(nodes) != 0).sum(axis=1)).mean() * np.mean(scenario.tokens))
