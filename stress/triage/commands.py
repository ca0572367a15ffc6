"""A launch command as people paste it: from a shell script, or from a Kubernetes manifest."""

import re

from stress.triage.pages import Page

MAX_LINES = 100
MAX_CHARS = 40_000

_OPTION = re.compile(rb"""\s{0,200}(?:- )?["']?--?\w""")
_LIST_ITEM = re.compile(rb"""\s{0,200}(?:- |["'])""")
_ARGUMENTS = re.compile(rb"\s{0,200}args:")
_VARIABLE = re.compile(r"\$[{(]?(\w{1,60})(?::-([\w./-]{1,300}))?[})]?")
_ASSIGNMENT = re.compile(
    rb"""^\s{0,20}(?:export )?(\w{1,60})=["']?(?:\$\{\w{1,60}:-)?([\w./-]{1,300})\}?["']?\s{0,9}$"""
)


def command_at(page: Page, index: int) -> str:
    """A line with those that continue it, and with the variables that are set above it."""
    text = _continued(page, index).decode(errors="replace")
    if "$" not in text:
        return text
    found = map(_ASSIGNMENT.match, page.raw[max(index - MAX_LINES, 0) : index])
    values = {each[1].decode(): each[2].decode() for each in found if each}
    return _VARIABLE.sub(lambda used: values.get(used[1]) or used[2] or "$", text)


def _continued(page: Page, index: int) -> bytes:
    text = page.raw[index]
    in_a_list = bool(_LIST_ITEM.match(text)) or b"command:" in text
    for at in range(index + 1, min(index + MAX_LINES, len(page))):
        following = page.raw[at]
        is_an_item = in_a_list and (_LIST_ITEM.match(following) or _ARGUMENTS.match(following))
        if page.is_piece(at):
            text += following
        elif is_an_item or text.rstrip().endswith(b"\\") or _OPTION.match(following):
            text += b" " + following
        else:
            break
        if len(text) > MAX_CHARS:
            break
    return text
