"""`server`: a real engine in place of the synthetic ranks, and the keys that only it has."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stress.backends.spec import BackendSpec
from stress.fields.problems import FieldError
from stress.fields.units import AnyCase, Count, Fraction, Index, Seconds, SecondsOrZero, Section
from stress.machine.environment import is_secret
from stress.scenario.requests import Requests

# The client sends this variable's value as its bearer token.
API_KEY_VARIABLE = "EPSTRESS_API_KEY"
_VALUE = r"""("[^"]*"|'[^']*'|[^\s;&|]+)"""
_SECRET_FLAG = re.compile(rf"(?<!\S)(--(?:[\w-]*api[-_]key|hf[-_]token))[ =]+{_VALUE}")
_ASSIGNMENT = re.compile(rf"(?<![^\s;])([A-Za-z_]\w*)={_VALUE}")


class ServerSpec(BackendSpec):
    """What the code that places and breaks nodes may assume of an engine."""

    summary = "a real server"
    options = Section
    # Its ranks vote on each step over Gloo, whatever carries their tokens.
    uses_tcp = True
    interface_variable = "GLOO_SOCKET_IFNAME"


def _commands(value: Any) -> Any:
    commands = [value] if isinstance(value, str) else value
    for command in commands if isinstance(commands, list) else ():
        if isinstance(command, str) and (not command.strip() or "\0" in command):
            raise ValueError("expected a shell command, or a list with one for each node")
    return commands


class Server(Section):
    engine: Annotated[Literal["vllm", "sglang"], AnyCase]
    # One for each node, or one that every node runs. Bash runs it.
    command: Annotated[list[str], Field(min_length=1), BeforeValidator(_commands)] | None = None
    # Of a server that is already running. It is then only sent requests.
    url: str | None = None
    # Where node 0 serves. By default, the `--port` of its processes, or else the engine's own.
    port: Annotated[Count, Field(le=65535)] | None = None
    # With `url`: how many DP ranks it has, so that each gets its own canaries.
    dp_size: Annotated[Count, Field(le=4096)] | None = None
    # Whether the engine loads epstress's plugin, for markers and for faults inside a rank.
    plugin: bool = False
    # The least time from one canary to the next while the load runs.
    canary_every: Seconds = 1.0

    def command_of(self, node: int) -> str:
        assert self.command is not None
        return self.command[node % len(self.command)]

    def without_secrets(self) -> "Server":
        """Each secret that a command spells out is replaced by a variable."""
        commands = self.command and [_without_secrets(command) for command in self.command]
        return self.model_copy(update={"command": commands})

    @field_validator("url")
    @classmethod
    def _is_a_base_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected a URL such as http://host:8000")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise ValueError(f"give the address alone, and export any key as {API_KEY_VARIABLE}")
        return parts.geturl().rstrip("/").removesuffix("/v1")

    @model_validator(mode="after")
    def _is_started_or_found(self) -> "Server":
        if (self.command is None) == (self.url is None):
            raise FieldError((), "give either the command that starts it, or its url")
        if self.url is None and self.dp_size is not None:
            raise FieldError(("dp_size",), "is read from the server's processes: leave it out")
        for key in ("port", "plugin") if self.url else ():
            if getattr(self, key):
                raise FieldError((key,), "needs a command, since epstress must start the server")
        if self.plugin and self.engine != "vllm":
            raise FieldError(("plugin",), "there is a plugin for vllm only")
        return self


def _without_secrets(command: str) -> str:
    def flag(found: re.Match[str]) -> str:
        name = "HF_TOKEN" if found[1].endswith("token") else API_KEY_VARIABLE
        return found[0] if "$" in found[2] else f'{found[1]} "${name}"'

    def assignment(found: re.Match[str]) -> str:
        is_spelled_out = is_secret(found[1], found[2]) and "$" not in found[2]
        return f'{found[1]}="${found[1]}"' if is_spelled_out else found[0]

    return _ASSIGNMENT.sub(assignment, _SECRET_FLAG.sub(flag, command))


class Quiet(Section):
    """For the last `duration` of each `every`, requests are held back. They then come at once."""

    every: Seconds
    duration: Seconds

    @model_validator(mode="after")
    def _leaves_a_busy_time(self) -> "Quiet":
        if self.duration > self.every:
            raise FieldError(("duration",), "must not be longer than every")
        return self


class ServedRequests(Requests):
    """The keys below need a server. There, `rate` and `burst.every` count seconds, not steps."""

    # The DP ranks to which requests are pinned in turn. By default the server chooses.
    dp_ranks: Annotated[list[Index], Field(min_length=1)] | None = None
    # The share of streams that the client closes part of the way through.
    cancel: Fraction | None = None
    quiet: Quiet | None = None


class ExpectedCoping(Section):
    """`expect.server`: the most that a failure may cost. Each key is checked only if given."""

    # How long /health may go on answering 200 while the server serves nothing.
    health_wrong: SecondsOrZero | None = None
    hung_requests: Index | None = None
    # Requests that failed under HTTP 200.
    silent_failures: Index | None = None
    # Of a command that exits by itself.
    exit_code: Annotated[Literal["nonzero"] | int, AnyCase] | None = None
    # Processes and shared-memory files that stay behind when it does.
    leftovers: Index | None = None
    # From the end of the faults until every DP rank answers rightly again.
    recovery: Seconds | None = None
