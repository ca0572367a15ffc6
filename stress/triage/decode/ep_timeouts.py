"""Decodes an EP kernel's timeout line into the rank that printed it and the rank that it awaits.

Most libraries follow DeepEP's format: a few words, and then named numbers.
Fields are read by name, so neither their order nor a version's extra fields matter. A line that
lacks a needed field names nobody.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from stress.kinds import Phase, Word

V1_RANKS_PER_NODE = 8  # compiled into V1's cross-node kernels
MAX_RANKS = 4096  # above DeepEP's limit: a larger number was glued to other output

MAX_HYBRID_NODES = 32  # V2's limit

Fields = dict[str, tuple[int, ...]]


class Library(Word):
    DEEPEP = "DeepEP"
    NIXL_EP = "NIXL-EP"
    NCCL_EP = "NCCL EP"
    UCCL_EP = "UCCL-EP"
    DEEPGEMM = "DeepGEMM"
    ONE_SIDED = "the one-sided all-to-all"


@dataclass(frozen=True)
class GroupLayout:
    """The sizes of the expert-parallel group, which many lines leave out. None is unknown."""

    scale_up: int = V1_RANKS_PER_NODE
    ranks: int | None = None
    experts: int | None = None
    min_ranks: int = 0
    hybrid: bool = False
    direct: bool = False  # V2 is known not to be in hybrid mode
    printer: int | None = None  # the rank whose output holds the line


@dataclass(frozen=True)
class DecodedWait:
    """One decoded line. With `node_local`, ranks count from the first one of the printer's node."""

    printer: int | None
    awaited: int | None = None
    origin: int | None = None  # the rank whose data `awaited` was to forward
    node_local: bool = False


@dataclass(frozen=True)
class EPTimeout:
    """One timeout line: its words up to the first field, and its fields."""

    head: str
    fields: tuple[tuple[str, tuple[int, ...]], ...]
    library: Library = Library.DEEPEP

    @property
    def phase(self) -> Phase:
        if self.library is Library.UCCL_EP:
            return Phase.DISPATCH
        tag = dict(self.fields).get("tag", (0,))[0] if self.library is Library.DEEPEP else 0
        if "combine" in self.head or tag in (4, 5, 8, 9):
            return Phase.COMBINE
        if tag in (2, 3, 6, 7) or re.search("dispatch|notify|coordinator", self.head):
            return Phase.DISPATCH
        return Phase.UNKNOWN

    def decode(self, layout: GroupLayout) -> DecodedWait:
        fields = _Fields(dict(self.fields))
        for words, decoder in _OWN_DECODERS.get(self.library, _DECODERS):
            if words in self.head:
                with suppress(KeyError):
                    return _plausible(decoder(self.head, fields, layout))
                break
        return DecodedWait(None)


_NAMES = {
    "deepep": Library.DEEPEP,
    "nixl-ep": Library.NIXL_EP,
    "nccl ep": Library.NCCL_EP,
    "deepgemm": Library.DEEPGEMM,
    "ep ": Library.UCCL_EP,
}
_NAME = re.compile(r"(deepep|nixl-ep|nccl ep|deepgemm|ep (?=sender |forwarder |epoch |nvl full))")
_ONE_SIDED = re.compile(
    r"(dispatch|combine)(?:\(\w{1,9}\))?: {1,3}(?:---)?rank (\d{1,4}) "
    r"(?:timed out [a-z_ ]{1,40} rank (\d{1,4})(?![\d%|]|[-:./]\d)|tok \d)"
)
_HEAD = re.compile(
    r"\s{0,9}(?:zcopy )?((?:[a-z()\s_-]{0,60}?)timeout"
    r"(?:\s{0,9}(?:\([a-z\d\s]{1,20}\)|check\s{0,9}failed|for[a-z\s]{1,30}(?=,)))?)"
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


def parse(line: str) -> Iterator[EPTimeout]:
    """Every timeout message in a line. Ranks that share a pipe put several on one."""
    line = line.lower()
    if "timed out" in line:
        for phase, rank, peer in _ONE_SIDED.findall(line):
            ranks = (("rank", (int(rank),)), *([("srcrank", (int(peer),))] if peer else []))
            yield EPTimeout(f"timeoutfor{phase}receive", ranks, Library.ONE_SIDED)
    pieces = _NAME.split(line) if "timeout" in line else []
    for library, text in zip(pieces[1::2], pieces[2::2], strict=True):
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
            yield EPTimeout("".join(head[1].split()), tuple(fields.items()), _NAMES[library])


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
        return DecodedWait(fields["rank myrank"], fields["srcrank dstrank peer"])
    return DecodedWait(fields["rank myrank"])


def _uccl(head: str, fields: _Fields, _: GroupLayout) -> DecodedWait:
    size = V1_RANKS_PER_NODE
    node, gpu = fields["rdma"], fields.below("nvl", size)
    printer = node * size + gpu
    with suppress(KeyError):
        if "nvlfull" in head:
            return DecodedWait(printer, node * size + fields.below("dst", size))
        # Every lane prints the others, even one that has nothing left. A window is the rank's own.
        if "head-wait" in head or ("windowspin" not in head and fields["remaining"] > 0):
            return DecodedWait(printer, fields["srclane lane"] * size + gpu)
    return DecodedWait(printer)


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


def _v2_gin_signal(_head: str, fields: _Fields, layout: GroupLayout) -> DecodedWait:
    """Both numbers are ranks, except in hybrid mode, where they are nodes. The line has no mode."""
    own, peer, size = fields["rank"], fields["signalidx"], layout.scale_up
    nodes = -(-layout.ranks // size) if layout.ranks else MAX_HYBRID_NODES
    printer = layout.printer
    if printer is not None and own == printer // size and (own != printer or layout.hybrid):
        return DecodedWait(printer, peer * size + printer % size)
    if layout.direct or (not layout.hybrid and (max(own, peer) >= nodes or own == printer != 0)):
        return DecodedWait(own, peer)
    return DecodedWait(None)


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


_Decoders = tuple[tuple[str, Callable[[str, _Fields, GroupLayout], DecodedWait]], ...]

_OWN_DECODERS: dict[Library, _Decoders] = {
    Library.UCCL_EP: (("timeout", _uccl),),
    Library.DEEPGEMM: (("nvlinkbarrier", _v1_by_rank),),
}
# DeepEP's lines for pipelines, all-reduce and Engram have no decoder: they count in other groups.
_DECODERS: _Decoders = (
    ("timeoutcheckfailed", _v1_barrier),
    ("timeoutfor", _v1_by_rank),
    ("cleanbarrier", _v1_by_rank),
    ("nvlinkbarrier", _v2_nvlink_barrier),
    ("ginsignal", _v2_gin_signal),
    ("ginbarrier", _v2_gin_barrier),
    ("hybrid", _v2_hybrid),
    ("(scale-", _v2_hybrid),
    ("notify", _v2_notify),
    ("forwarder", _v1_internode),
    ("sender", _v1_internode),
    ("receiver", _v1_internode),
)
