"""PyTorch's report of an NCCL error: an exception, NCCL's code, and then NCCL's last warning.

The warning is the only part that says what happened. It comes without the frame that would place
it, and the traceback that does is several lines above.
"""

import re
from dataclasses import replace

from stress.triage.lines import Line
from stress.triage.pages import Page
from stress.triage.signatures import Role, Signature, match

LAST_ERROR = "Last error:"
MAX_REPORT_LINES = 6

_CODE = re.compile(r"nccl[A-Z]\w{1,30}: ")
_NOT_A_WARNING = re.compile(r"Exception |frame #|Traceback|File \"|[\w.]{1,80}Error\b|\W*$")


def exception_above(page: Page, index: int) -> int | None:
    """The line that starts the report which the line at `index` continues, if it continues one."""
    above = range(index - 1, max(index - MAX_REPORT_LINES, 0) - 1, -1)
    is_warning = any(LAST_ERROR in page[at].text for at in (index, *above[:1]))
    if not (is_warning or _CODE.match(page[index].body)):
        return None
    return next((at for at in above if "NCCL error" in page[at].text), None)


def last_warning(page: Page, index: int) -> tuple[int, Signature] | None:
    """The warning that `Last error:` at `index` announces, if only its frame would place it."""
    if not re.search(r"NCCL error|nccl\w{1,30}:", page.joined(max(index - 2, 0), index).text):
        return None
    text = page[index].text.partition(LAST_ERROR)[2].strip()
    if not text and index + 1 < len(page):
        index, text = index + 1, page[index + 1].body
    if _NOT_A_WARNING.match(text) or match(text) or " " not in text:
        return None
    signature = match(f"last_error:0 NCCL WARN {text}")
    return (index, signature) if signature and signature.role is not Role.HINT else None


def as_one(head: Line, line: Line) -> Line:
    """`line` with the exception's own words, which may say that a group was being made."""
    return replace(line, body=f"{head.body} {line.body}")
