"""Joins a launch command that spans lines, in a shell script or a Kubernetes manifest."""

import codecs
import re
from collections.abc import Container, Sequence

from stress.deployment.settings import MODEL_CONFIG_CUE

MAX_LINES = 100
MAX_CHARS = 40_000
_MAX_CONFIG_LINES = 1000

_OPTION = re.compile(rb"""\s{0,200}(?:- )?["']?--?\w""")
_LIST_ITEM = re.compile(rb"""\s{0,200}(?:- |["'])""")
_ARGUMENTS = re.compile(rb"\s{0,200}args:")
_VARIABLE = re.compile(r"\$[{(]?(\w{1,60})(?::-([\w./-]{1,300}))?[})]?")
_ASSIGNMENT = re.compile(
    rb"""^\s{0,20}(?:export )?(\w{1,60})=["']?(?:\$\{\w{1,60}:-)?([\w./-]{1,300})\}?["']?\s{0,9}$"""
)


def command_at(lines: Sequence[bytes], index: int, pieces: Container[int] = ()) -> str:
    """The command that starts at `lines[index]`, with the variables set above it filled in.

    `pieces` are the indices of lines that were split off the line before them for being too long.
    """
    if MODEL_CONFIG_CUE.encode() in lines[index] and (config := _json_around(lines, index)):
        return config.decode(errors="replace")
    text = _continued(lines, index, pieces).decode(errors="replace")
    if "$" not in text:
        return text
    found = map(_ASSIGNMENT.match, lines[max(index - MAX_LINES, 0) : index])
    values = {each[1].decode(): each[2].decode() for each in found if each}
    return _VARIABLE.sub(lambda used: values.get(used[1]) or used[2] or "$", text)


def _json_around(lines: Sequence[bytes], index: int) -> bytes:
    """From the start of the JSON object that `lines[index]` is a field of."""
    for start in range(index, max(index - MAX_LINES, -1), -1):
        if lines[start].lstrip(codecs.BOM_UTF8).startswith(b"{"):
            text = b"".join(lines[start : start + _MAX_CONFIG_LINES])
            return text.removeprefix(codecs.BOM_UTF8)[:MAX_CHARS]
    return b""


def _continued(lines: Sequence[bytes], index: int, pieces: Container[int]) -> bytes:
    text = lines[index]
    in_a_list = bool(_LIST_ITEM.match(text)) or b"command:" in text
    for at in range(index + 1, min(index + MAX_LINES, len(lines))):
        following = lines[at]
        is_an_item = in_a_list and (_LIST_ITEM.match(following) or _ARGUMENTS.match(following))
        if at in pieces:
            text += following
        elif is_an_item or text.rstrip().endswith(b"\\") or _OPTION.match(following):
            text += b" " + following
        else:
            break
        if len(text) > MAX_CHARS:
            break
    return text
