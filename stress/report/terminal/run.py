"""The one-screen summary of a run, for a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stress.analysis.wording import NOTHING_LEARNT, counted, numbered, shape_of
from stress.history.results.run import (
    BlamedMachine,
    ReasonCode,
    RunCulprit,
    RunFailure,
    RunResult,
    RunSpeed,
)
from stress.report.terminal.doctor import VERDICT_STYLES
from stress.report.terminal.server import coping_lines, load_sections, server_name
from stress.scenario.document import printable

_MAX_EVIDENCE_LINES, _MAX_WARNINGS, _MAX_CHARACTERS = 5, 3, 300
_MAX_HARDWARE_LINES = 3
_REPRODUCTIONS = {
    "real_bug": "real bug: the incident is upstream code's own, and no fault provokes it",
    "injected": "injected: the incident is provoked by a fault, and is not upstream code's own",
    "modelled": "modelled: epstress's scheduler follows the engine's rule",
}


def print_summary(run: RunResult | dict[str, Any], console: Console) -> None:
    result = RunResult.model_validate(run)
    title = Text(result.verdict.upper(), VERDICT_STYLES[result.verdict])
    console.print(
        Text.assemble(title, f"  {_safe(result.name)}: {_safe(result.reason, 1000)}"),
        soft_wrap=True,
    )
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=7, no_wrap=True)
    table.add_column(overflow="fold")
    for label, lines in sections_of(result):
        for index, line in enumerate(lines):
            if console.is_terminal:
                table.add_row("" if index else label, Text(_safe(line)))
            else:
                console.print(Text(f"{'' if index else label:7}  {_safe(line)}"), soft_wrap=True)
    if console.is_terminal:
        console.print(table)
    # Never wrapped, so that they can be copied.
    for label, text in (("results", result.path), ("replay", result.replay)):
        console.print(Text.assemble((f"{label:7}", "dim"), f"  {printable(text)}"), soft_wrap=True)


def _safe(text: str, limit: int = _MAX_CHARACTERS) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[:limit]}..."


def sections_of(result: RunResult) -> list[tuple[str, list[str]]]:
    sections = [("ran", [_what_ran(result)])]
    if result.injected and result.reproduction != "injected":
        went_badly = result.wrong_data or (result.survival and result.survival.problem)
        said = "a fault caused the failure, but not what followed" if went_badly else NOTHING_LEARNT
        sections.append(("basis", [f"injected: {said}"]))
    elif result.reproduction and result.outcome != "not_started":
        sections.append(("basis", [_REPRODUCTIONS[result.reproduction]]))
    if result.outcome != "not_started":
        server = result.server
        sections += load_sections(server) if server else [("checked", [_checks(result)])]
    if result.speed:
        sections.append(("speed", [_speed(result.speed)]))
    if (deadline := result.deadline) is not None and deadline.auto:
        sections.append(("auto", [f"a deadline of {deadline.seconds:.3g} s: {deadline.basis}"]))
    if result.failure and result.culprit:
        sections += [
            ("failure", failure_lines(result.failure, result.consequences)),
            ("culprit", _culprit(result.culprit)),
        ]
        sections.append(("seen", _hardware(result, result.culprit)))
    if result.server and result.server.coping:
        sections.append(("coping", coping_lines(result.server.coping)))
    if result.rerun:
        sections.append(("rerun", [result.rerun.message]))
    sections.append(("load", result.load_evidence[:_MAX_EVIDENCE_LINES]))
    if result.reason_code == ReasonCode.REQUIRE_TRANSPORT and result.transport_evidence:
        sections.append(("traffic", [result.transport_evidence]))
    if result.survival:
        survival = result.survival
        steps = counted(survival.steps_completed, "step")
        went_on = f"{steps}, going on without {numbered('rank', survival.lost)}"
        sections.append(("shrink", [f"{went_on}; masked: {survival.masked}"]))
    slow = [numbered("rank", result.stragglers)] if result.stragglers else []
    slow += [f"{link} ({hosts})" if hosts else link for link, hosts in slow_links(result)]
    if slow:
        reasons = [f"- {line}" for line in result.slow_evidence[:_MAX_EVIDENCE_LINES]]
        sections.append(("slow", ["; ".join(slow), *reasons]))
    return [*sections, ("warning", result.warnings[:_MAX_WARNINGS])]


def slow_links(result: RunResult) -> list[tuple[str, str]]:
    """Each slow link's name, and the hosts at its ends."""
    hosts = dict(enumerate(node.host for node in result.placement))
    return [
        (
            f"the link between {numbered('node', pair)}",
            ", ".join(hosts[n] for n in pair if n in hosts),
        )
        for pair in result.slow_links
    ]


def _what_ran(result: RunResult) -> str:
    shape = shape_of(result.nodes, result.ranks)
    if (server := result.server) is not None and result.outcome == "not_started":
        return f"nothing: {result.backend} did not serve"
    if server is not None and not server.started:
        return f"{server_name(server)} at {server.url}, which was already running"
    if result.outcome == "not_started":
        return f"nothing: {result.backend}, {shape}, did not start"
    gpus = counted(result.gpus, "shared GPU" if result.shared_gpus else "GPU")
    where = f"{counted(result.hosts, 'host')} and {gpus}"
    what = server_name(server) if server else f"{result.backend} over {result.transport}"
    return f"{what}, {shape}, on {where}"


def _checks(result: RunResult) -> str:
    checks = result.checks
    some = "" if checks.every == 1 else f", in only 1 step of {checks.every}"
    steps = counted(result.steps_completed, "step")
    return f"{counted(checks.rows, 'row')} and their sums{some}; {steps} completed"


def _speed(speed: RunSpeed) -> str:
    parts = [f"{speed.steps_per_s:,.1f} steps/s"]
    for phase, time_us, rate in (
        ("dispatch", speed.dispatch_us, speed.dispatch_gb_per_s),
        ("combine", speed.combine_us, speed.combine_gb_per_s),
    ):
        if time_us is not None:
            bandwidth = "" if rate is None else f" ({rate:.3g} GB/s)"
            parts.append(f"{phase} {time_us:,.0f} us{bandwidth}")
    return ", ".join(parts) + ("; shared GPU, so not the hardware's" if speed.shared_gpu else "")


def failure_lines(failure: RunFailure, consequences: list[str]) -> list[str]:
    place = " in an unknown phase" if failure.phase is None else f" in {failure.phase}"
    place = "" if failure.phase == "unknown" else place
    if failure.step is not None:
        place += f" of step {failure.step}, layer {failure.layer or 0}"
    if failure.operation:
        place += f" ({failure.operation})"
    seen_by = f" on rank {failure.rank}" if failure.rank is not None else ""
    lines = [
        f"{failure.kind}{place}, seen{seen_by} after {failure.detected_after_s:.2f} s",
        failure.message,
    ]
    if others := [kind for kind in consequences if kind != failure.kind]:
        lines.append(f"followed by {', '.join(others)}")
    return lines


def _culprit(culprit: RunCulprit) -> list[str]:
    if culprit.kind == "unknown":
        suspects = culprit.suspects
        name = f"unknown; suspects: {numbered('rank', suspects)}" if suspects else "unknown"
    elif culprit.kind == "software":
        name = "software: the library failed, and every rank and link is sound"
    else:
        name = numbered("node", culprit.nodes)
        if culprit.kind == "rank":
            name = f"{numbered('rank', culprit.ranks)} on {name}"
        elif culprit.kind == "link":
            name = f"the link between {name}"
            name += f", at {numbered('rank', culprit.ranks)}" * (len(culprit.ranks) == 2)
        machines = "; ".join(filter(None, map(_machine, culprit.machines[:2])))
        name += f" ({machines})" if machines else ""
    return [name, *(f"- {line}" for line in culprit.evidence[:_MAX_EVIDENCE_LINES])]


def _machine(machine: BlamedMachine) -> str:
    """Names a GPU or a NIC only if there is just one. A whole node's would not fit."""
    host = " on ".join(filter(None, (machine.host, machine.kubernetes_node)))
    nics = [nic for nic in machine.nics if nic != "lo"]
    devices = [names[0] for names in (machine.gpu_uuids, nics) if len(names) == 1]
    return ", ".join(filter(None, (host, *devices)))


def _hardware(result: RunResult, culprit: RunCulprit) -> list[str]:
    """A rank's own failure makes its peers' NICs retransmit, so then they are left out."""
    hardware, on_a_path = result.hardware, culprit.kind != "rank"
    lines = [f"{x.host}: Xid {x.code} on {x.gpu_uuid or x.pci}" for x in hardware.xids]
    for nic in hardware.nics if on_a_path else ():
        gains = ", ".join(f"{name.replace('_', ' ')} +{n:,}" for name, n in nic.gained.items())
        lines.append(f"{nic.host} {nic.nic}: {gains}")
    return lines[:_MAX_HARDWARE_LINES]
