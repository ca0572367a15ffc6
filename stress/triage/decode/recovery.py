"""Checks whether the job recovered after a message, since healthy servers print errors too."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

import re2

from stress.kinds import FailureKind as Kind
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import LogLine

MAX_LINES_AHEAD = 300
MAX_SUMMARY_LINES = 60

_READY = rb"fired up and ready|Application startup complete|bandwidth *: \d|\.\.\. passed"
_BATCHES = rb"(?:Prefill|Decode) batch|generation throughput: [1-9]"
_SERVING = _BATCHES + rb'|POST [^\n]{0,80}" 200'
# The end of a run or of a pasted block. What follows may be another run.
_OVER = (
    rb"```|terminate called|[Ss]igquit|SIGQUIT|hit an exception|exit ?code|initialization failed"
    rb'|fatal error|server_args=|non-default args|POST [^\n]{0,80}" 5\d\d'
)
_RETURNED = rb"NCCL (?:error|failure)|nccl\w+Error|NCCL INFO \S+:\d+ (?:\(\w+\) )?-> \d"
_IMPORT = re.compile(r"ImportError|ModuleNotFoundError")
_BAD_REQUEST = re.compile(r"[\w.]{0,80}(?:Value|Validation|Template|JSONDecode)Error")


def weaken_if_recovered(
    signature: LogSignature, window: LogWindow, index: int, line: LogLine, has_frames: bool
) -> LogSignature:
    """`signature`, weakened if the lines after it show the job going on."""
    name, either = signature.name, _READY + b"|" + _SERVING
    if signature.role is Role.HINT:
        return signature
    if name == "kv_transfer":
        # That request did fail, but it is no cause of what comes later.
        lived = _comes_next(either, window, index)
        return replace(signature, role=Role.AFTERMATH) if lived else signature
    if name == "killed_job" and _follows_a_summary(window, index):
        return replace(signature, role=Role.AFTERMATH)
    if name == "ib_port":
        sign = either + b"|port active"
    elif name == "request_exception" and _BAD_REQUEST.match(line.body):
        sign = _SERVING + rb'|POST [^\n]{0,80}" 4\d\d'
    elif name == "exception":
        # Other ranks go on serving for a while after one has lost a thread.
        sign = _READY if has_frames else either
    elif signature.role in (Role.FRAMED, Role.WARNING) or name.endswith("_traffic"):
        # Other ranks and other groups finish starting after one has failed to.
        sign = either if _comes_next(_RETURNED, window, index) else either + b"|Init COMPLETE"
    elif name == "secondary_exception":
        sign = either
    elif signature.kind is Kind.TRANSPORT_INIT or _IMPORT.match(line.body):
        sign = _READY
    else:
        return signature
    return signature.as_hint() if _comes_next(sign, window, index) else signature


def served_before(window: LogWindow, index: int) -> bool:
    """Whether the same run was serving shortly before the line."""
    before = b"\n".join(window.raw[max(index - MAX_SUMMARY_LINES, 0) : index])
    signs = list(_searcher(_BATCHES).finditer(before))
    return bool(signs) and signs[-1][1] is not None


def serves_after(window: LogWindow, index: int) -> bool:
    return _comes_next(_BATCHES, window, index)


def _follows_a_summary(window: LogWindow, index: int) -> bool:
    """An engine whose child has failed says so, and then kills its own process tree."""
    near = b"\n".join(window.raw[max(index - MAX_SUMMARY_LINES, 0) : index + 3]).lower()
    return b"sigquit" in near or b"fatal signal from worker" in near


def _comes_next(sign: bytes, window: LogWindow, index: int) -> bool:
    after = b"\n".join(window.raw[index + 1 : index + MAX_LINES_AHEAD])
    found = _searcher(sign).search(after)
    return found is not None and found[1] is not None


@cache
def _searcher(sign: bytes) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(b"(" + sign + b")|" + _OVER, options)
