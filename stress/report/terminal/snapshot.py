"""The terminal view of a snapshot."""

from rich.console import Console
from rich.filesize import decimal

from stress.analysis.wording import counted, numbered
from stress.history.results.snapshot import SnapshotResult, StoredHost, StoredPosition
from stress.machine.counters import TROUBLE
from stress.report.terminal.series import View

_MAX_POSITIONS = _MAX_HOSTS = 16
_MAX_NAMED_PROCESSES = 2


def print_snapshot(result: SnapshotResult, console: Console) -> None:
    view = View(result, console)
    view.headline()
    view.table("where", [row for one in result.positions[:_MAX_POSITIONS] for row in _rows(one)])
    view.table("hosts", [[host.host, _use(host)] for host in result.hosts[:_MAX_HOSTS]])
    if len(result.positions) > _MAX_POSITIONS or len(result.hosts) > _MAX_HOSTS:
        view.lines("", ["--json lists the rest"])
    processes = sum(host.processes for host in result.hosts)
    taken = f"{counted(result.samples, 'sample')} in {result.duration_s:g} s"
    if processes:
        view.lines("took", [f"{taken} of {processes} process{'es' * (processes != 1)}"])
    view.footer()


def _rows(position: StoredPosition) -> list[list[str]]:
    who = (
        numbered("rank", position.ranks) if position.ranks else f"{len(position.processes)} of them"
    )
    named = position.processes if len(position.processes) <= _MAX_NAMED_PROCESSES else []
    return [[who, position.where], *(["", f"  {process}"] for process in named)]


def _use(host: StoredHost) -> str:
    facts = []
    if host.gpus:
        percents = (gpu.utilization_percent[-1] for gpu in host.gpus)
        facts.append("GPU use " + " ".join("?" if p is None else f"{p}%" for p in percents))
    for kinds, name in ((("rdma",), "RDMA"), (("nvlink",), "NVLink"), (("socket", "ipoib"), "IP")):
        if nics := [nic for nic in host.nics if nic.kind in kinds]:
            sent = sum(nic.counters.get("sent_bytes", 0) for nic in nics)
            facts.append(f"{decimal(sent)} sent over {name}")
    facts += [
        f"{nic.nic}: {count:,} {counter.replace('_', ' ')}"
        for nic in host.nics
        for counter, count in nic.counters.items()
        if counter in TROUBLE and count
    ]
    return "; ".join(facts) or "no GPU or network counters"
