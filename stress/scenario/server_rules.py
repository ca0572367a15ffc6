"""Which keys a scenario with a `server` has, and the rules between them."""

from typing import TYPE_CHECKING, Any

from stress.fields.problems import FieldError, Path, inside
from stress.fields.units import parse_seconds
from stress.scenario.server import Server

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

DEFAULT_DURATION = "1m"
# These describe the synthetic ranks. A server brings its own model, batches and exchange.
SYNTHETIC_KEYS: tuple[Path, ...] = (
    *((key,) for key in ("backend", "backend_options", "route", "model")),
    *((key,) for key in ("guard_pages", "rdma_schedule")),
    *(("workload", key) for key in ("steps", "tokens_per_rank", "max_tokens_per_rank", "routing")),
    *(("workload", key) for key in ("scheduler", "compute", "overlap", "cuda_graph")),
    *(("workload", key) for key in ("check_every", "side_traffic", "rebalance", "idle")),
    ("workload", "requests", "step_time"),
    *(("topology", key) for key in ("rdma", "nvlink_domain")),
    *(("expect", key) for key in ("step", "operation", "stragglers")),
)
_SERVER_KEYS = ("dp_ranks", "cancel", "quiet")


def with_server_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Refuse the synthetic ranks' keys, and fill in what a server's scenario may leave out."""
    for path in SYNTHETIC_KEYS:
        if path[-1] in _section(keys, path[:-1]):
            advice = "give workload.duration" if path[-1] == "steps" else "leave it out"
            raise FieldError(path, f"describes the synthetic ranks, not a server: {advice}")
    filled = dict(keys)
    if isinstance(workload := keys.get("workload", {}), dict):
        filled["workload"] = {"duration": DEFAULT_DURATION, "requests": {}, **workload}
        if burst := _section(keys, ("workload", "requests", "burst")):
            requests = {**workload["requests"], "burst": _in_whole_seconds(burst)}
            filled["workload"]["requests"] = requests
    if isinstance(deadlines := keys.get("deadlines", {}), dict):
        is_started = "url" not in _section(keys, ("server",))
        filled["deadlines"] = {"startup": "30m" if is_started else "30s", **deadlines}
    commands = _section(keys, ("server",)).get("command")
    topology = keys.get("topology", {})
    if isinstance(commands, list) and commands and isinstance(topology, dict):
        filled["topology"] = {"nodes": len(commands), **topology}
    return filled


def drop_synthetic_keys(data: dict[str, Any]) -> None:
    for path in SYNTHETIC_KEYS:
        _section(data, path[:-1]).pop(str(path[-1]), None)


def check_without_server(scenario: "Scenario") -> None:
    paths: list[Path] = [("expect", "server")] if scenario.expect.server else []
    requests = scenario.workload.requests
    paths += [("workload", "requests", key) for key in _SERVER_KEYS if getattr(requests, key, None)]
    for path in paths:
        raise FieldError(path, "has no effect without a server")


def check_server(scenario: "Scenario", server: Server) -> None:
    nodes, requests = scenario.topology.nodes, scenario.workload.requests
    assert requests is not None
    if scenario.deadlines.is_auto:
        raise FieldError(
            ("deadlines", "step"),
            "auto follows the synthetic ranks' steps. A server does not show its own, nor when it "
            "compiles or queues: give a time, such as 30s",
        )
    if len(server.command or [""]) not in (1, nodes):
        raise FieldError(("server", "command"), f"needs one command, or one for each of {nodes}")
    if server.url and (nodes > 1 or scenario.topology.hosts or scenario.env):
        raise FieldError(("server", "url"), "starts nothing, so leave out topology and env")
    if server.dp_size and max(requests.dp_ranks or [0]) >= server.dp_size:
        path = ("workload", "requests", "dp_ranks")
        raise FieldError(path, f"DP ranks count from 0 to {server.dp_size - 1}")
    for index, fault in enumerate(scenario.faults):
        with inside("faults", index):
            fault.check_on_server(scenario, server)


def _section(keys: Any, path: Path) -> dict[str, Any]:
    for key in path:
        keys = keys.get(key) if isinstance(keys, dict) else None
    return keys if isinstance(keys, dict) else {}


def _in_whole_seconds(burst: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(every := burst.get("every"), str):
        return burst
    path = ("workload", "requests", "burst", "every")
    try:
        seconds = parse_seconds(every)
    except ValueError as error:
        raise FieldError(path, str(error)) from None
    if seconds != int(seconds):
        raise FieldError(path, "must be a whole number of seconds")
    return {**burst, "every": int(seconds)}
