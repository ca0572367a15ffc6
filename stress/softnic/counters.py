"""What the soft NIC has counted. Blame reads this, so it says nothing of faults or holds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Spell:
    """A stretch of time, which ended `ago_s` before the counters were read, or goes on."""

    seconds: float = 0.0
    ago_s: float = 0.0

    def overlap_s(self, other: "Spell") -> float:
        began_ago_s = min(self.ago_s + self.seconds, other.ago_s + other.seconds)
        return max(0.0, began_ago_s - max(self.ago_s, other.ago_s))


@dataclass(frozen=True, kw_only=True)
class PortCounters:
    """What a real NIC's port counts too. Each rank has a port of its own."""

    rank: int
    sent_bytes: int
    received_bytes: int
    # The longest time for which it resent packets and got no acknowledgement.
    unanswered: Spell = Spell()


@dataclass(frozen=True, kw_only=True)
class QueueCounters:
    """One queue pair that has been used. No real NIC offers these."""

    source: int
    target: int
    qp: int
    # Ring slots that are posted and not yet carried out.
    waiting: int = 0
    # Requests.
    sent: int = 0
    received: int = 0
    sent_bytes: int = 0
    # Whether the checksum of what arrived differs from that of what was sent.
    altered: bool = False
    # The longest time for which it kept a request waiting while no rank wrote a marker.
    blocked: Spell = Spell()
    # What is wrong with the request at which it has stopped for good.
    malformed: str | None = None


@dataclass(frozen=True, kw_only=True)
class Counters:
    ports: tuple[PortCounters, ...] = ()
    # None leaves only what a real cluster offers.
    queues: tuple[QueueCounters, ...] | None = None
    # Since a request was last carried out, or a rank last wrote a marker.
    quiet_s: float = 0.0
    # The latest times for which the NIC itself made no pass.
    pauses: tuple[Spell, ...] = ()
    # How long after the run's first failure all this was read.
    after_failure_s: float = 0.0
