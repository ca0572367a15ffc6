"""What blame may know of a server. It is stored, so a new field has a default."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineMarkers:
    """How often a rank has entered each call since it started. Ranks in step count alike."""

    syncs: int
    dispatches: int
    combines: int
    dummy_batches: int
    layers_begun: int
    layers_ended: int
    # The phase in which it waits for its peers.
    inside: str | None

    @property
    def calls(self) -> int:
        return self.syncs + self.dispatches + self.combines


@dataclass(frozen=True, kw_only=True)
class AuditedCall:
    """For each row of one MoE layer on one rank: what came, for which experts, and what left."""

    received: list[list[float]]
    experts: list[list[int]]
    returned: list[list[float]]


@dataclass(frozen=True, kw_only=True)
class ServerProcess:
    title: str
    node: int
    # A worker has one, an engine core those of its DP group, and the API server none.
    ranks: tuple[int, ...]
    # For how long it has been stopped by a signal, or had been when it died.
    stopped_s: float = 0.0
    # When its agent saw it end.
    died_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class ServerRank:
    dp_rank: int
    on_gpu: bool = False
    # None without the plugin, or if the ranks did not count alike while the server was sound.
    markers: EngineMarkers | None = None
    # One prompt's way through the rank: twice before the load, and once after a wrong answer.
    audits: tuple[tuple[AuditedCall, ...], ...] = ()


@dataclass(frozen=True, kw_only=True)
class LongPrompt:
    """A request with a long prompt that has had no token yet."""

    tokens: int
    dp_rank: int | None


@dataclass(frozen=True, kw_only=True)
class ServerEvidence:
    # Both are empty for a server that epstress did not start.
    ranks: tuple[ServerRank, ...] = ()
    processes: tuple[ServerProcess, ...] = ()
    long_prompts: tuple[LongPrompt, ...] = ()
    # Whether no token came and no marker moved from the stall until all of this was gathered.
    stood_still: bool = False
    # py-spy's samples, as `machine.stacks` writes them.
    stacks: str = ""
    # The ranks that triage suspects from the log.
    log_suspects: tuple[int, ...] = ()
    # The ranks that logged a broken connection just after the first death, and so outlived it.
    lost_a_peer: tuple[int, ...] = ()
    # Whether the log shows a request to shut down before any process died.
    was_told_to_stop: bool = False
    # The longest time in the run for which requests were open and none got a token.
    longest_wait_s: float = 0.0
    # Two nodes' times may be this far apart.
    clock_error_s: float = 0.0
