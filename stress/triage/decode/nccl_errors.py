"""Reads PyTorch's report of an NCCL error: an exception, NCCL's code, then its last warning.

Only the warning says what happened. It lacks the usual `file:line NCCL WARN`, and the traceback
that shows where it came from is several lines above.
"""

import re
from dataclasses import replace

from stress.triage.decode.matching import match
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import LogLine

LAST_ERROR = "Last error:"
MAX_REPORT_LINES = 6

_CODE = re.compile(r"nccl[A-Z]\w{1,30}: ")
_NOT_A_WARNING = re.compile(r"Exception |frame #|Traceback|File \"|[\w.]{1,80}Error\b|\W*$")


def exception_above(window: LogWindow, index: int) -> int | None:
    """The first line of the report that the line at `index` is part of, if it is part of one."""
    above = range(index - 1, max(index - MAX_REPORT_LINES, 0) - 1, -1)
    is_warning = any(LAST_ERROR in window[at].text for at in (index, *above[:1]))
    if not (is_warning or _CODE.match(window[index].body)):
        return None
    return next((at for at in above if "NCCL error" in window[at].text), None)


def last_warning(window: LogWindow, index: int) -> tuple[int, LogSignature] | None:
    """The index and signature of the warning after `Last error:`, unless a row knows its words."""
    if not re.search(r"NCCL error|nccl\w{1,30}:", window.joined(max(index - 2, 0), index).text):
        return None
    text = window[index].text.partition(LAST_ERROR)[2].strip()
    if not text and index + 1 < len(window):
        index, text = index + 1, window[index + 1].body
    if _NOT_A_WARNING.match(text) or match(text) or " " not in text:
        return None
    signature = match(f"last_error:0 NCCL WARN {text}")
    return (index, signature) if signature and signature.role is not Role.HINT else None


def as_one(head: LogLine, line: LogLine) -> LogLine:
    """`line` joined to the exception's own text, which may say that a group was being created."""
    return replace(line, body=f"{head.body} {line.body}")
