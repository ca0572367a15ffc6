"""What a script's simple commands do: its functions, the shell's own commands, and programs."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tree_sitter import Node

from stress.deployment.shell import expressions
from stress.deployment.shell.filters import FILTERS, file_argument, filtered
from stress.deployment.shell.interpreter import Context, Interpreter
from stress.deployment.shell.syntax import Source, text_of
from stress.deployment.shell.values import (
    Maybe,
    State,
    Truth,
    Word,
    is_known,
    unknown,
    unknown_names,
)
from stress.errors import BadInput

_MAX_SEQUENCE = 1024
_QUESTIONS = {"command", "which", "type", "hash", "grep", "ls", "ping", "nvidia-smi", "ibstat"}


def _formatted(texts: list[str]) -> str:
    """Only a format with a plain `%s` or `%d` for each argument."""
    first, *rest = re.split(r"%[sd]", "".join(texts[:1]).replace("\\n", "\n"))
    if len(rest) != len(texts[1:]) or "%" in "".join([first, *rest]):
        return unknown()
    return first + "".join(map(str.__add__, texts[1:], rest))


# Folders are relative to the launch's own, which stands for the current one too.
_PRINTERS: dict[str, Callable[[list[str]], str]] = {
    "cd": lambda _: "",
    "pwd": lambda _: ".",
    "echo": lambda texts: " ".join(texts[texts[:1] in (["-e"], ["-n"]) :]) + "\n",
    "dirname": lambda texts: posixpath.dirname("".join(texts[-1:])) or ".",
    "basename": lambda texts: posixpath.basename("".join(texts[:1]).rstrip("/")),
    "realpath": lambda texts: "".join(texts[-1:]),
    "readlink": lambda texts: "".join(texts[-1:]),
    "printf": _formatted,
    "expr": lambda texts: expressions.calculate(*texts) if len(texts) == 3 else unknown(),
}


@dataclass(frozen=True)
class Program:
    """A command that is neither a function nor the shell's own."""

    words: list[Word]
    environment: dict[str, Word]
    # A here-document.
    stdin: Word | None = None
    # Whether the parser could not read all of its line.
    is_garbled: bool = False
    # The names of the script's variables, exported or not.
    variables: frozenset[str] = frozenset()


class Script(Interpreter):
    """Calls `found` for each program, and goes on as if nothing were known of its result."""

    def __init__(self, context: Context, state: State, found: Callable[[Program], None]) -> None:
        super().__init__(context, state, Source(""))
        self._found = found
        # For each function that is running, what its `local` variables were before it.
        self._locals: list[dict[str, dict[str, Word] | None]] = []

    def command(self, node: Node, redirects: Sequence[Node]) -> Truth:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        stdin, target, self.piped = self.piped, None, None
        stages: list[Node] = []
        for redirect in _flattened([*node.children, *redirects]):
            places = redirect.children_by_field_name("destination")
            # The parser takes the arguments after a redirection for a part of it.
            parts += [*places[1:], *redirect.children_by_field_name("argument")]
            stdin = self._here_document(redirect) or stdin
            # It takes the rest of a pipeline for a part of a here-document, too.
            stages += (child for child in redirect.children if child.type == "pipeline")
            if places and redirect.children[0].type == "<":
                stdin = self.context.files.read(self.expander.text(places[0]))
            if places and redirect.children[0].type in (">", ">>"):
                target = self.expander.text(places[0]), redirect.children[0].type == ">>"
        words, printed = self.expander.words(parts), self.output
        exported, before = set(self.state.exported), {}
        for child in node.children:
            if child.type == "variable_assignment":
                name = text_of(child.child_by_field_name("name"))
                before[name] = self.state.variables.get(name)
                self.state.exported.add(self.assignment(child))
        is_garbled = any(part.has_error for part in (node, *redirects))
        truth = self._call(Program(words, {}, stdin, is_garbled)) if words else True
        self._restore(before)
        self.state.exported -= before.keys() - exported
        if target or stages:
            content = Word(self.output[len(printed) :], (stdin or words[0]).origin if words else "")
            self.output = printed
            if target:
                self.context.files.write(target[0], content, append=target[1])
            else:
                self.piped = content
                truth, self.piped = self.run(stages[0]), None
        return truth

    def declaration(self, node: Node) -> Truth:
        keyword, parts = node.children[0].type, node.named_children
        options = "".join(text_of(part) for part in parts if text_of(part).startswith("-"))
        is_local = self._locals and keyword in ("local", "declare") and "g" not in options
        for part in parts:
            if part.type == "variable_assignment":
                name = text_of(part.child_by_field_name("name"))
                if is_local:
                    self._locals[-1].setdefault(name, self.state.variables.get(name))
                names = [self.assignment(part)]
            else:
                names = [self._declared(word, keyword) for word in self.expander.words([part])]
            if keyword == "export" and "n" in options:
                self.state.exported -= set(names)
            elif keyword == "export" or "x" in options:
                self.state.exported |= set(names)
        return True

    def _declared(self, word: Word, keyword: str) -> str:
        name, has_value, text = word.text.partition("=")
        if keyword == "export" and not is_known(name):
            why = "init cannot tell which variables this exports. Give them with --env"
            self.context.skipped[f"{word.origin}: {why}"] = None
        if keyword == "local" and self._locals:
            self._locals[-1].setdefault(name, self.state.variables.get(name))
        if has_value:
            self.assign(name, word._replace(text=text))
        elif keyword in ("unset", "local"):
            self.state.variables[name] = {}
        return name

    def _here_document(self, redirect: Node) -> Word | None:
        parts = {child.type: child for child in redirect.children}
        if redirect.type == "herestring_redirect":
            return Word(self.expander.text(redirect.children[-1]), self.source.origin(redirect))
        if (body := parts.get("heredoc_body")) is None:
            return None
        is_literal = re.search(r"""["'\\]""", text_of(parts.get("heredoc_start")))
        text = text_of(body) if is_literal else self.expander.here_document(body)
        return Word(text, self.source.origin(body))

    def _call(self, program: Program) -> Truth:
        (name, origin), *arguments = program.words
        texts = [word.text for word in arguments]
        if name in self.functions:
            return self._function(name, arguments)
        if name == "printf" and texts[:1] == ["-v"] and len(texts) > 1:
            self.assign(texts[1], Word(_formatted(texts[2:]), origin))
        elif name in _PRINTERS or name == "seq":
            self._print(self._printed(name, texts))
        elif name in FILTERS and (kept := self._filtered(name, texts, program.stdin)) is not None:
            self._print(kept)
            return Maybe() if name.endswith("grep") else True
        elif name in ("exit", "return", "break", "continue"):
            self.state.leaving = name
            return texts in ([], ["0"])
        elif name in ("source", ".") and arguments:
            self._source(arguments[0])
        elif name == "eval" and arguments:
            return self.run_text(Word(" ".join(texts), arguments[0].origin))
        elif name == "test":
            return expressions.test(texts[:32], self.state, patterns=False)
        elif name == "shift" and self.state.arguments:
            count = int(texts[0][:4]) if texts and texts[0].isdecimal() else 1
            self.state.arguments = self.state.arguments[count:]
        elif name == "set" and texts[:1] == ["--"]:
            self.state.arguments = arguments[1:]
        elif name == "set" and (found := re.match(r"([-+])([a-z]*a|o allexport)", " ".join(texts))):
            self.state.exports_all = found[1] == "-"
        elif name in ("read", "mapfile", "readarray", "getopts", "let"):
            return self._takes_input(name, texts, origin, program.stdin)
        elif name in (":", "true", "false", "set", "shift"):
            return name != "false"
        else:
            self.spend(len(self.state.variables) // 16)
            names = frozenset(name for name, values in self.state.variables.items() if values)
            self._found(replace(program, environment=self.state.environment, variables=names))
            self.output += unknown()
            self.state.leaving = "exit" if name == "exec" and arguments else ""
            return Maybe(is_meant_to_succeed=name not in _QUESTIONS)
        return True

    def _print(self, text: str) -> None:
        self.spend(len(self.output + text) // 256)
        self.output += text

    def _filtered(self, name: str, texts: list[str], stdin: Word | None) -> str | None:
        if (file := file_argument(name, texts)) is not None:
            # `wc` prints the name of a file too.
            stdin = None if name == "wc" else self.context.files.read(file)
            texts = [text for text in texts if text != file]
        if stdin is None or not (name == "cat" or is_known(stdin.text, *texts)):
            return unknown() if name == "cat" else None
        self.spend(len(stdin.text) // 16 * (name != "cat"))
        return filtered(name, texts, stdin.text)

    def _printed(self, name: str, texts: list[str]) -> str:
        if name not in ("echo", "printf") and not is_known(*texts):
            return unknown(*unknown_names(*texts))
        if name != "seq":
            return _PRINTERS[name](texts)
        if len(texts) not in (1, 2) or not all(re.fullmatch(r"-?\d{1,9}", one) for one in texts):
            return unknown()
        first, last = map(int, ["1", *texts][-2:])
        return "\n".join(map(str, range(first, last + 1)[:_MAX_SEQUENCE]))

    def _takes_input(self, name: str, texts: list[str], origin: str, stdin: Word | None) -> Truth:
        if name == "let":
            return self.run_text(Word("".join(f"(({text}));" for text in texts), origin))
        if name == "getopts" and not self.state.arguments:
            self.took_default("@")
            return False
        if name == "getopts" and len(texts) == 2 and (found := self._option(*texts)) is not None:
            return found
        items = [unknown()]
        if name == "read" and stdin and texts[-3:-1] in (["-d", ""], ["-rd", ""]):
            self.assign(texts[-1], stdin._replace(text=stdin.text.strip()))
            return False
        if name in ("mapfile", "readarray") and stdin and texts[:-1] == ["-t"]:
            items = stdin.text.splitlines()
        if name == "read" and stdin and re.search(r"-r?a", " ".join(texts)):
            separator = self.state.variables.get("IFS", {}).get("0")
            items = stdin.text.split((separator.text.strip() if separator else "") or None)
        for variable in filter(str.isidentifier, texts):
            self.state.variables[variable] = {}
            for index, item in enumerate(items):
                self.assign(variable, Word(item, origin), str(index))
        return Maybe()

    def _option(self, letters: str, variable: str) -> bool | None:
        """One round of `getopts`. None unless the option is known, and stands by itself."""
        index = self.state.variables.get("OPTIND", {}).get("0", Word("1", "")).text
        if not re.fullmatch(r"[1-9]\d{0,3}", index):
            return None
        rest = (self.state.arguments or [])[int(index) - 1 :]
        if not rest or (is_known(rest[0].text) and not rest[0].text.startswith("-")):
            return False
        (text, origin), used = rest[0], 1
        letter, value = text[1:2], text[2:]
        if not letter.isalnum() or letter not in letters or (value and f"{letter}:" not in letters):
            return None
        if f"{letter}:" in letters and not value:
            value, used = "".join(word.text for word in rest[1:2]), 2
        for name, one in ((variable, letter), ("OPTARG", value), ("OPTIND", int(index) + used)):
            self.assign(name, Word(str(one), origin))
        return True

    def _function(self, name: str, arguments: list[Word]) -> Truth:
        outer = self.source, self.state.arguments
        body, self.source = self.functions[name]
        self.state.arguments = arguments
        self._locals.append({})
        truth = self.run(body)
        self._restore(self._locals.pop())
        self.source, self.state.arguments = outer
        self._end_return()
        return truth

    def _source(self, name: Word) -> None:
        if (script := self.context.files.read(name.text)) is None:
            why = "the file that it sources is not here. Put it beside the launch to have it read"
            self.context.skipped[f"{name.origin}: {why}"] = None
            return
        self.run_text(script)
        self._end_return()

    def _end_return(self) -> None:
        if self.state.leaving == "return":
            self.state.leaving = ""

    def _restore(self, before: dict[str, dict[str, Word] | None]) -> None:
        for name, values in before.items():
            if values is None:
                self.state.variables.pop(name, None)
            else:
                self.state.variables[name] = values


def follow(script: Word, context: Context, state: State, found: Callable[[Program], None]) -> None:
    """Call `found` for each program that the script may run. Raises `BadInput`."""
    try:
        Script(context, state, found).run_text(script)
    except RecursionError:
        raise BadInput(f"{Source.at(script.origin).file}: nests too deep to follow") from None


def _flattened(nodes: Sequence[Node]) -> list[Node]:
    """The redirections among these nodes. One after a here-document's start is inside it."""
    outer = [node for node in nodes if node.type.endswith("_redirect")]
    return [*outer, *(inner for node in outer for inner in _flattened(node.children))]
