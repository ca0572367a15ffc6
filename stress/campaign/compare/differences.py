"""What differs between two sides apart from their results: versions, environment and hardware."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stress.analysis.trials import versions_of
from stress.campaign.compare.sides import REMARKS, ComparedRun, Pair
from stress.campaign.settings import differing, frozen, is_under
from stress.history.results.compare import SetupDifference

# A run's environment is large, and a side's runs share it. This many stand for the rest.
_SAMPLED_PAIRS = 8
# Every launch, job or pod has its own.
_FLEETING = re.compile(
    r"RAY_.*|_|SHLVL|(OLD)?PWD|HOSTNAME|MASTER_(ADDR|PORT)|(LOCAL_)?RANK|SPT_NOENV"
    r"|SLURM_.*|SSH_.*|TMUX.*|PYTEST_.*|KMP_INIT_AT_FORK|__KMP_.*"
    r"|.*_SERVICE_(HOST|PORT).*|.*_PORT_\d+_(TCP|UDP).*"
)
_RAY_SESSION = re.compile(r"/session_[^/]+(/runtime_resources/\w+/[^/:]+)?")
# With these unequal, times say more of the machines than of the builds.
TIMING_HARDWARE = ("gpu_name", "gpus", "host_count")

_Facts = dict[tuple[str, str], set[str]]


def differences(pairs: Sequence[Pair]) -> list[SetupDifference]:
    """The facts that differ between the two sides, with the values that each side had."""
    by_backend = list({pair.new[0].trial.backend: pair for pair in pairs}.values())
    sample = [*by_backend, *(p for p in pairs[:_SAMPLED_PAIRS] if p not in by_backend)]
    base = _facts([run for pair in pairs for run in pair.base], [pair.base[0] for pair in sample])
    new = _facts([run for pair in pairs for run in pair.new], [pair.new[0] for pair in sample])
    for pair in pairs:
        before, after = pair.base[0].settings, pair.new[0].settings
        for key in differing(before, after):
            # The ranks' own environment shows the scenario's.
            if not is_under(key, (*REMARKS, "env")):
                base["scenario", key] |= _text(before.get(key))
                new["scenario", key] |= _text(after.get(key))
    order = ("versions", "libraries", "scenario", "hardware", "env")
    return [
        SetupDifference(section=at[0], key=at[1], base=sorted(base[at]), new=sorted(new[at]))
        for at in sorted({*base, *new}, key=lambda at: (order.index(at[0]), at[1]))
        # Hardware that one side never got to see has not changed.
        if base[at] != new[at] and (at[0] != "hardware" or (base[at] and new[at]))
    ]


def mixed_builds(runs: Sequence[ComparedRun]) -> str | None:
    """How the versions differ among runs that should be of one build."""
    first: dict[str, tuple[str, ComparedRun]] = {}
    for run in runs:
        # After a failure, some ranks may not have said theirs.
        ranks = [] if run.trial.signature else run.folder.table("ranks", ["versions"]).to_pylist()
        for name, version in versions_of(run.version, ranks).items():
            was, where = first.setdefault(name, (version, run))
            if was != version:
                return f"{name} is {was} in {where.folder.name} and {version} in {run.folder.name}"
    return None


def _facts(runs: Iterable[ComparedRun], sampled: Iterable[ComparedRun]) -> _Facts:
    facts: _Facts = defaultdict(set)
    for run in runs:
        trial = run.trial
        facts["versions", "epstress"] |= _text(run.version)
        facts["hardware", "hosts"] |= set(trial.hosts)
        facts["hardware", "host_count"] |= _text(len(set(trial.hosts)))
        facts["hardware", "transport"] |= {trial.transport} - {"none", "unknown"}
        # A rank that fails early has not said which GPU it has.
        if trial.signature is None:
            facts["hardware", "gpus"] |= _text(trial.gpus)
    for run in sampled:
        for section, key, value in _of_ranks(run):
            facts[section, key] |= _text(value)
    return facts


def _of_ranks(run: ComparedRun) -> Iterator[tuple[str, str, Any]]:
    columns = ["versions", "libraries", "env", "gpu_name"]
    for rank in run.folder.table("ranks", columns).to_pylist():
        yield "hardware", "gpu_name", rank["gpu_name"]
        for name, version in rank["versions"] or ():
            yield "versions", name, version
        for path in rank["libraries"] or ():
            yield "libraries", path.rpartition("/")[2].partition(".so")[0], path
        for name, value in rank["env"] or ():
            if not _FLEETING.fullmatch(name):
                yield "env", name, _RAY_SESSION.sub("/session", value)


def _text(value: Any) -> set[str]:
    return set() if value is None else {value if isinstance(value, str) else frozen(value)}
