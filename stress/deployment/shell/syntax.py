"""Parses shell text with tree-sitter, within limits of size and time."""

import re
import time
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from stress.errors import BadInput

MAX_SCRIPT_BYTES = 2**18
_READ_BYTES = 256
_MAX_PARSE_S = 1.0
_BACKSLASH = "\\"
# Blanks that an editor left after a backslash, and the `# comment` idiom, which the parser lacks.
_CONTINUATION = re.compile(r"\\[ \t]+$", re.MULTILINE)
_INLINE_COMMENT = re.compile(r"`#[^`\n]{0,500}`|\$\(#[^)\n]{0,500}\)")


@dataclass(frozen=True)
class Source:
    """Where a text is. Its first line is line `line` of `file`."""

    file: str
    line: int = 1

    @classmethod
    def at(cls, origin: str) -> "Source":
        file, _, line = origin.rpartition(":")
        return cls(file, int(line)) if line.isdecimal() else cls(origin)

    def origin(self, node: Node) -> str:
        return f"{self.file}:{self.line + node.start_point[0]}"


def parse(text: str, source: Source) -> Node:
    """The parser is slow on some nonsense, so a trial whose input can end early comes first.

    Raises `BadInput`.
    """
    text = _INLINE_COMMENT.sub("", _CONTINUATION.sub(r"\\", text))
    # The last line may have lost the one that it was continued on.
    data = f"{text.rstrip().removesuffix(_BACKSLASH)}\n".encode(errors="replace")
    if len(data) > MAX_SCRIPT_BYTES:
        raise BadInput(f"{source.file}: is larger than the limit of {MAX_SCRIPT_BYTES} bytes")

    deadline = time.process_time() + _MAX_PARSE_S

    def read(offset: int, _: object) -> bytes:
        return data[offset : offset + _READ_BYTES] if time.process_time() < deadline else b""

    Parser(_BASH).parse(read)
    if time.process_time() > deadline:
        raise too_much(source)
    return Parser(_BASH).parse(data).root_node


def too_much(source: Source) -> BadInput:
    return BadInput(
        f"{source.file}: takes too much work to follow. Give only the command that starts the "
        "engine, and its variables"
    )


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def text_between(parent: Node, start_byte: int, end_byte: int) -> str:
    """The parser leaves some text, such as blanks and newlines, out of every child."""
    offset = parent.start_byte
    return (parent.text or b"")[start_byte - offset : end_byte - offset].decode(errors="replace")


_BASH = Language(tree_sitter_bash.language())
