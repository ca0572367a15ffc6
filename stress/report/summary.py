"""The one-screen summary of a run, from what `verdict.json` holds."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stress.analysis.wording import NOTHING_LEARNT, counted, numbered, shape_of
from stress.scenario.document import printable

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_MAX_EVIDENCE_LINES, _MAX_WARNINGS, _MAX_CHARACTERS = 5, 3, 300
_MAX_HARDWARE_LINES = 3
_REPRODUCTIONS = {
    "real_bug": "real bug: the incident is upstream code's own, and no fault provokes it",
    "injected": "injected: the incident is provoked by a fault, and is not upstream code's own",
    "modelled": "modelled: epstress's scheduler follows the engine's rule",
}


def print_summary(result: dict[str, Any], console: Console) -> None:
    title = Text(result["verdict"].upper(), _STYLES[result["verdict"]])
    console.print(
        Text.assemble(title, f"  {_safe(result['name'])}: {_safe(result['reason'], 1000)}"),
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
    for label, key in (("results", "path"), ("replay", "replay")):
        console.print(
            Text.assemble((f"{label:7}", "dim"), f"  {printable(result[key])}"), soft_wrap=True
        )


def _safe(text: str, limit: int = _MAX_CHARACTERS) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[:limit]}..."


def sections_of(result: dict[str, Any]) -> list[tuple[str, list[str]]]:
    sections = [("ran", [_what_ran(result)])]
    if result.get("injected") and result.get("reproduction") != "injected":
        went_badly = result.get("wrong_data") or (result["survival"] or {}).get("problem")
        said = "a fault caused the failure, but not what followed" if went_badly else NOTHING_LEARNT
        sections.append(("basis", [f"injected: {said}"]))
    elif result.get("reproduction"):
        sections.append(("basis", [_REPRODUCTIONS[result["reproduction"]]]))
    if result["outcome"] != "not_started":
        sections.append(("checked", [_checks(result)]))
    if result["speed"]:
        sections.append(("speed", [_speed(result["speed"])]))
    if result["failure"]:
        sections += [("failure", failure_lines(result)), ("culprit", _culprit(result["culprit"]))]
        sections.append(("seen", _hardware(result)))
    if result.get("rerun"):
        sections.append(("rerun", [result["rerun"]["message"]]))
    sections.append(("load", result.get("load_evidence", [])[:_MAX_EVIDENCE_LINES]))
    if "require.transport" in result["reason"] and result["transport_evidence"]:
        sections.append(("traffic", [result["transport_evidence"]]))
    if result["survival"]:
        survival = result["survival"]
        steps = counted(survival["steps_completed"], "step")
        went_on = f"{steps}, going on without {numbered('rank', survival['lost'])}"
        sections.append(("shrink", [f"{went_on}; masked: {survival['masked']}"]))
    slow = [numbered("rank", result["stragglers"])] if result["stragglers"] else []
    slow += slow_links(result)
    if slow:
        reasons = [f"- {line}" for line in result["slow_evidence"][:_MAX_EVIDENCE_LINES]]
        sections.append(("slow", ["; ".join(slow), *reasons]))
    return [*sections, ("warning", result["warnings"][:_MAX_WARNINGS])]


def slow_links(result: dict[str, Any]) -> list[str]:
    hosts = dict(enumerate(node["host"] for node in result["placement"]))
    named = [(pair, [hosts[n] for n in pair if n in hosts]) for pair in result["slow_links"]]
    return [
        f"the link between {numbered('node', pair)}" + (f" ({', '.join(on)})" if on else "")
        for pair, on in named
    ]


def _what_ran(result: dict[str, Any]) -> str:
    shape = shape_of(result["nodes"], result["ranks"])
    if result["outcome"] == "not_started":
        return f"nothing: {result['backend']}, {shape}, did not start"
    gpus = counted(result["gpus"], "shared GPU" if result["shared_gpus"] else "GPU")
    where = f"{counted(result['hosts'], 'host')} and {gpus}"
    return f"{result['backend']} over {result['transport']}, {shape}, on {where}"


def _checks(result: dict[str, Any]) -> str:
    checks = result["checks"]
    some = "" if checks["every"] == 1 else f", in only 1 step of {checks['every']}"
    steps = counted(result["steps_completed"], "step")
    return f"{counted(checks['rows'], 'row')} and their sums{some}; {steps} completed"


def _speed(speed: dict[str, Any]) -> str:
    parts = [f"{speed['steps_per_s']:,.1f} steps/s"]
    for phase in ("dispatch", "combine"):
        if f"{phase}_us" in speed:
            rate = speed.get(f"{phase}_gb_per_s")
            bandwidth = "" if rate is None else f" ({rate:.3g} GB/s)"
            parts.append(f"{phase} {speed[f'{phase}_us']:,.0f} us{bandwidth}")
    return ", ".join(parts) + ("; shared GPU, so not the hardware's" if speed["shared_gpu"] else "")


def failure_lines(result: dict[str, Any]) -> list[str]:
    failure = result["failure"]
    place = failure["phase"] or "an unknown phase"
    if failure["step"] is not None:
        place += f" of step {failure['step']}, layer {failure.get('layer', 0)}"
    if "operation" in failure:
        place += f" ({failure['operation']})"
    seen_by = f" on rank {failure['rank']}" if "rank" in failure else ""
    lines = [
        f"{failure['kind']} in {place}, seen{seen_by} after {failure['detected_after_s']:.2f} s",
        failure["message"],
    ]
    if result["consequences"]:
        lines.append(f"then: {', '.join(result['consequences'])}")
    return lines


def _culprit(culprit: dict[str, Any]) -> list[str]:
    if culprit["kind"] == "unknown":
        suspects = culprit["suspects"]
        name = f"unknown; suspects: {numbered('rank', suspects)}" if suspects else "unknown"
    elif culprit["kind"] == "software":
        name = "software: the library failed, and every rank and link is sound"
    else:
        name = numbered("node", culprit["nodes"])
        if culprit["kind"] == "rank":
            name = f"{numbered('rank', culprit['ranks'])} on {name}"
        elif culprit["kind"] == "link":
            name = f"the link between {name}"
            name += f", at {numbered('rank', culprit['ranks'])}" * (len(culprit["ranks"]) == 2)
        machines = "; ".join(filter(None, map(_machine, culprit["machines"][:2])))
        name += f" ({machines})" if machines else ""
    return [name, *(f"- {line}" for line in culprit["evidence"][:_MAX_EVIDENCE_LINES])]


def _machine(machine: dict[str, Any]) -> str:
    """A whole node's GPUs and NICs would not fit, and its name says it all."""
    host = " on ".join(filter(None, (machine["host"], machine["kubernetes_node"])))
    devices = [names[0] for names in (machine["gpu_uuids"], machine["nics"]) if len(names) == 1]
    return ", ".join(filter(None, (host, *devices)))


def _hardware(result: dict[str, Any]) -> list[str]:
    """A rank's own failure makes its peers' NICs retransmit, so then they are left out."""
    hardware, on_a_path = result["hardware"], result["culprit"]["kind"] != "rank"
    lines = [
        f"{x['host']}: Xid {x['code']} on {x['gpu_uuid'] or x['pci']}" for x in hardware["xids"]
    ]
    for nic in hardware["nics"] if on_a_path else ():
        gains = ", ".join(f"{name.replace('_', ' ')} +{n:,}" for name, n in nic["gained"].items())
        lines.append(f"{nic['host']} {nic['nic']}: {gains}")
    return lines[:_MAX_HARDWARE_LINES]
