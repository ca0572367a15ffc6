"""Which hosts `isolate` tries together, and when. Running a trial is the caller's business.

One failed or slow trial is not enough to blame a host. The group is tried again, up to
`ATTEMPTS` times in all, each time beside the fastest group of its kind, so that a cluster that
has become busier does not look like a bad link.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from stress.kinds import Word

ATTEMPTS = 3
# A node is blamed when it is bad with this many partners that are each good with another.
MIN_PARTNERS = 2
Group = tuple[str, ...]


class Health(Word):
    GOOD = "good"
    FAILED = "failed"
    SLOW = "slow"
    INTERMITTENT = "intermittent"
    UNTESTED = "untested"


BAD = (Health.FAILED, Health.SLOW)


@dataclass(frozen=True)
class GroupTrial:
    hosts: Group
    passed: bool | None
    """None if the trial says nothing, because it did not start or was stopped."""
    step_s: float | None = None
    link: str = ""
    """What joins the hosts. Speeds are compared only between groups with the same kind of link."""
    reason: str = ""
    path: str | None = None
    attempt: int = 0


RunRound = Callable[[Sequence[Group]], Sequence[GroupTrial]]


def pair_rounds(hosts: Sequence[str]) -> list[list[Group]]:
    """Every pair once, in rounds in which no host appears twice (a round-robin tournament)."""
    seats: list[int | None] = [*range(len(hosts)), *[None] * (len(hosts) % 2)]
    rounds = []
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        pairs = sorted((min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None)
        rounds.append([(hosts[a], hosts[b]) for a, b in pairs])
        seats = [seats[0], seats[-1], *seats[1:-1]]
    return [[*pairs] for pairs in rounds if pairs]


def pack(groups: Iterable[Group]) -> list[list[Group]]:
    """The groups in rounds in which no host appears twice."""
    rounds: list[list[Group]] = []
    for group in groups:
        for taken in rounds:
            if all(set(group).isdisjoint(other) for other in taken):
                taken.append(group)
                break
        else:
            rounds.append([group])
    return rounds


def slowdowns(trials: Sequence[GroupTrial]) -> dict[GroupTrial, float]:
    """Each timed trial's step time over that of its healthy peers in the same attempt."""
    peers: dict[tuple[int, str, int], list[GroupTrial]] = defaultdict(list)
    for trial in trials:
        if trial.passed and trial.step_s:
            peers[len(trial.hosts), trial.link, trial.attempt].append(trial)
    ratios: dict[GroupTrial, float] = {}
    yardsticks_s: dict[tuple[int, str], float] = {}
    for (size, link, _), timed in sorted(peers.items()):
        times_s = sorted(trial.step_s or 0.0 for trial in timed)
        controls = {trial.hosts for trial, ratio in ratios.items() if ratio <= 1}
        if (size, link) not in yardsticks_s:
            # One bad node among four spoils half of the pairs, so the median is no yardstick.
            yardsticks_s[size, link] = times_s[(len(times_s) - 1) // 4]
        elif any(trial.hosts in controls for trial in timed):
            # Later attempts hold only suspects and one control. If no control was timed, the last
            # yardstick stays, or a suspect would be measured against itself.
            yardsticks_s[size, link] = times_s[0]
        yardstick_s = yardsticks_s[size, link]
        ratios |= {trial: (trial.step_s or 0.0) / yardstick_s for trial in timed}
    return ratios


def by_group(trials: Iterable[GroupTrial]) -> dict[Group, list[GroupTrial]]:
    groups: dict[Group, list[GroupTrial]] = defaultdict(list)
    for trial in trials:
        groups[trial.hosts].append(trial)
    return dict(groups)


def health(trials: Sequence[GroupTrial], slow_factor: float) -> dict[Group, Health]:
    ratios = slowdowns(trials)
    found = {}
    for group, tries in by_group(trials).items():
        failures = sum(trial.passed is False for trial in tries)
        slow = sum(ratios.get(trial, 0.0) > slow_factor for trial in tries)
        fine = sum(trial.passed is True for trial in tries) - slow
        if failures >= 2:
            found[group] = Health.FAILED
        elif not fine and failures + slow >= ATTEMPTS:
            found[group] = Health.SLOW
        elif failures:
            found[group] = Health.INTERMITTENT
        else:
            found[group] = Health.GOOD if fine else Health.UNTESTED
    return found


def search(
    hosts: Sequence[str], run_round: RunRound, slow_factor: float, max_rounds: int | None
) -> Iterator[GroupTrial]:
    """Hosts alone, then pairs of those that work alone. Yields trials as their rounds end."""
    alone: list[GroupTrial] = []
    yield from _stage([[(host,) for host in hosts]], alone, run_round, slow_factor)
    states = health(alone, slow_factor)
    fit = [host for host in hosts if states[host,] in (Health.GOOD, Health.INTERMITTENT)]
    pairs: list[GroupTrial] = []
    yield from _stage(pair_rounds(fit)[:max_rounds], pairs, run_round, slow_factor)
    if extra := _extra_pairs(fit, health(pairs, slow_factor)):
        yield from _stage(pack(extra), pairs, run_round, slow_factor)


def _stage(
    rounds: list[list[Group]], trials: list[GroupTrial], run_round: RunRound, slow_factor: float
) -> Iterator[GroupTrial]:
    planned = [group for groups in rounds for group in groups]
    for attempt in range(ATTEMPTS):
        for groups in rounds:
            done = [replace(trial, attempt=attempt) for trial in run_round(groups)]
            trials += done
            yield from done
        states = health(trials, slow_factor)
        open_cases = [g for g in planned if states[g] in (Health.UNTESTED, Health.INTERMITTENT)]
        rounds = pack([*_controls(open_cases, trials, states), *open_cases])


def _controls(
    cases: list[Group], trials: list[GroupTrial], states: dict[Group, Health]
) -> list[Group]:
    """The fastest good group for each kind of link on which a case has been timed."""
    links = {trial.link for trial in trials if trial.hosts in cases and trial.passed}
    fastest: dict[str, Group] = {}
    for trial in sorted(trials, key=lambda trial: trial.step_s or 0.0):
        if trial.step_s and trial.link in links and states[trial.hosts] is Health.GOOD:
            fastest.setdefault(trial.link, trial.hosts)
    return list(fastest.values())


def good_in_a_pair(states: dict[Group, Health]) -> set[str]:
    """The hosts that have worked well with some partner."""
    good = (group for group, state in states.items() if len(group) == 2 and state is Health.GOOD)
    return {host for group in good for host in group}


def _extra_pairs(hosts: Sequence[str], states: dict[Group, Health]) -> list[Group]:
    """When rounds were cut short, new partners for the hosts that have no good pair yet."""
    known_good = good_in_a_pair(states)
    partners = [host for host in hosts if host in known_good]
    extra: list[Group] = []
    for host in (host for host in hosts if host not in known_good):
        # Each suspect starts at another partner, so that their trials can run side by side.
        start = len(extra) % max(1, len(partners))
        order = partners[start:] + partners[:start]
        pairs = [tuple(sorted((host, partner), key=hosts.index)) for partner in order]
        tried = sum(pair in states for pair in pairs)
        extra += [pair for pair in pairs if pair not in states][: max(0, MIN_PARTNERS - tried)]
    return extra
