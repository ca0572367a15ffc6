"""What the caller of a run chooses, and what it is told as the run goes on."""

from dataclasses import dataclass, field

RUNNING = "running"


@dataclass(frozen=True, kw_only=True)
class Options:
    out: str = "results"
    run_id: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    # A scenario file may come from anyone, so the commands in it run only with this.
    allow_commands: bool = False
    # Whether a server that is still sound stays up for the next run on the same cluster.
    keeps_server: bool = False


@dataclass(frozen=True, kw_only=True)
class Progress:
    # What the run is doing, in a few words.
    activity: str
    # Steps, or a server's requests, that have ended.
    steps: int
    elapsed_s: float
    warnings: tuple[str, ...]

    @property
    def is_running(self) -> bool:
        """Whether the start is over and the load is on."""
        return self.activity == RUNNING
