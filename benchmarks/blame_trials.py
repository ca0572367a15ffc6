"""The seeded trials of `blame.py`: a scenario each, and the answer that is known to be right."""

import math
import random
from dataclasses import dataclass
from typing import Any

# Nodes, and ranks on each.
SHAPES = ((4, 2), (3, 1), (2, 4))
ROUND_PHASES = ("dispatch", "experts", "combine")
PHASES = ("init", "warmup", *ROUND_PHASES)
DEADLINE_S = 2
# A pause is long enough for its node to count as silent, and well under its trial's deadline.
PAUSE_S, PAUSED_DEADLINE_S = 3, 5
FAULT_STEPS, HEALTHY_STEPS = 12, 16
TWO_FAULTS, WITH_A_PAUSE = "two faults", "two faults, one a pause"
# The kind of an accusation, and its ranks or nodes.
Accusation = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Trial:
    number: int
    kind: str
    scenario: dict[str, Any]
    # For each of the scenario's faults: the accusations that are true once it has fired.
    answers: tuple[frozenset[Accusation], ...] = ()


def base(shape: tuple[int, int]) -> dict[str, Any]:
    return {
        "topology": {"nodes": shape[0], "ranks_per_node": shape[1]},
        "model": {"hidden": 256, "layers": 2, "num_experts": 48, "num_topk": 4},
        "workload": {"steps": FAULT_STEPS, "tokens_per_rank": 64},
        "deadlines": {},
    }


class _Draw:
    def __init__(self, seed: int, number: int, turn: int) -> None:
        """`turn` counts the trials of one kind, so that each kind meets every shape and phase."""
        self.random = pick = random.Random(f"{seed}/{number}")
        self._turn = turn
        self.nodes, self.size = shape = SHAPES[turn % len(SHAPES)]
        self.ranks = self.nodes * self.size
        self.rank, self.node = pick.randrange(self.ranks), pick.randrange(self.nodes)
        self.scenario = base(shape) | {"seed": number, "route": pick.choice(["direct", "rail"])}
        self.scenario["model"]["dtype"] = pick.choice(["bf16", "fp8"])
        self.scenario["workload"] |= {
            "routing": {"kind": pick.choice(["uniform", "zipf"])},
            "overlap": pick.choice(["none", "none", "two_batch"]),
        }

    def inject(self, kind: str, phases: tuple[str, ...] = PHASES, **fields: Any) -> None:
        phase = phases[
            (self._turn + self._turn // math.lcm(len(SHAPES), len(phases))) % len(phases)
        ]
        place = {"step": self.random.randrange(5), "layer": self.random.randrange(2)}
        fault = {"kind": kind, "phase": phase, **(place if phase in ROUND_PHASES else {})}
        self.scenario["faults"] = [fault | fields]
        # A fault in one stage may show only in a later one.
        stages = {"init": ("startup", "warmup"), "warmup": ("warmup",)}.get(phase, ())
        self.scenario["deadlines"] = dict.fromkeys((*stages, "step"), DEADLINE_S)

    def on_rank(self, kind: str, phases: tuple[str, ...] = PHASES, **fields: Any) -> Accusation:
        self.inject(kind, phases, rank=self.rank, **fields)
        return "rank", (self.rank,)

    def on_node(self, kind: str) -> Accusation:
        self.inject(kind, node=self.node)
        return "node", (self.node,)

    def on_link(self, kind: str, phases: tuple[str, ...] = PHASES, **fields: Any) -> Accusation:
        link = self.random.sample(range(self.nodes), 2)
        self.inject(kind, phases, link=link, one_way=self.random.random() < 0.3, **fields)
        return "link", tuple(sorted(link))

    def on_its_links(self, kind: str, **fields: Any) -> Accusation:
        self.inject(kind, node=self.node, **fields)
        return ("node", (self.node,)) if self.nodes > 2 else ("link", (0, 1))

    def on_network(self, kind: str, **fields: Any) -> Accusation:
        return self.random.choice([self.on_link, self.on_its_links])(kind, **fields)

    def straggler(self) -> Accusation:
        duration = f"{self.random.choice([50, 100, 200])}ms"
        self.on_rank("delay", ROUND_PHASES, duration=duration, until_step=FAULT_STEPS - 1)
        return "straggler", (self.rank,)

    def slow_link(self) -> Accusation:
        # Enough to make a step take a few tenths of a second.
        rate = f"{self.random.choice([300, 600]) * self.size}kB/s"
        link = self.on_link("throttle", rate=rate)[1]
        self.scenario["deadlines"] = {}
        return "slow link", link

    def drop(self) -> Accusation:
        link, local = self.random.sample(range(self.nodes), 2), self.random.randrange(self.size)
        ends = {"from_rank": link[0] * self.size + local, "to_rank": link[1] * self.size + local}
        fault = {"kind": "drop", "step": self.random.randrange(5), **ends}
        self.scenario |= {"route": "rail", "faults": [fault], "deadlines": {"step": DEADLINE_S}}
        return "link", tuple(sorted(link))


_CABLE = ["ip", "link", "set", "data0"]
FAULTS = {
    "kill": lambda d: d.on_rank("kill"),
    "freeze": lambda d: d.on_rank("freeze"),
    "hang": lambda d: d.on_rank("hang"),
    "delay, past the deadline": lambda d: d.on_rank("delay", duration="30s"),
    "delay, in every step": _Draw.straggler,
    "skip": lambda d: d.on_rank("skip", ROUND_PHASES),
    "corrupt": lambda d: d.on_rank(
        "corrupt", ("dispatch", "combine"), side=d.random.choice(["sent", "received"])
    ),
    "partition of a link": lambda d: d.on_link("partition"),
    "partition of a node": lambda d: d.on_its_links("partition", one_way=d.random.random() < 0.3),
    "loss": lambda d: d.on_network("loss", fraction=d.random.choice([0.8, 0.95])),
    "throttle, to a stall": lambda d: d.on_network("throttle", rate="1kB/s"),
    "throttle, to a slow run": _Draw.slow_link,
    "flap": lambda d: d.on_network("flap", down="6s", up="500ms"),
    "drop": _Draw.drop,
    "kill_node": lambda d: d.on_node("kill_node"),
    "freeze_node": lambda d: d.on_node("freeze_node"),
    "command": lambda d: d.on_its_links("command", inject=[*_CABLE, "down"], heal=[*_CABLE, "up"]),
}
# A killed node takes long to come back, so it has half as many trials.
_CYCLE = [*FAULTS, *(kind for kind in FAULTS if kind != "kill_node")]


def _idle(draw: _Draw) -> dict[str, Any]:
    idle = draw.random.sample(range(draw.ranks), draw.random.randrange(1, draw.ranks))
    return {"tokens_per_rank": [0 if rank in idle else 256 for rank in range(draw.ranks)]}


def _hot_rank(draw: _Draw) -> dict[str, Any]:
    return {"routing": {"kind": "hot_rank", "rank": draw.rank, "share": 0.99}}


LOADS = {
    "uniform": lambda d: {"routing": {"kind": "uniform"}},
    "zipf, alpha 3": lambda d: {"routing": {"kind": "zipf", "alpha": 3}},
    "hot rank": _hot_rank,
    "hot node": lambda d: {"routing": {"kind": "hot_node", "node": d.node, "share": 0.99}},
    "moving hot spot": lambda d: {"routing": {"kind": "moving_hotspot", "every": 7, "share": 0.99}},
    "idle ranks": _idle,
    "idle ranks and a hot rank": lambda d: _idle(d) | _hot_rank(d),
    "one large batch": lambda d: {
        "tokens_per_rank": [1024 if rank == d.rank else 4 for rank in range(d.ranks)]
    },
}


def faulty(seed: int, number: int) -> Trial:
    """Every fifth trial has two faults."""
    pairs, place = divmod(number, 5)
    if place == 4:
        return _two_faults(seed, number, turn=pairs)
    kinds = [_CYCLE[earlier % len(_CYCLE)] for earlier in range(number - pairs + 1)]
    kind, draw = kinds[-1], _Draw(seed, number, turn=kinds.count(kinds[-1]) - 1)
    answer = FAULTS[kind](draw)
    return Trial(number, kind, draw.scenario, (frozenset([answer]),))


def _two_faults(seed: int, number: int, turn: int) -> Trial:
    """Both are due before the same call. In a quarter, one is a pause of an innocent node."""
    draw = _Draw(seed, number, turn)
    with_a_pause = turn % 4 == 3
    place = {"step": draw.random.randrange(5), "layer": draw.random.randrange(2)}
    place |= {"phase": draw.random.choice(["dispatch", "combine"])}
    base_scenario = draw.scenario
    while True:
        draw.scenario, drawn = dict(base_scenario), []
        for kind in draw.random.choices(_CYCLE, k=1 if with_a_pause else 2):
            draw.rank, draw.node = map(draw.random.randrange, (draw.ranks, draw.nodes))
            answer = FAULTS[kind](draw)
            (fault,) = draw.scenario["faults"]
            moved = {"step": place["step"]} if fault["kind"] == "drop" else place
            drawn.append((fault | moved, answer))
        if with_a_pause or _can_be_told_apart(draw.nodes, drawn[0][1], drawn[1][1]):
            break
    # A slow link may stall the run, since it has the other fault's short deadline.
    faults = [
        (fault, frozenset({(kind, named), (kind.removeprefix("slow "), named)}))
        for fault, (kind, named) in drawn
    ]
    if with_a_pause:
        kind, named = drawn[0][1]
        guilty = {"rank": named[0] // draw.size, "node": named[0]}.get(kind)
        node = draw.random.choice([node for node in range(draw.nodes) if node != guilty])
        pause = {"kind": "freeze_node", "node": node, "duration": PAUSE_S, **place}
        faults.insert(0, (pause, frozenset()))
    # A rank must come to a cluster fault's gate before its own fault stops it, and a command
    # must run before its node is stopped.
    faults.sort(key=lambda one: ("rank" in one[0], one[0]["kind"].endswith("_node")))
    draw.scenario["faults"] = [fault for fault, _ in faults]
    draw.scenario["deadlines"] = {"step": PAUSED_DEADLINE_S if with_a_pause else DEADLINE_S}
    kind = WITH_A_PAUSE if with_a_pause else TWO_FAULTS
    return Trial(number, kind, draw.scenario, tuple(answer for _, answer in faults))


def _can_be_told_apart(nodes: int, one: Accusation, other: Accusation) -> bool:
    """Two bad links that are all the links of a node look exactly like a fault of that node."""
    if one[0].endswith("link") and other[0].endswith("link"):
        return one[1] != other[1] and nodes > 3
    return one != other


def healthy(seed: int, number: int) -> Trial:
    turn, index = divmod(number, len(LOADS))
    kind, draw = list(LOADS)[index], _Draw(seed, -1 - number, turn)
    draw.scenario["seed"] = number
    draw.scenario["model"]["hidden"] = draw.random.choice([256, 256, 1024])
    draw.scenario["workload"] |= {"steps": HEALTHY_STEPS, "tokens_per_rank": 128}
    draw.scenario["workload"] |= LOADS[kind](draw)
    return Trial(number, f"healthy: {kind}", draw.scenario)
