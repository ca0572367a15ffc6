"""One start of an engine, as a script or a manifest gives it."""

from dataclasses import dataclass, field

from stress.deployment.shell.values import Word


@dataclass(frozen=True)
class Surroundings:
    """What a scheduler or a manifest says about a command, beside its own flags."""

    nodes: Word | None = None
    gpus_per_node: Word | None = None
    # The variables that were set on the way, whether or not they reach the command.
    variables: frozenset[str] = field(default_factory=frozenset)


@dataclass(frozen=True)
class Launch:
    engine: str
    # Such as `vllm serve`, and what follows it.
    program: list[str]
    arguments: list[Word]
    environment: dict[str, Word]
    origin: str
    around: Surroundings
    # The unknown values on which it depends whether this command is the one that runs.
    guards: tuple[str, ...] = ()
