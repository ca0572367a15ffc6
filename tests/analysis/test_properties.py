"""What holds of the verdict and of blame for any evidence. Each seed draws one run."""

import dataclasses
import random
from collections import Counter

from stress.analysis.blame import blame
from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import first_cause
from stress.analysis.masks import unjustified_masks
from stress.analysis.survival import survival_problem
from stress.analysis.verdict import RunFacts, batches_due, judge
from stress.analysis.wrong_data import wrong_data_beside
from stress.history.records import FailureRow
from stress.kinds import FailureKind, Outcome
from stress.markers import position as at
from stress.markers.position import Point, Schedule, Stage
from stress.markers.status import RankStatus
from tests.running import scenario

SEEDS = range(1500)
STEPS, LAYERS, DEADLINE_S = 6, 2, 20.0
SOURCES = {"stall": "watchdog", "process_died": "exit", "wrong_result": "check"}
# The fault that gives each failure which a run may expect.
FAULTS = {"process_died": "kill", "stall": "hang", "wrong_result": "corrupt"}
POINTS = (Point.DISPATCH_ENTER, Point.DISPATCH_EXIT, Point.EXPERTS_ENTER, Point.COMBINE_ENTER)


def said(rank, size, kind, step, **more):
    more.setdefault("source", SOURCES.get(kind, "exception"))
    more.setdefault("node", None if rank is None else rank // size)
    return FailureRow(rank=rank, kind=kind, step=step, layer=0, message=kind, **more)


def evidence_of(size, seen, statuses, microbatches=1, **more):
    return Evidence(
        schedule=Schedule(LAYERS, microbatches),
        ranks_per_node=size,
        observations=tuple(seen),
        first_statuses=tuple(statuses),
        statuses=tuple(statuses),
        deadline_s=DEADLINE_S,
        **more,
    )


def conclusion(evidence):
    first = first_cause(evidence)
    return first, blame(evidence, first)


@dataclasses.dataclass
class Run:
    """One that passes: it is clean, or has just the failure that it expects."""

    pick: random.Random

    def __post_init__(self):
        pick = self.pick
        self.size, self.step = pick.choice([2, 4]), pick.randrange(2, STEPS)
        self.culprit, self.other, self.peer = pick.sample(range(2 * self.size), 3)
        self.kind = kind = pick.choice([None, *FAULTS, "illegal_address"])
        shrinks = pick.random() < 0.3
        asked = kind in FAULTS and (kind == "wrong_result" or pick.random() < 0.7)
        self.scenario = scenario(
            backend="library:Backend",
            backend_options={"enable_shrink": shrinks},
            topology={"ranks_per_node": self.size},
            workload={"check_every": 1 if kind == "wrong_result" else pick.choice([1, 2])},
            faults=[{"kind": FAULTS[kind], "rank": self.culprit, "step": self.step}]
            if asked
            else [],
            expect={"failure": kind},
        )
        self.lost = (self.culprit,) if shrinks and kind in ("process_died", "stall") else None
        self.statuses = [self._status(rank) for rank in range(2 * self.size)]
        observer = None if kind == "stall" else self.culprit
        own = {"buffer": "sent"} if kind == "wrong_result" else {}
        self.seen = [said(observer, self.size, kind, self.step, **own)] if kind else []

    def _status(self, rank):
        goes_on = self.kind in (None, "wrong_result") or (self.lost and rank not in self.lost)
        point = Point.DISPATCH_EXIT if rank == self.culprit else Point.COMBINE_ENTER
        stuck_at, steps = at.pack(Stage.STEPS, self.step, 0, point), STEPS if goes_on else self.step
        masked = self.lost if goes_on and self.lost else ()
        return RankStatus(
            rank,
            position=at.stage_exit(Stage.STEPS) if goes_on else stuck_at,
            idle_s=DEADLINE_S,
            steps=steps,
            checked_batches=batches_due(self.scenario, steps),
            masked=masked,
            masked_at=(stuck_at,) * len(masked),
        )

    def change(self, rank, **fields):
        self.statuses[rank] = dataclasses.replace(self.statuses[rank], **fields)

    def leave_a_batch_unchecked(self):
        self.change(self.other, checked_batches=self.statuses[self.other].checked_batches - 1)

    def mask_a_sound_peer(self):
        status, position = self.statuses[self.other], at.pack(Stage.STEPS, 0, 0, POINTS[0])
        masks = {"masked": (*status.masked, self.peer), "masked_at": (*status.masked_at, position)}
        self.change(self.other, **masks)

    def lose_a_contribution(self):
        # From its own step on, a corruption may spoil any sum.
        step = self.pick.randrange(self.step + (self.kind != "wrong_result"))
        how = {"buffer": "combined", "mismatch": "lost", "senders": [self.peer]}
        row = said(self.other, self.size, "wrong_result", step, **how)
        self.seen.insert(self.pick.randrange(len(self.seen) + 1), row)

    def verdict(self):
        case, statuses = self.scenario, self.statuses
        seen = [*self.seen, *unjustified_masks(case, statuses, self.lost or ())]
        first, culprit = conclusion(evidence_of(self.size, seen, statuses)) if seen else (None,) * 2
        happened = RunFacts(
            outcome=Outcome.FAILED if seen else Outcome.CLEAN,
            failure=first,
            culprit=culprit,
            wrong_data=wrong_data_beside(case, first, seen, shared_gpus=False),
            lost=self.lost,
            survival_problem=self.lost and survival_problem(case, self.lost, statuses, seen),
            fired=frozenset(range(len(case.faults))),
            statuses=tuple(statuses),
        )
        return judge(case, happened)


def test_a_lost_or_unchecked_contribution_never_ends_in_a_pass():
    spoils = [Run.leave_a_batch_unchecked, Run.mask_a_sound_peer, Run.lose_a_contribution]
    for seed in SEEDS[:400]:
        run = Run(random.Random(seed))
        assert run.verdict()[0] == "pass", (seed, run.verdict())
        for spoil in run.pick.sample(spoils, run.pick.choice([1, 1, 1, 2, 3])):
            spoil(run)
        assert run.verdict()[0] != "pass", (seed, run.verdict())


def any_failure(pick):
    """Ranks at random places, with random observations. One node may be dead or lost."""
    nodes, size = pick.choice([2, 3, 4]), pick.choice([1, 2, 4])
    ranks, odd = range(nodes * size), pick.choice([0, 0.1, 0.3])
    statuses = [
        RankStatus(
            rank,
            position=at.pack(
                Stage.STEPS, 5, 0, pick.choice(POINTS[: 4 * (pick.random() < odd) or 1])
            ),
            idle_s=DEADLINE_S + pick.random(),
            process_state="T" if pick.random() < odd / 3 else "S",
            steps=pick.choice([5, 5, 6]),
            rows=pick.choice([100, 100, 100, 400]),
        )
        for rank in ranks
    ]
    seen = []
    for kind in pick.choices([*FailureKind, *["stall", "process_died"] * 4], k=pick.randint(1, 3)):
        rank, more = None if kind == "stall" else pick.choice(ranks), {}
        if kind == "wrong_result":
            more = {"buffer": pick.choice(["sent", "received"]), "senders": [pick.choice(ranks)]}
        elif kind == "dp_batch_mismatch" and pick.random() < 0.5:
            more = {"source": "markers"}
        seen.append(said(rank, size, str(kind), pick.choice([4, 5]), **more))
    gone = frozenset(pick.sample(range(nodes), pick.random() < 0.25))
    for node in gone if pick.random() < 0.5 else ():
        seen.append(said(None, size, "process_died", 5, source="heartbeat", node=node))
    pick.shuffle(seen)
    return evidence_of(size, seen, statuses, pick.choice([1, 1, 2]), silent_nodes=gone)


def test_a_pause_under_the_deadline_on_an_innocent_node_never_changes_the_culprit():
    kinds = Counter()
    for seed in SEEDS:
        pick = random.Random(seed)
        evidence = any_failure(pick)
        first, culprit = conclusion(evidence)
        innocent = set(range(evidence.nodes)) - {*culprit.nodes, *evidence.silent_nodes}
        for node in innocent:
            paused = dataclasses.replace(
                evidence,
                silent_nodes=evidence.silent_nodes | {node},
                silence_s={node: pick.uniform(2, DEADLINE_S)},
            )
            assert conclusion(paused) == (first, culprit), (seed, node)
            kinds[str(culprit.kind)] += 1
    assert min(kinds[kind] for kind in ("rank", "node", "unknown")) > 100


def test_a_rank_that_was_last_seen_between_two_calls_is_not_accused_for_its_agents_pause():
    for seed in SEEDS:
        pick = random.Random(seed)
        evidence = any_failure(pick)
        node = pick.randrange(evidence.nodes)
        passing = {"position": at.pack(Stage.STEPS, 5, 0, POINTS[1]), "idle_s": 0.01}
        last_seen = tuple(
            RankStatus(s.rank, **passing) if evidence.node_of(s.rank) == node else s
            for s in evidence.statuses
        )
        paused = dataclasses.replace(
            evidence,
            observations=(said(None, evidence.ranks_per_node, "stall", 5),),
            first_statuses=last_seen,
            statuses=last_seen,
            silent_nodes=frozenset({node}),
            silence_s={node: pick.uniform(2, DEADLINE_S)},
        )
        assert node not in conclusion(paused)[1].nodes, seed
