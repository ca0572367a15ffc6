"""The lines of a run's summary that tell of a real server."""

from stress.analysis.wording import counted
from stress.history.results.server import Coping, ServerLatency, ServerResult

_MAX_LEFTOVERS = 3


def server_name(server: ServerResult) -> str:
    name = " ".join(filter(None, (server.engine, server.version)))
    return f"{name} with epstress's plugin" if server.plugin else name


def load_sections(server: ServerResult) -> list[tuple[str, list[str]]]:
    endings = sorted(server.requests.items(), key=lambda item: -item[1])
    told = ", ".join(f"{count:,} {ending.replace('_', ' ')}" for ending, count in endings)
    requests = counted(sum(server.requests.values()), "request")
    checked = []
    if canaries := server.canaries:
        where = f"on {counted(server.dp_size, 'DP rank')}" if server.dp_size else "on any rank"
        checked.append(
            f"{counted(canaries.checked, 'canary answer')} {where}, to {canaries.tolerance:.2g} "
            f"nats (the server's own noise is {canaries.noise:.2g})"
        )
    return [
        ("sent", [f"{requests}: {told}" if told else requests]),
        ("checked", checked),
        ("speed", [_latency(server.latency)] if server.latency else []),
    ]


def coping_lines(coping: Coping) -> list[str]:
    lines = [
        f"/health said 200 for {coping.health_wrong_s:.1f} s of the {coping.watched_s:.1f} s "
        "for which the failed server was watched",
        f"{counted(coping.hung_requests, 'request')} hung, and "
        f"{coping.silent_failures:,} failed under HTTP 200 (canaries included)",
    ]
    if any(code is not None for code in coping.exit_codes):
        codes = ("still running" if code is None else str(code) for code in coping.exit_codes)
        lines.append(f"exit code {', '.join(codes)}")
    if left := coping.leftovers:
        more = f", and {len(left) - _MAX_LEFTOVERS} more" if left[_MAX_LEFTOVERS:] else ""
        lines.append(f"left behind, and now removed: {', '.join(left[:_MAX_LEFTOVERS])}{more}")
    if coping.recovery_s is None:
        return [*lines, "it did not recover"]
    return [
        *lines,
        f"it answered rightly again {coping.recovery_s:.1f} s after load and faults ended",
    ]


def _latency(latency: ServerLatency) -> str:
    times = (
        ("first token", latency.first_token_us, latency.first_token_p99_us),
        ("between tokens", latency.token_gap_us, latency.token_gap_p99_us),
    )
    return ", ".join(
        f"{name} {median / 1e3:,.0f} ms" + (f" (p99 {tail / 1e3:,.0f} ms)" if tail else "")
        for name, median, tail in times
        if median
    )
