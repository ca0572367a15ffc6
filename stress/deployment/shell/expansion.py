"""Expands the words of a command: quotes, variables, arrays and their operators."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tree_sitter import Node

from stress.deployment.shell.syntax import Source, parse, text_between, text_of
from stress.deployment.shell.values import OUTPUT, State, Word, is_known, unknown, unknown_names

_MAX_RANGE = 1024
# Of a value that a pattern is tried on, at each length.
_MAX_MATCHED = 512
_IN_DOUBLE_QUOTES = re.compile(r'\\(?:([$`"\\])|\n)')
_IN_HERE_DOCUMENT = re.compile(r"\\(?:([$`\\])|\n)")
_UNQUOTED = re.compile(r"\\(?:\n|(.))")
_EXPANDED = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")


class Shell(Protocol):
    """What expansion needs of the interpreter."""

    state: State
    source: Source

    def spend(self, work: int) -> None: ...
    def assign(self, name: str, value: Word, key: str = "0") -> None: ...
    def output_of(self, substitution: Node) -> str: ...
    def number(self, node: Node) -> str: ...
    def took_default(self, name: str) -> None: ...


class _Piece(NamedTuple):
    text: str
    # Whether blanks in it separate words, as they do in an unquoted variable.
    splits: bool = False
    # Whether it starts a word, as each item of "${array[@]}" but the first does.
    starts: bool = False
    origin: str = ""


class Expander:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def words(self, nodes: Iterable[Node]) -> list[Word]:
        """The arguments that these nodes become."""
        words: list[Word] = []
        is_open, end_byte = False, -1
        for node in nodes:
            origin = self._shell.source.origin(node)
            is_open, end_byte = is_open and node.start_byte == end_byte, node.end_byte
            for piece in self._pieces(node, quoted=False):
                parts = re.split(r"\s+", piece.text) if piece.splits else [piece.text]
                for index, part in enumerate(parts):
                    is_open = is_open and not (index or piece.starts)
                    self._shell.spend(1 + len(part) // 256)
                    if is_open:
                        words[-1] = words[-1]._replace(text=words[-1].text + part)
                    elif part or not piece.splits:
                        words.append(Word(part, piece.origin or origin))
                        is_open = True
        return words

    def text(self, *nodes: Node | None) -> str:
        """The one value of a place where nothing is split, such as an assignment."""
        return self._joined(p for node in nodes if node for p in self._pieces(node, quoted=False))

    def here_document(self, body: Node) -> str:
        return self._joined(self._between(body, body.start_byte, body.end_byte, _IN_HERE_DOCUMENT))

    def _joined(self, pieces: Iterable[_Piece]) -> str:
        texts = []
        for piece in pieces:
            self._shell.spend(1 + len(piece.text) // 16)
            texts.append(" " * piece.starts + piece.text)
        return "".join(texts)

    def _pieces(self, node: Node, quoted: bool) -> Iterator[_Piece]:
        self._shell.spend(1)
        if node.type == "raw_string":
            yield _Piece(text_of(node)[1:-1])
        elif node.type == "ansi_c_string":
            yield _Piece(text_of(node)[2:-1].replace("\\n", "\n").replace("\\'", "'"))
        elif node.type == "string":
            inner = [
                *self._between(node, node.start_byte + 1, node.end_byte - 1, _IN_DOUBLE_QUOTES)
            ]
            # An empty array in quotes is no word at all.
            yield from inner if inner or "@" in text_of(node) else [_Piece("")]
        elif node.type in ("simple_expansion", "expansion"):
            yield from self._parameter(node, quoted)
        elif node.type == "command_substitution" and text_of(node).startswith("$(("):
            # In a here-document, the parser takes arithmetic for a command in a subshell.
            self._shell.spend(10 + len(text_of(node)) // 16)
            again = parse(text_of(node)[1:], self._shell.source).children[0]
            is_arithmetic = again.type == "compound_statement" and not again.has_error
            yield _Piece(self._shell.number(again) if is_arithmetic else unknown())
        elif node.type == "command_substitution":
            yield _Piece(self._shell.output_of(node).rstrip("\n"), not quoted)
        elif node.type == "arithmetic_expansion":
            yield _Piece(self._shell.number(node))
        elif node.type == "brace_expression":
            first, last = (int(text_of(end)[:9]) for end in node.named_children)
            yield _Piece(" ".join(map(str, range(first, last + 1)[:_MAX_RANGE])), splits=True)
        elif node.type == "process_substitution":
            yield _Piece(unknown())
        elif node.children:
            for child in node.children:
                yield from self._pieces(child, quoted)
        else:
            yield _Piece(_UNQUOTED.sub(r"\1", text_of(node)))

    def _between(self, node: Node, at: int, end: int, escape: re.Pattern[str]) -> Iterator[_Piece]:
        """Quoted text, with the expansions in it."""
        for child in node.children:
            if child.type in _EXPANDED:
                # The parser counts blanks before an expansion as a part of it.
                start = child.end_byte - len((child.text or b"").lstrip(b" \t\n\\"))
                if literal := text_between(node, at, start):
                    yield _Piece(escape.sub(r"\1", literal))
                yield from self._pieces(child, quoted=True)
                at = child.end_byte
        if literal := text_between(node, at, end):
            yield _Piece(escape.sub(r"\1", literal))

    def _parameter(self, node: Node, quoted: bool) -> Iterator[_Piece]:
        parts = node.children[1 : -1 if node.type == "expansion" else None]
        prefix = parts.pop(0).type if len(parts) > 1 and parts[0].type in ("#", "!") else ""
        if not parts:
            yield _Piece(unknown())
            return
        name, key = text_of(parts[0]), "0"
        if parts[0].type == "subscript":
            name = text_of(parts[0].child_by_field_name("name"))
            key = self.key_of(parts[0])
        elif name in ("@", "*"):
            key = name
        if prefix == "!" and key == "0":
            name = "".join(word.text for word in self._values(name, key) or ())
        values = self._values(name, key)
        if prefix == "#" or (prefix == "!" and key != "0"):
            values = self._measured(name, key, prefix, values)
        if len(parts) > 1:
            operator, operand = parts[1].type, parts[2:]
            if operator.lstrip(":") in ("-", "=", "+", "?"):
                if (chosen := self._chosen(node, name, values, operator, quoted)) is not None:
                    yield from chosen
                    return
            elif values is not None:
                values = self._edited(name, values, operator, operand, key in ("@", "*"))
        if values is None:
            values = [Word(unknown(name), "")]
        for index, word in enumerate(values):
            is_joined = key == "*" and quoted
            text = " " * bool(index and is_joined) + word.text
            origin = word.origin if key == "@" or re.search(r"(^|\s)--", text) else ""
            yield _Piece(text, not quoted, bool(index) and not is_joined, origin)

    def key_of(self, subscript: Node) -> str:
        index = subscript.child_by_field_name("index")
        key = self.text(index)
        name = text_of(subscript.child_by_field_name("name"))
        is_a_list = all(map(str.isdecimal, self._shell.state.variables.get(name, {"": 0})))
        if index and is_a_list and key in self._shell.state.variables:
            return self._shell.number(index)
        return key

    def _values(self, name: str, key: str) -> list[Word] | None:
        """None for a variable that the script does not set, and so may be set outside it."""
        state = self._shell.state
        if not is_known(name, key):
            return [Word(unknown(*unknown_names(name, key)), "")]
        if name in ("@", "*", "#") and state.arguments is None and name not in state.variables:
            self._shell.took_default("@")
            return [Word("0", "")] if name == "#" else []
        if state.arguments is not None and re.fullmatch(r"[@*#]|[1-9]\d{0,3}", name):
            if name == "#":
                return [Word(str(len(state.arguments)), "")]
            return (
                state.arguments[int(name) - 1 : int(name)] if name.isdecimal() else state.arguments
            )
        if (values := state.variables.get(name)) is None:
            return None
        if key in ("@", "*") or (
            key not in values and not is_known(*(w.text for w in values.values()))
        ):
            return list(values.values())
        if key == "-1":
            return list(values.values())[-1:]
        return [values[key]] if key in values else []

    def _measured(self, name: str, key: str, prefix: str, values: list[Word] | None) -> list[Word]:
        """`${#name}`, `${#name[@]}` and `${!name[@]}`."""
        texts = [unknown(name)] if values is None else [word.text for word in values]
        if not is_known(*texts):
            return [Word(unknown(*unknown_names(*texts)), "")]
        if prefix == "!":
            return [Word(one, "") for one in self._shell.state.variables.get(name, ())]
        return [Word(str(len(texts if key in ("@", "*") else "".join(texts))), "")]

    def _chosen(
        self, node: Node, name: str, values: list[Word] | None, operator: str, quoted: bool
    ) -> list[_Piece] | None:
        """What `${name:-default}` and its like give, or None if that is the variable itself."""
        text = "".join(word.text for word in values or ())
        # `x=$1` only passes on what may not be set.
        outside = name if values is None else passed_on(self._shell.state, text)
        is_set = not outside and bool(text if operator.startswith(":") else values)
        if operator.endswith("?") or (is_set and not operator.endswith("+")):
            return None
        if outside:
            self._shell.took_default(outside)
        if operator.endswith("+") and not is_set:
            return []
        pieces = self._operand(node, operator, quoted)
        if operator.endswith("="):
            self._shell.assign(name, Word(self._joined(pieces), self._shell.source.origin(node)))
        return pieces

    def _operand(self, node: Node, operator: str, quoted: bool) -> list[_Piece]:
        after = [child.type for child in node.children].index(operator)
        at, pieces = node.children[after].end_byte, []
        for outer in node.children[after + 1 : -1]:
            for child in outer.children if outer.type == "concatenation" else [outer]:
                pieces.append(_Piece(text_between(node, at, child.start_byte), not quoted))
                is_bare = not child.children and child.type != "raw_string" and not quoted
                pieces += (
                    piece._replace(splits=piece.splits or is_bare)
                    for piece in self._pieces(child, quoted)
                )
                at = child.end_byte
        return pieces

    def _edited(
        self, name: str, values: list[Word], operator: str, operand: Sequence[Node], is_list: bool
    ) -> list[Word]:
        """`${name%pattern}`, `${name/old/new}`, `${name:start:length}` and `${name,,}`."""
        kinds = [child.type for child in operand]
        cut = kinds.index(operator[0]) if operator[0] in kinds else len(kinds)
        halves = operand[:cut], operand[cut + 1 :]
        if operator == ":":
            first, second = ("".join(map(self._shell.number, half)) for half in halves)
        else:
            first, second = (self.text(*half) for half in halves)
        if operator == ":" and is_list and first.isdecimal() and is_known(second):
            # The arguments count from 1.
            return values[max(int(first) - (name in ("@", "*")), 0) :][: int(second or _MAX_RANGE)]
        edited = []
        for word in values:
            self._shell.spend(len(word.text) * (1 + len(first) + len(second)) // 16)
            names = unknown_names(word.text, first, second)
            # The parser cuts a pattern at an escaped slash.
            names += [OUTPUT] * any("\\" in text_of(part) for part in operand)
            text = unknown(*names) if names else _edited(word.text, operator, first, second)
            edited.append(word._replace(text=text))
        return edited


def passed_on(state: State, text: str) -> str:
    """The variable, if `text` is nothing but the value of one that the script does not set."""
    name = next(iter(unknown_names(text)), "")
    return name if name and text == unknown(name) and name not in state.variables else ""


def _edited(text: str, operator: str, first: str, second: str) -> str:
    if operator in (",,", "^^"):
        return text.lower() if operator == ",," else text.upper()
    if operator == ":":
        rest = text[int(first or 0) :]
        return rest[: int(second)] if second else rest
    if operator in ("/", "//") and first and not set(first) & set("*?["):
        return text.replace(first, second, 1 if operator == "/" else -1)
    if operator[0] not in "#%" or len(text) > _MAX_MATCHED:
        return unknown()
    cuts = range(len(text) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        dropped, kept = (text[:cut], text[cut:])[:: 1 if operator[0] == "#" else -1]
        if fnmatch.fnmatchcase(dropped, first):
            return kept
    return text
