"""Decodes DeepEP's timeout lines into the rank that printed them and the rank that it awaits.

Fields are read by name, so neither their order nor a version's extra fields matter. A line that
lacks a needed field names nobody.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from stress.kinds import Phase

V1_RANKS_PER_NODE = 8  # compiled into V1's cross-node kernels
MAX_RANKS = 4096  # above DeepEP's limit: a larger number was glued to other output

Fields = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class GroupLayout:
    """The sizes of the expert-parallel group, which many lines leave out. None is unknown."""

    scale_up: int = V1_RANKS_PER_NODE
    ranks: int | None = None
    experts: int | None = None
    min_ranks: int = 0
    hybrid: bool = False


@dataclass(frozen=True)
class DecodedWait:
    """One decoded line. With `node_local`, ranks count from the first one of the printer's node."""

    printer: int | None
    awaited: int | None = None
    origin: int | None = None  # the rank whose data `awaited` was to forward
    node_local: bool = False


@dataclass(frozen=True)
class DeepEPTimeout:
    """One timeout line: its words up to the first field, and its fields."""

    head: str
    fields: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def phase(self) -> Phase:
        tag = dict(self.fields).get("tag", (0,))[0]
        if "combine" in self.head or tag in (4, 5, 8, 9):
            return Phase.COMBINE
        if tag in (2, 3, 6, 7) or re.search("dispatch|notify|coordinator", self.head):
            return Phase.DISPATCH
        return Phase.UNKNOWN

    def decode(self, layout: GroupLayout) -> DecodedWait:
        fields = _Fields(dict(self.fields))
        for words, decoder in _DECODERS:
            if words in self.head:
                with suppress(KeyError):
                    return _plausible(decoder(self.head, fields, layout))
                break
        return DecodedWait(None)


_HEAD = re.compile(
    r"deepep\s{0,9}(?:zcopy )?((?:[a-z()\s_-]{0,60}?)timeout"
    r"(?:\s{0,9}(?:\([a-z\s]{1,20}\)|check\s{0,9}failed|for[a-z\s]{1,30}(?=,)))?)"
    r"(?:: -?\d{1,10} (?=\(rank))?"  # an early barrier put a nameless value before its fields
)
_NUMBER = r"-?\d{1,20}"
_FIELD = re.compile(
    rf"[\s,:(]{{0,9}}([a-z][a-z_\s-]{{0,30}}?)[\s:=(]{{0,9}}"
    rf"({_NUMBER}(?:\s{{0,3}}[,/|]\s{{0,3}}{_NUMBER}){{0,7}})"
    # A number that runs into a percentage, date, unit or label is mixed with other output.
    r"(?![\d%|]|[-:./]\d|: |(?:it|[kmg]i?b?|b|m?s)\b)\)?"
)
# Only these hold several numbers. In any other, `15/100` is its last digit and a progress count.
_LISTS = ("rank", "scaleout", "scaleup", "status", "meta", "scaleouttail")
_COUNT = re.compile(r"-?\d{1,20}(?:\s?/|\||,\d)")


def parse(line: str) -> Iterator[DeepEPTimeout]:
    """Every timeout message in a line. Ranks that share a pipe put several on one."""
    for piece in line.lower().replace("nixl-ep", "deepep").split("deepep")[1:]:
        text = "deepep" + piece
        if head := _HEAD.match(text):
            fields: Fields = {}
            at = head.end()
            while (field := _FIELD.match(text, at)) and len(fields) < 20:
                name = "".join(field[1].split()).replace("-", "").replace("_", "")
                if name in fields:  # the tail of another rank's line
                    break
                if name not in _LISTS and _COUNT.match(field[2]):
                    break
                fields[name] = tuple(map(int, re.findall(_NUMBER, field[2])))
                at = field.end()
            yield DeepEPTimeout("".join(head[1].split()), tuple(fields.items()))


class _Fields:
    def __init__(self, values: Fields) -> None:
        self.values = values

    def __getitem__(self, names: str) -> int:
        """The first number of the first of these space-separated spellings that is present."""
        for name in names.split():
            if name in self.values:
                return self.values[name][0]
        raise KeyError(names)

    def below(self, names: str, limit: int) -> int:
        if not 0 <= self[names] < limit:
            raise KeyError(names)
        return self[names]


def _v1_internode(head: str, fields: _Fields, _: GroupLayout) -> DecodedWait:
    size = V1_RANKS_PER_NODE
    node, gpu = fields["rdma ib"], fields.below("nvl", size)
    printer = node * size + gpu
    with suppress(KeyError):
        if not _v1_line_is_a_wait(head, fields):
            return DecodedWait(printer)
        if "nvlreceiver" in head:
            forwarder = fields.below("srcnvl", size)
            source = fields.values.get("srcrdma")
            origin = source[0] * size + forwarder if source else None
            return DecodedWait(printer, node * size + forwarder, origin)
        if "nvlsender" in head or "nvlcheck" in head:
            peer = "srcnvl" if head.startswith("combineforwarder") else "dstnvl"
            return DecodedWait(printer, node * size + fields.below(peer, size))
        sends = "sender" in head or head.startswith("combineforwarder")
        sender = "srcrdmalane srcrdma srcib srcrdmarank sourcerdma"
        lane = fields["dstrdmalane dstrdma dstib" if sends else sender]
        return DecodedWait(printer, lane * size + gpu)
    return DecodedWait(printer)


def _v1_line_is_a_wait(head: str, fields: _Fields) -> bool:
    """Every lane of a warp prints these three messages, even a lane that waits for nothing."""
    if "coordinator" in head:
        return fields["remaining tokenstosend numtokenstosend"] > 0
    if head.startswith("dispatchforwarder") and "rdmacheck" in head:
        return fields["expected expect"] > 0
    if head.startswith("combinenvlsender"):
        return fields["start"] < fields["end"]
    return True


def _v1_barrier(_head: str, fields: _Fields, _: GroupLayout) -> DecodedWait:
    printer = fields.below("rank", V1_RANKS_PER_NODE)
    with suppress(KeyError):
        if fields["value"] > 0:
            return DecodedWait(printer, fields.below("thread", V1_RANKS_PER_NODE), node_local=True)
    return DecodedWait(printer, node_local=True)


def _v1_by_rank(_head: str, fields: _Fields, _: GroupLayout) -> DecodedWait:
    """Low-latency lines name the peer; those of the one-node kernels do not."""
    with suppress(KeyError):
        return DecodedWait(fields["rank"], fields["srcrank dstrank"])
    return DecodedWait(fields["rank"])


def _v2_nvlink_barrier(_head: str, fields: _Fields, _: GroupLayout) -> DecodedWait:
    # Tags 2 to 5 belong to the kernels for a group that is one NVLink domain.
    return DecodedWait(fields["nvl"], node_local=not 2 <= fields["tag"] <= 5)


def _v2_gin_barrier(head: str, fields: _Fields, layout: GroupLayout) -> DecodedWait:
    # Outside hybrid mode the line has a constant 1 for `scaleout` and the rank for `scaleup`.
    tag, gpu = fields["tag"], fields["scaleup"]
    hybrid = tag >= 6 or (tag < 2 and (layout.hybrid or fields["scaleout"] != 1))
    if hybrid:
        return _v2_hybrid(head, fields, layout)
    with suppress(KeyError):
        return DecodedWait(gpu, fields["thread"])
    return DecodedWait(gpu)


def _v2_notify(head: str, fields: _Fields, layout: GroupLayout) -> DecodedWait:
    printer = fields["rank"]
    if "reduction" in head or "thread" not in fields.values:
        return DecodedWait(printer)
    # The first slots hold one count per rank, and the rest one per expert.
    slot = fields["thread"]
    if slot < (layout.ranks or max(layout.min_ranks, printer + 1)):
        return DecodedWait(printer, slot)
    if layout.ranks and layout.experts and layout.ranks <= layout.experts > slot - layout.ranks:
        return DecodedWait(printer, (slot - layout.ranks) // (layout.experts // layout.ranks))
    return DecodedWait(printer)


def _v2_hybrid(head: str, fields: _Fields, layout: GroupLayout) -> DecodedWait:
    node, gpu = fields["scaleout"], fields["scaleup"]
    size = (*fields.values["scaleup"], layout.scale_up)[1]
    printer = node * size + gpu
    with suppress(KeyError):
        if "scale-upwait" in head:
            if fields["wait"] == 1 and fields["recv"] >= fields["tail"]:
                return DecodedWait(printer, node * size + fields.below("lane", size))
        elif "forwarding" in head:
            if fields.values["scaleouttail"] == (0, fields["oldscaleouttail"]):
                return DecodedWait(printer, fields["lane"] * size + gpu)
        elif "ginbarrier" in head:
            return DecodedWait(printer, fields["thread"] * size + gpu)
        elif "scale-out" in head:
            return DecodedWait(printer, fields["waitscaleout lane"] * size + gpu)
    return DecodedWait(printer)


def _plausible(wait: DecodedWait) -> DecodedWait:
    printer, awaited, origin = (
        rank if rank is not None and 0 <= rank < MAX_RANKS else None
        for rank in (wait.printer, wait.awaited, wait.origin)
    )
    return (
        DecodedWait(None)
        if printer is None
        else DecodedWait(printer, awaited, origin, wait.node_local)
    )


_DECODERS: tuple[tuple[str, Callable[[str, _Fields, GroupLayout], DecodedWait]], ...] = (
    ("timeoutcheckfailed", _v1_barrier),
    ("timeoutfor", _v1_by_rank),
    ("nvlinkbarrier", _v2_nvlink_barrier),
    ("ginbarrier", _v2_gin_barrier),
    ("hybrid", _v2_hybrid),
    ("(scale-", _v2_hybrid),
    ("notify", _v2_notify),
    ("forwarder", _v1_internode),
    ("sender", _v1_internode),
    ("receiver", _v1_internode),
)
