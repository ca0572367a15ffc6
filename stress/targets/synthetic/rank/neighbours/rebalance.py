"""EPLB on one rank: it counts its tokens' choices, gathers the loads, and switches maps."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from stress.backends.protocol import Batch, Exchange
from stress.kinds import FailureKind, Phase
from stress.markers.board import Board, Slot
from stress.markers.position import Point
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.injector import Injector
from stress.targets.synthetic.rank.neighbours.groups import Groups
from stress.targets.synthetic.rank.neighbours.late_switch import LateSwitches
from stress.targets.synthetic.rank.neighbours.weights import Weights
from stress.targets.synthetic.rank.neighbours.words import Report
from stress.targets.synthetic.rank.recipe import Recipe
from stress.targets.synthetic.rank.work import Work, blank_batch
from stress.traffic.placement import ExpertMap, balanced_map, newcomers


@dataclass(frozen=True)
class _Move:
    step: int
    new: ExpertMap
    # What was wrong in the weights.
    staged: Future[list[dict[str, Any]]]


class Rebalancer:
    def __init__(
        self,
        scenario: Scenario,
        library: Exchange,
        recipe: Recipe,
        work: Work,
        injector: Injector,
        board: Board,
        groups: Groups,
        report: Report,
    ) -> None:
        spec, setup = scenario.workload.rebalance, library.setup
        assert spec is not None
        self._library, self._recipe, self._work = library, recipe, work
        self._injector, self._slots, self._report = injector, board.slots, report
        self._starts, self._steps = spec.starts, scenario.workload.steps
        self._experts = scenario.model.num_experts
        self._rank, self._ranks = setup.rank, setup.num_ranks
        device, on_gpu = setup.device, setup.device.type == "cuda"
        self._group = groups.new(spec.library(on_gpu))
        self._wire = device if spec.library(on_gpu) == "nccl" else torch.device("cpu")
        self._weights = Weights(scenario, setup.rank, device, self._group, self._wire)
        self._late = LateSwitches(scenario, setup, injector, work)
        # By slot, since the last switch.
        self._chosen = torch.zeros(setup.num_experts, dtype=torch.int64, device=device)
        self._one = self._chosen.new_ones(1)
        self._move: _Move | None = None
        self._told: set[str] = set()
        self._votes = groups.new("gloo") if spec.mode == "background" else None
        self._thread = ThreadPoolExecutor(1, "rebalance")
        self._stream = torch.cuda.Stream() if on_gpu else None
        library.experts_moved(recipe.expert_map.tolist())

    def warm_up(self) -> None:
        """Connects every pair of ranks and loads every kernel. It leaves the map as it is."""
        old = self._recipe.expert_map
        self._work.mark_now(0, Point.REBALANCE_ENTER)
        self._work.drain()
        greetings = torch.zeros(self._ranks, device=self._wire)
        dist.all_to_all_single(torch.empty_like(greetings), greetings, group=self._group)
        self._count(blank_batch(self._library, 1))
        self._gather_loads(None)
        self._tell(self._stage(old, np.roll(old, self._recipe.experts_per_rank)), None)
        self._chosen.zero_()
        self._work.mark_now(0, Point.REBALANCE_EXIT)

    def route(self, batch: Batch) -> None:
        """Called with each batch before its dispatch. A graph can hold it."""
        self._count(batch)
        self._late.route(batch)

    def before_step(self, step: int) -> None:
        self._late.catch_up()
        begins = step in self._starts
        if begins or self._move is not None:
            due = self._injector.due_in_rebalance(step) if begins else ()
            self._injector.fire(due, Phase.REBALANCE, 0)
            self._work.mark_now(0, Point.REBALANCE_ENTER)
            # One that is still under way must end before the next begins, and before the run does.
            is_last = step + 1 == self._steps
            if self._move is not None:
                self._switch_if_ready(self._move, step, waits=begins or is_last)
            if begins:
                held = self._weights.held[0]
                self._injector.tamper(due, "sent", Phase.REBALANCE, 0, held, None, None)
                move = self._begin(step)
                if self._votes is None or is_last:
                    self._switch_if_ready(move, step, waits=True)
            self._work.mark_now(0, Point.REBALANCE_EXIT)
        if self._recipe.hot_spot_moves(step):
            self._reroute(self._recipe.expert_map, step)

    def finish(self) -> None:
        """A timed run may end in the middle of a move, whose weights are checked all the same."""
        if self._move is not None:
            self._work.mark_now(0, Point.REBALANCE_ENTER)
            self._is_staged(self._move, waits=True)
            self._work.mark_now(0, Point.REBALANCE_EXIT)

    def _count(self, batch: Batch) -> None:
        choices = batch.topk_idx.view(-1)
        self._chosen.index_add_(0, choices, self._one.expand(len(choices)))

    def _begin(self, step: int) -> _Move:
        self._work.drain()
        old = self._recipe.expert_map
        new = balanced_map(self._gather_loads(step), old, self._recipe.experts_per_rank)
        self._move = _Move(step, new, self._thread.submit(self._stage, old, new))
        return self._move

    def _gather_loads(self, step: int | None) -> NDArray[np.int64]:
        """By logical expert. A seal that is linear in the counts must hold for their sum too."""
        own = np.zeros(self._experts, np.int64)
        np.add.at(own, self._recipe.expert_map, self._chosen.cpu().numpy())
        factors, stamp = 2 * np.arange(self._experts) + 3, (step or 0) + 1
        sums = torch.from_numpy(np.append(own, [own @ factors, stamp])).to(self._wire)
        dist.all_reduce(sums, group=self._group)
        loads, seal = np.split(sums.cpu().numpy(), [self._experts])
        if seal.tolist() != [loads @ factors, stamp * self._ranks]:
            found = {
                "kind": FailureKind.WRONG_RESULT,
                "buffer": "loads",
                "mismatch": "altered",
                "senders": list(range(self._ranks)),
                "message": "the all-reduce of the experts' loads gave a wrong sum",
            }
            self._tell([{**found, "layer": 0}], step)
        return loads

    def _stage(self, old: ExpertMap, new: ExpertMap) -> list[dict[str, Any]]:
        if self._stream is None:
            return self._weights.stage(old, new)
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            found = self._weights.stage(old, new)
        self._stream.synchronize()
        return found

    def _is_staged(self, move: _Move, waits: bool) -> bool:
        """In the background every step votes, so that all ranks switch before the same one."""
        wait([move.staged], None if waits else 0)
        is_ready = move.staged.done()
        found = move.staged.result() if is_ready else []
        if self._votes is not None:
            # The move's step is long over, so a sender that is silent would count as intact.
            self._tell([one for one in found if one["buffer"] == "weights_sent"], move.step)
            votes = torch.tensor([int(is_ready)])
            dist.all_reduce(votes, group=self._votes)
            if votes.item() < self._ranks:
                return False
        self._tell(found, move.step)
        return True

    def _switch_if_ready(self, move: _Move, step: int, waits: bool) -> None:
        if not self._is_staged(move, waits):
            return
        self._move = None
        self._weights.switch()
        old, per_rank = self._recipe.expert_map, self._recipe.experts_per_rank
        self._slots[Slot.EXPERTS_RECEIVED] += newcomers(old, move.new, per_rank, self._rank)
        self._late.switched(step, old, move.new)
        self._reroute(move.new, step)
        self._chosen.zero_()
        self._library.experts_moved(move.new.tolist())
        self._slots[Slot.MAP_SWITCHES] += 1

    def _reroute(self, expert_map: ExpertMap, step: int) -> None:
        # A mismatch is described by the routing of its own step.
        self._work.drain()
        self._recipe.route_by(expert_map, step)
        self._work.reroute()

    def _tell(self, found: Iterable[dict[str, Any]], step: int | None) -> None:
        """Only the first of each buffer. `step` is None in the warm-up."""
        place = {"phase": Phase.WARMUP, "layer": None} if step is None else {}
        for one in found:
            if one["buffer"] not in self._told:
                self._told.add(one["buffer"])
                self._report({**one, "phase": Phase.REBALANCE, "step": step, **place})
