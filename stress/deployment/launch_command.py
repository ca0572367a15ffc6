"""Joins a launch command that spans lines, in a shell script or a Kubernetes manifest."""

import codecs
import contextlib
import re
from collections.abc import Container, Sequence

from stress.deployment.settings import MODEL_CONFIG_CUE
from stress.errors import BadInput

MAX_LINES = 100
MAX_CHARS = 40_000
_MAX_CONFIG_LINES = 1000

_OPTION = re.compile(rb"""\s{0,200}(?:- )?["']?--?\w""")
_LIST_ITEM = re.compile(rb"""\s{0,200}(?:- |["'])""")
_ARGUMENTS = re.compile(rb"\s{0,200}args:")
_ASSIGNMENT = re.compile(rb"""\s{0,20}(?:export |: "?\$\{)?(\w{1,60})[+:]?=""")
_OPEN_ARRAY = re.compile(rb"=\([^)]*$")
_NAME = re.compile(rb"\w{1,60}")
# As a manifest spells a variable.
_REFERENCE = re.compile(r"\$\((\w{1,60})\)")
_MAX_SCRIPT_CHARS, _MAX_WORK = 8000, 3000


def command_at(lines: Sequence[bytes], index: int, pieces: Container[int] = ()) -> str:
    """The command that starts at `lines[index]`, with the variables set above it filled in.

    `pieces` are the indices of lines that were split off the line before them for being too long.
    """
    if MODEL_CONFIG_CUE.encode() in lines[index] and (config := _json_around(lines, index)):
        return config.decode(errors="replace")
    text = _continued(lines, index, pieces).decode(errors="replace")
    if "$" not in text:
        return text
    return _expanded(text, _assignments(lines[max(index - MAX_LINES, 0) : index], text))


def _assignments(above: Sequence[bytes], command: str) -> str:
    """The lines that set a variable which the command uses, or which such a line does."""
    wanted, kept = set(_NAME.findall(command.encode())), list[bytes]()
    for at in reversed(range(len(above))):
        if (found := _ASSIGNMENT.match(above[at])) and found[1] in wanted:
            ends = (end for end in range(at, len(above)) if above[end].rstrip().endswith(b")"))
            last = next(ends, at) if _OPEN_ARRAY.search(above[at][:200]) else at
            kept.append(b"\n".join(line.rstrip() for line in above[at : last + 1]))
            wanted.update(_NAME.findall(kept[-1]))
    return b"\n".join(reversed(kept)).decode(errors="replace")


def _expanded(command: str, assignments: str) -> str:
    """As `init` works it out. What is unknown becomes a bare `$`."""
    from stress.deployment.shell.commands import Program, follow
    from stress.deployment.shell.files import Files
    from stress.deployment.shell.interpreter import Context
    from stress.deployment.shell.values import State, Word, known_part

    # In a here-document, the quotes of a log or a manifest do not have to match.
    body = _REFERENCE.sub(r"${\1}", command).replace("`", " ").replace("\\", " ")
    script = f"{assignments}\nexpand <<EPSTRESS\n{body}\nEPSTRESS"
    found: list[Program] = []
    if len(script) <= _MAX_SCRIPT_CHARS:
        with contextlib.suppress(BadInput):
            follow(
                Word(script, ""), Context(Files(None), work_left=_MAX_WORK), State(), found.append
            )
    if found and found[-1].stdin:
        return known_part(found[-1].stdin.text, instead="$")
    return re.sub(r"\$[{(]*\w*", "$", command)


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
