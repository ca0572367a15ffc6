"""`doctor`'s findings, for a terminal and as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stress.analysis.health import ERROR, WARNING, Checkup
from stress.analysis.node_facts import Difference, facts
from stress.analysis.rdma_paths import assess
from stress.kinds import Verdict
from stress.machine.inventory import Inventory

VERDICT_STYLES = {
    Verdict.PASS: "bold green",
    Verdict.FAIL: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
}
_MAX_HOSTS_NAMED = 6


def document(checkup: Checkup) -> dict[str, Any]:
    return {
        "format": 1,
        "verdict": checkup.verdict,
        "reason": checkup.reason,
        "odd_hosts": checkup.odd_hosts,
        "findings": [asdict(finding) for finding in checkup.findings],
        "differences": [{**asdict(one), "vital": one.vital} for one in checkup.differences],
        "silent": checkup.silent,
        "nodes": [{**asdict(node), "host": host} for host, node in checkup.nodes.items()],
        "rdma": _rdma_document(checkup),
    }


def _rdma_document(checkup: Checkup) -> dict[str, Any] | None:
    survey, fabric, hosts = checkup.survey, checkup.fabric, list(checkup.nodes)
    if survey is None or fabric is None:
        return None
    return {
        "summary": fabric.summary,
        "gaps": fabric.gaps,
        "settings": {hosts[node]: settings for node, settings in survey.settings.items()},
        "findings": [
            {**asdict(finding), "hosts": [hosts[node] for node in finding.nodes]}
            for finding in fabric.findings
        ],
        "paths": [
            {
                "hosts": [hosts[path.source], hosts[path.target]],
                "ports": [end.port for end in path.ends],
                "gid_indices": [end.gid_index for end in path.ends],
                "state": assessment.state,
                "reason": assessment.reason,
                "round_trip_s": path.round_trip_s,
                "bytes_per_s": path.bytes_per_s,
            }
            for path, assessment in zip(survey.paths, assess(survey.paths), strict=True)
        ],
    }


def show(checkup: Checkup, console: Console, devices: bool) -> None:
    """One line per fact, however many nodes there are. `devices` adds every GPU and port."""
    if devices:
        for host, node in checkup.nodes.items():
            _show_devices(host, node, console)
    if checkup.nodes:
        console.print(Text(_hosts(list(checkup.nodes)), style="bold"))
        console.print(_fact_table(checkup))
    hosts_by_finding = defaultdict(list)
    for finding in checkup.findings:
        hosts_by_finding[finding.severity, finding.message].append(finding.host)
    for (severity, message), hosts in hosts_by_finding.items():
        label = (severity, "red" if severity == ERROR else "yellow")
        console.print(Text.assemble(label, f"  {_hosts(hosts)}: {message}"))
    if checkup.fabric is not None:
        for gap in checkup.fabric.gaps:
            console.print(Text.assemble((WARNING, "yellow"), f"  {gap}"))
        console.print(Text.assemble(("links", "dim"), f"  {checkup.fabric.summary}"))
    for host, why in checkup.silent.items():
        console.print(Text.assemble(("silent", "yellow"), f"  {host}: {why}"))
    if checkup.odd_hosts:
        console.print(Text(f"Unlike the others: {', '.join(checkup.odd_hosts)}", style="bold red"))
    verdict = (checkup.verdict.upper(), VERDICT_STYLES[checkup.verdict])
    console.print(Text.assemble(verdict, f"  {checkup.reason}"))


def _hosts(hosts: Sequence[str]) -> str:
    more = len(hosts) - _MAX_HOSTS_NAMED
    return ", ".join(hosts[:_MAX_HOSTS_NAMED]) + (f" and {more} more" if more > 0 else "")


def _fact_table(checkup: Checkup) -> Table:
    differing = {difference.fact: difference for difference in checkup.differences}
    known = {name: value for node in checkup.nodes.values() for name, value in facts(node).items()}
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in known.items():
        table.add_row(name, _values(differing[name]) if name in differing else Text(value))
    domains = defaultdict(list)
    for host, node in checkup.nodes.items():
        for domain in {gpu.nvlink_domain for gpu in node.gpus.devices} - {None}:
            domains[domain].append(host)
    for domain, hosts in domains.items():
        table.add_row("NVLink domain", Text(f"{domain}: {_hosts(hosts)}"))
    return table


def _values(difference: Difference) -> Text:
    style = "bold red" if difference.vital else "yellow"
    lines = [] if difference.usual is None else [Text(difference.usual)]
    lines += [
        Text(f"! {_hosts(hosts)}: {value}", style=style)
        for value, hosts in difference.values.items()
    ]
    return Text("\n").join(lines)


def _show_devices(host: str, node: Inventory, console: Console) -> None:
    where = f" on {node.kubernetes_node}" if node.kubernetes_node else ""
    console.print(Text(host + where, style="bold"))
    gpus = [
        (gpu.index, gpu.uuid, gpu.pci, gpu.nvlinks_up, near and f"{near.nic} ({near.distance})")
        for gpu, near in zip(node.gpus.devices, node.gpu_nics, strict=True)
    ]
    ports = [
        (
            *(port.name, port.state, port.rate_gbps, port.interface, port.mtu),
            "\n".join(f"{gid.index} {gid.address}" for gid in port.gids),
        )
        for port in node.rdma_ports
    ]
    interfaces = [
        (one.name, one.state, one.address, one.mtu, one.speed_mbps) for one in node.interfaces
    ]
    _show_rows(("GPU", "UUID", "PCI", "NVLinks", "nearest port"), gpus, console)
    _show_rows(("RDMA port", "state", "Gb/s", "interface", "MTU", "GIDs"), ports, console)
    _show_rows(("interface", "state", "address", "MTU", "Mb/s"), interfaces, console)


def _show_rows(headings: Sequence[str], rows: Sequence[Sequence[object]], console: Console) -> None:
    if not rows:
        return
    table = Table(box=None, header_style="dim")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console.print(table)
    console.print()
