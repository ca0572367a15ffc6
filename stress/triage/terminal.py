"""Lays out a diagnosis as text for a terminal."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from stress.kinds import Phase
from stress.triage.diagnose.findings import (
    PASTED_STACKS,
    Diagnosis,
    Observation,
    Suspect,
    WaitEdge,
    listed,
)
from stress.triage.read.lines import printable

WIDTH = 100
MAX_WAITS = 16
MAX_GROUPS = 10
MAX_QUOTE_CHARS = 280


def render(diagnosis: Diagnosis) -> str:
    failure, evidence = diagnosis.failure, diagnosis.evidence
    if failure is None:
        count = len(diagnosis.files)
        lines = [f"No failure found in {count} file{'s' * (count != 1)}."]
    else:
        phase = "" if failure.phase is Phase.UNKNOWN else f" in {failure.phase}"
        alike = [seen for seen in evidence if seen.relation in ("first", "same")]
        proviso = ", if the job hangs" if failure.signature == PASTED_STACKS else ""
        lines = [f"First cause{proviso}: {failure.kind}{phase}", *_quoted(alike, name_kinds=False)]
    sections = {
        "Consequences": _quoted([seen for seen in evidence if seen.relation == "consequence"]),
        "Who waited for whom": _waits(diagnosis.waits),
        "Suspects": _numbered([_suspect(suspect) for suspect in diagnosis.suspects]),
        "Decoded": _bullets(diagnosis.notes),
        "Likely causes": _numbered([f"{c.cause}\nTest: {c.experiment}" for c in diagnosis.causes]),
        "Not counted as failures": _quoted([seen for seen in evidence if seen.relation == "hint"]),
        "What the log cannot tell": _bullets(diagnosis.caveats),
    }
    for title, section in sections.items():
        if body := list(section):
            lines += ["", title, *body]
    return "\n".join(map(printable, lines))


def _quoted(observations: list[Observation], name_kinds: bool = True) -> Iterator[str]:
    """One quotation for each sort of message, with the ranks that printed it."""
    groups = defaultdict(list)
    for seen in observations:
        groups[seen.signature].append(seen)
    for group in list(groups.values())[:MAX_GROUPS]:
        seen, count = group[0], sum(member.count for member in group)
        ranks = [member.rank for member in group if member.rank is not None]
        facts = [
            *([f"{seen.kind}"] if name_kinds else []),
            f"{seen.file}:{seen.line}",
            *([listed("rank", ranks)] if ranks else []),
            *([f"{count} lines"] if count > 1 else []),
        ]
        yield f"  {', '.join(facts)}"
        cut = "..." if len(seen.message) > MAX_QUOTE_CHARS else ""
        yield f"    {seen.message[:MAX_QUOTE_CHARS]}{cut}"
    if len(groups) > MAX_GROUPS:
        yield f"  and {len(groups) - MAX_GROUPS} more, which --json lists"


def _waits(edges: list[WaitEdge]) -> Iterator[str]:
    groups = defaultdict(list)
    for edge in edges:
        groups[edge.awaited, (edge.place or edge.file) if edge.node_local else None].append(edge)
    ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
    for (awaited, node), group in ordered[:MAX_WAITS]:
        noun = "local rank" if node else "rank"
        origins = [edge.origin for edge in group if edge.origin is not None]
        relay = f", forwarding for {listed('rank', origins)}" if origins else ""
        place = f" on {group[0].place}" if node and group[0].place else ""
        waiters = listed(noun, (edge.rank for edge in group))
        yield f"  {waiters} -> {noun} {awaited}{relay}{place}  ({group[0].file}:{group[0].line})"
    if len(groups) > MAX_WAITS:
        yield f"  and {len(groups) - MAX_WAITS} more, which --json lists"


def _suspect(suspect: Suspect) -> str:
    name = listed("rank", suspect.ranks)
    if suspect.kind != "rank":
        number = suspect.rail if suspect.kind == "rail" else suspect.nodes[0]
        name = f"{suspect.kind} {number} ({name})"
    return f"{name}: {suspect.reason}"


def _numbered(items: list[str]) -> Iterator[str]:
    for number, item in enumerate(items, 1):
        yield from _wrapped(f"  {number}. ", item)


def _bullets(items: list[str]) -> Iterator[str]:
    for item in items:
        yield from _wrapped("  - ", item)


def _wrapped(mark: str, text: str) -> Iterator[str]:
    indent = " " * len(mark)
    for at, paragraph in enumerate(text.split("\n")):
        yield from textwrap.wrap(
            paragraph,
            WIDTH,
            initial_indent=indent if at else mark,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
