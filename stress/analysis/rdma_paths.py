"""What RDMA probes show of each path between two ports, and which probe would settle a doubt."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stress.kinds import Word
from stress.machine.nics import Gid
from stress.machine.perftest import Check, RdmaProbe, line_rate_gbps, small_mtu
from stress.machine.rdma_endpoints import Endpoint

# A busy host spoils a probe now and then. A bad link spoils every one.
CONFIRMATIONS = 2
# How often a check is tried that does not get as far as the fabric.
_MUTE_TRIES = 3
# A slow path has less than this share of what paths of its line rate usually get.
SLOW_SHARE = 1 / 4
# A lossy path resends this often in one transfer, and gets less than this share of its line rate.
MIN_RESENT, LOSSY_SHARE = 3, 1 / 2


class PathState(Word):
    SOUND = "sound"
    # It answers, and its bandwidth is not known.
    REACHABLE = "reachable"
    UNKNOWN = "unknown"
    DEAD = "dead"
    LOSSY = "lossy"
    SLOW = "slow"
    WRONG_GID = "wrong_gid"
    WRONG_MTU = "wrong_mtu"

    @property
    def is_bad(self) -> bool:
        return self not in (PathState.SOUND, PathState.REACHABLE, PathState.UNKNOWN)

    @property
    def is_a_setting(self) -> bool:
        return self in (PathState.WRONG_GID, PathState.WRONG_MTU)


@dataclass(frozen=True, kw_only=True)
class RdmaPath:
    """From a port of one node to a port of another."""

    source: int
    target: int
    ends: tuple[Endpoint, Endpoint]
    probes: tuple[RdmaProbe, ...] = ()

    @property
    def bytes_per_s(self) -> float | None:
        """Of its best whole transfer, since a busy host can only make a link look slower."""
        rates = (p.bytes_per_s or 0.0 for p in self.tried(Check.TRANSFER) if p.finished)
        return max(rates, default=None) or None

    @property
    def round_trip_s(self) -> float | None:
        return min(filter(None, (p.round_trip_s for p in self.tried(Check.REACH))), default=None)

    def tried(self, check: Check) -> list[RdmaProbe]:
        return [probe for probe in self.probes if probe.check is check]


@dataclass(frozen=True, kw_only=True)
class RdmaSurvey:
    """It is stored with a failed run, so no field is renamed, and a new one has a default."""

    # Those that there was time for, and how many are in use.
    paths: tuple[RdmaPath, ...] = ()
    paths_in_use: int = 0
    # The nodes that could not be probed, or not with every port, and why.
    gaps: dict[int, str] = field(default_factory=dict)
    # By node, the user's variables that were followed.
    settings: dict[int, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Assessment:
    state: PathState
    # What is wrong, or why nothing is known.
    reason: str = ""
    # The probe to make next, if one could change the state.
    wanted: Check | None = None


def assess(paths: Sequence[RdmaPath]) -> list[Assessment]:
    shares = sorted(rate / _line_rate(path) for path in paths if (rate := path.bytes_per_s))
    # One bad node among three spoils two thirds of the paths, so the median will not do.
    usual = shares[len(shares) * 3 // 4] if shares else 0.0
    return [
        _by_its_ends(path) or _by_reach(path) or _by_transfers(path, usual * _line_rate(path))
        for path in paths
    ]


def gbps(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8e-9:.3g} Gb/s"


def _line_rate(path: RdmaPath) -> float:
    return line_rate_gbps(*path.ends) * 1e9 / 8


def _by_its_ends(path: RdmaPath) -> Assessment | None:
    """What needs no probe."""
    for end in path.ends:
        if not end.active:
            return Assessment(PathState.DEAD, f"{end.port} is down")
    for end in path.ends:
        if end.gid_index is not None and end.gid is None:
            there = f", but has {_named(end.other_gid)}" if end.other_gid else ""
            return Assessment(PathState.WRONG_GID, f"{end.port} has no GID {end.gid_index}{there}")
    gids = [end.gid for end in path.ends if end.gid]
    if len({(gid.type, gid.scope == "IPv4") for gid in gids}) > 1:
        return Assessment(PathState.WRONG_GID, " cannot talk to ".join(map(_named, gids)))
    return None


def _by_reach(path: RdmaPath) -> Assessment | None:
    """The other GID is tried between two failures, so a link that has come back is no wrong GID."""
    tried, with_other = path.tried(Check.REACH), path.tried(Check.OTHER_GID)
    if any(probe.answered for probe in tried):
        return None
    silent = [probe for probe in tried if probe.answered is False]
    if len(silent) >= CONFIRMATIONS:
        if any(probe.answered for probe in with_other):
            chosen = " to ".join(_named(end.gid) for end in path.ends)
            other = " to ".join(_named(end.other_gid or end.gid) for end in path.ends)
            return Assessment(PathState.WRONG_GID, f"no answer from {chosen}, but {other} works")
        return Assessment(PathState.DEAD, f"{len(silent)} probes got no answer: {silent[-1].error}")
    why = (tried[-1].error or "") if tried else "there was no time for it"
    if silent and any(end.other_gid for end in path.ends) and _may_try(with_other):
        return Assessment(PathState.UNKNOWN, why, Check.OTHER_GID)
    wanted = Check.REACH if len(tried) - len(silent) < _MUTE_TRIES else None
    return Assessment(PathState.UNKNOWN, why, wanted)


def _by_transfers(path: RdmaPath, usual: float) -> Assessment:
    tried, in_small = path.tried(Check.TRANSFER), path.tried(Check.SMALL_MTU)
    seen = [_transfer(probe, usual, _line_rate(path)) for probe in tried]
    if any(one.state is PathState.SOUND for one in seen):
        return Assessment(PathState.SOUND)
    flaws = [one for one in seen if one.state.is_bad]
    is_stuck = bool(flaws) and not any(probe.finished for probe in tried)
    if len(flaws) >= CONFIRMATIONS:
        at_most = max(probe.bytes_per_s or 0.0 for probe in tried)
        clean = (p.bytes_per_s or 0.0 for p in in_small if p.finished and not p.resent)
        if is_stuck and max(clean, default=0.0) > 2 * at_most:
            mtu = small_mtu(*path.ends)
            reason = f"packets of the ports' own MTU are lost, but those of {mtu} bytes arrive"
            return Assessment(PathState.WRONG_MTU, reason)
        return min(flaws, key=lambda one: one.state is not PathState.LOSSY)
    why = seen[-1].reason if seen else "there was no time to measure its bandwidth"
    if is_stuck and _may_try(in_small):
        return Assessment(PathState.REACHABLE, why, Check.SMALL_MTU)
    wanted = Check.TRANSFER if len(tried) - len(flaws) < _MUTE_TRIES else None
    return Assessment(PathState.REACHABLE, why, wanted)


def _transfer(probe: RdmaProbe, usual: float, line_rate: float) -> Assessment:
    """What one transfer would show, if another bore it out."""
    if probe.answered is False:
        return Assessment(PathState.LOSSY, f"small reads work, but writes fail: {probe.error}")
    if probe.bytes_per_s is None:
        return Assessment(PathState.UNKNOWN, probe.error or "perftest could not time a transfer")
    got = ("" if probe.finished else "less than ") + gbps(probe.bytes_per_s)
    got += f", against {gbps(usual)} elsewhere" if usual > probe.bytes_per_s else ""
    is_lossy = (probe.resent or 0) >= MIN_RESENT and probe.bytes_per_s < LOSSY_SHARE * line_rate
    if probe.finished and probe.bytes_per_s >= SLOW_SHARE * usual and not is_lossy:
        return Assessment(PathState.SOUND)
    if probe.busy:
        return Assessment(PathState.UNKNOWN, "other programs were loading its port")
    if is_lossy:
        return Assessment(PathState.LOSSY, f"a transfer had to resend {probe.resent} times: {got}")
    return Assessment(PathState.SLOW, f"a transfer got {got}")


def _may_try(tried: Sequence[RdmaProbe]) -> bool:
    return len(tried) < _MUTE_TRIES and all(probe.answered is None for probe in tried)


def _named(gid: Gid | None) -> str:
    return f"GID {gid.index} ({gid.type}, {gid.ip})" if gid else "no GID"
