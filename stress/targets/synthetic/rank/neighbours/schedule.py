"""Sets up whichever neighbours a scenario has, and gives each its turn."""

import time

from stress.backends.protocol import Exchange
from stress.markers.board import Board
from stress.markers.position import Point
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.connect import group_timeout_s
from stress.targets.synthetic.rank.injector import Injector
from stress.targets.synthetic.rank.neighbours.groups import Groups
from stress.targets.synthetic.rank.neighbours.lanes import StreamLane, ThreadLane
from stress.targets.synthetic.rank.neighbours.rebalance import Rebalancer
from stress.targets.synthetic.rank.neighbours.side_traffic import Side
from stress.targets.synthetic.rank.neighbours.words import Report
from stress.targets.synthetic.rank.recipe import Recipe
from stress.targets.synthetic.rank.rounds import Rounds
from stress.targets.synthetic.rank.work import Work


class Neighbours:
    def __init__(
        self,
        scenario: Scenario,
        library: Exchange,
        recipe: Recipe,
        work: Work,
        injector: Injector,
        board: Board,
        report: Report,
    ) -> None:
        workload, setup = scenario.workload, library.setup
        groups, on_gpu = Groups(setup, group_timeout_s(scenario)), setup.device.type == "cuda"
        self._work, self._idle = work, workload.idle
        self._side = self._rebalancer = None
        if (side := workload.side_traffic) is not None:
            over = "nccl" if on_gpu else "gloo"
            group = groups.new(over, side.max_ctas) if side.needs_peers else None
            lane = StreamLane(board) if on_gpu else ThreadLane(board)
            self._side = Side(scenario, setup.rank, setup.device, group, lane, report)
            work.on_collect = self._side.collect
        if workload.rebalance is not None:
            shared = (recipe, work, injector, board, groups, report)
            self._rebalancer = Rebalancer(scenario, library, *shared)

    def warm_up(self, rounds: Rounds) -> None:
        """Runs each neighbour once, after the rounds have warmed up and with no round beside it.

        Together they could deadlock: loading a kernel waits for the kernels that are running, and
        NCCL's first call waits for the peers.
        """
        if self._rebalancer is not None:
            self._rebalancer.warm_up()
        if self._side is not None:
            self._side.prepare()
            self._work.mark_now(0, Point.SIDE_ENTER)
            self._work.drain()
            self._side.start()
            self._side.join()
            self._work.drain()
            self._work.mark_now(0, Point.SIDE_EXIT)
            self._side.check()
        rounds.add_neighbours(self._side, self._rebalancer)

    def before_step(self, step: int) -> None:
        if self._idle is not None and step in self._idle.starts:
            self._work.mark_now(0, Point.IDLE_ENTER)
            self._work.drain()
            time.sleep(self._idle.duration)
            self._work.mark_now(0, Point.IDLE_EXIT)
        if self._rebalancer is not None:
            self._rebalancer.before_step(step)

    def finish(self) -> None:
        if self._rebalancer is not None:
            self._rebalancer.finish()
