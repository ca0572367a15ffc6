"""Follows a script's statements, and reports each program that it would run.

Where a test depends on the machine, or on a variable from outside, both branches are followed.
"""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tree_sitter import Node

from stress.deployment.shell import expressions
from stress.deployment.shell.expansion import Expander
from stress.deployment.shell.files import Files
from stress.deployment.shell.syntax import Source, parse, text_of, too_much
from stress.deployment.shell.values import (
    Maybe,
    State,
    Truth,
    Word,
    both,
    either,
    is_known,
    merged,
    named_after,
    negated,
    unknown,
    unknown_names,
)
from stress.machine.environment import is_secret

_MAX_WORK = 150_000
_MAX_CPU_S = 5.0
_MAX_ROUNDS = 128
Branch = Callable[[], Truth]


@dataclass
class Context:
    """What every script of one launch shares."""

    files: Files
    # The user's values, for the variables that the script leaves open or takes from a program.
    given: dict[str, str] = field(default_factory=dict)
    # The variables that were taken not to be set, and what was passed over, with the reason.
    defaulted: dict[str, None] = field(default_factory=dict)
    skipped: dict[str, None] = field(default_factory=dict)
    # The unknown values on which it depends whether the current command runs.
    guards: list[str] = field(default_factory=list)
    work_left: int = _MAX_WORK
    deadline: float = field(default_factory=lambda: time.process_time() + _MAX_CPU_S)


class Interpreter:
    """A subclass says what a simple command does."""

    def __init__(self, context: Context, state: State, source: Source) -> None:
        self.context, self.state, self.source = context, state, source
        self.expander = Expander(self)
        self.functions: dict[str, tuple[Node, Source]] = {}
        # What the commands have printed so far.
        self.output = ""
        # What the stage before has printed, for the next simple command of a pipeline.
        self.piped: Word | None = None

    def command(self, node: Node, redirects: Sequence[Node]) -> Truth:
        raise NotImplementedError

    def declaration(self, node: Node) -> Truth:
        raise NotImplementedError

    def run_text(self, script: Word) -> Truth:
        outer, self.source = self.source, Source.at(script.origin)
        self.spend(10 + len(script.text) // 16)
        truth = self.run(parse(script.text, self.source))
        self.source = outer
        return truth

    def run(self, node: Node | None) -> Truth:
        self.spend(1)
        if node is None or self.state.leaving:
            return True
        match node.type:
            case "command":
                return self.command(node, ())
            case "redirected_statement":
                return self._redirected(node.child_by_field_name("body"), node.named_children)
            case "declaration_command" | "unset_command":
                return self.declaration(node)
            case "variable_assignment":
                self.assignment(node)
            case "function_definition" if body := node.child_by_field_name("body"):
                self.functions[text_of(node.child_by_field_name("name"))] = body, self.source
            case "test_command" if node.has_error:
                return Maybe()
            case "test_command":
                words = list(expressions.test_words(self, node))
                self.spend(len(words) ** 2 // 16)
                return expressions.test(words, self.state, node.children[0].type == "[[")
            case "compound_statement" if node.children[0].type == "((":
                return expressions.truth_of(self.number(node))
            case "negated_command":
                return negated(self._block(node.named_children))
            case "list":
                return self._list(node, self.run)
            case "subshell":
                return self.apart(lambda: self._block(node.named_children))
            case "pipeline":
                return self._pipeline(node, self.run)
            case "if_statement":
                return self._if(node.children)
            case "case_statement":
                items = [child for child in node.children if child.type == "case_item"]
                return self._case(self.expander.text(node.child_by_field_name("value")), items)
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._while(node)
            case _:
                if node.type == "ERROR":
                    where = self.source.origin(node)
                    self.context.skipped[f"{where}: a part of the line is not shell"] = None
                return self._block(node.named_children)
        return True

    def spend(self, work: int) -> None:
        self.context.work_left -= work
        if self.context.work_left < 0 or time.process_time() > self.context.deadline:
            raise too_much(self.source)

    def assign(self, name: str, value: Word, key: str = "0") -> None:
        """A secret is never held, so it cannot reach a scenario under another name."""
        text = named_after(name, value.text)
        # A parser of options may well call the current one its key.
        if is_secret(name, "") and text[:1] not in "-" and not text.isdecimal():
            text = unknown(name)
        if not is_known(text):
            text = self.context.given.get(name, text)
        if self.state.exports_all:
            self.state.exported.add(name)
        values = self.state.variables.get(name, {})
        self.spend(len(values) // 16 + len(text) // 16)
        self.state.variables[name] = values | {key: value._replace(text=text)}

    def assignment(self, node: Node) -> str:
        """Carry it out, and give the variable's name."""
        target, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        name, key, adds = text_of(target), "0", node.children[1].type == "+="
        if target and target.type == "subscript":
            name, key = text_of(target.child_by_field_name("name")), self.expander.key_of(target)
        before = self.state.variables.get(name, {}) if adds else {}
        if value and value.type == "array":
            words = self.expander.words(
                one for one in value.named_children if one.type != "comment"
            )
            self.state.variables[name] = before
            for word in words:
                key, is_keyed, text = word.text.removeprefix("[").partition("]=")
                if not (is_keyed and word.text.startswith("[")):
                    key, text = str(len(self.state.variables[name])), word.text
                self.assign(name, word._replace(text=text), key)
        else:
            text = (before[key].text if key in before else "") + self.expander.text(value)
            self.assign(name, Word(text, self.source.origin(node)), key)
        return name

    def output_of(self, substitution: Node) -> str:
        before, self.output = self.output, ""
        self.apart(lambda: self._block(substitution.named_children))
        printed, self.output = self.output, before
        return unknown() if substitution.child_by_field_name("redirect") else printed

    def number(self, node: Node) -> str:
        return expressions.arithmetic(self, node)

    def took_default(self, name: str) -> None:
        self.context.defaulted[name] = None

    def apart(self, branch: Branch) -> Truth:
        """As in a subshell, whose variables are its own."""
        outer = self._fork()
        truth = branch()
        self.state = outer
        return truth

    def _fork(self) -> State:
        self.spend(len(self.state.variables) // 16)
        return self.state.copy()

    def _block(self, nodes: Sequence[Node]) -> Truth:
        truth: Truth = True
        for node in nodes:
            if node.is_named and node.type != "comment" and not self.state.leaving:
                truth = self.run(node)
        return truth

    def _redirected(self, body: Node | None, redirects: Sequence[Node]) -> Truth:
        """The parser hangs a redirection on the whole list or pipeline, not on its last command."""
        last = functools.partial(self._redirected, redirects=redirects)
        if body and body.type == "command":
            return self.command(body, redirects)
        if body and body.type in ("list", "pipeline"):
            return (self._list if body.type == "list" else self._pipeline)(body, last)
        return self.run(body)

    def _pipeline(self, node: Node, run_last: Callable[[Node], Truth]) -> Truth:
        before, self.output = self.output, ""
        for part in node.named_children:
            if self.output and is_known(self.output) and part.type == "command":
                self.piped = Word(self.output, self.source.origin(node))
            self.output = ""
            self.apart(
                functools.partial(run_last if part.end_byte == node.end_byte else self.run, part)
            )
        self.output = before + self.output
        return Maybe()

    def _list(self, node: Node, run_last: Callable[[Node], Truth]) -> Truth:
        left, right = self.run(node.children[0]), functools.partial(run_last, node.children[-1])
        if self.state.leaving:
            return left
        is_and = any(child.type == "&&" for child in node.children)
        if isinstance(left, Maybe) and left.is_meant_to_succeed:
            return right() if is_and else left
        if is_and:
            return both(left, self._branch(left, right, lambda: True))
        return either(left, self._branch(left, lambda: False, right))

    def _branch(self, truth: Truth, then: Branch, otherwise: Branch) -> Truth:
        if isinstance(truth, bool):
            return then() if truth else otherwise()
        before, printed = self._fork(), self.output
        first, second = (otherwise, then) if truth.if_unset is False else (then, otherwise)
        self.context.guards += truth.names
        result = first()
        if truth.if_unset is not None and self.state.leaving != "exit":
            self.context.defaulted |= dict.fromkeys(truth.names)
        else:
            one, self.state, self.output = self.state, before, printed
            result = result if second() == result else Maybe(truth.names)
            self.spend(len(one.variables) // 4)
            self.state = merged(one, self.state, truth.names)
            self.output = printed + unknown(*truth.names)
            for name in self.context.given.keys() & self.state.variables.keys():
                if word := self.state.variables[name].get("0"):
                    self.assign(name, word)
        del self.context.guards[-len(truth.names) :]
        return result

    def _if(self, parts: Sequence[Node]) -> Truth:
        """`parts` run from the `if` or `elif` to the `fi`."""
        kinds = [part.type for part in parts]
        if "then" not in kinds:
            return self._block(parts)
        then = kinds.index("then")
        end = next((at for at, kind in enumerate(kinds) if kind.endswith("_clause")), len(parts))
        rest = [*parts[end].children, *parts[end + 1 :]] if end < len(parts) else []
        if rest and rest[0].type == "else":
            rest = parts[end].children
        truth = self._block(parts[:then])
        return self._branch(truth, lambda: self._block(parts[then:end]), lambda: self._if(rest))

    def _case(self, text: str, items: Sequence[Node]) -> Truth:
        for index, item in enumerate(items):
            patterns = item.children_by_field_name("value")
            truth: Truth = False
            for pattern in patterns:
                truth = either(truth, expressions.matches(text, self.expander.text(pattern)))
            if truth is not False:
                body = functools.partial(self._block, item.named_children[len(patterns) :])
                rest = functools.partial(self._case, text, items[index + 1 :])
                return self._branch(truth, body, rest)
        return True

    def _for(self, node: Node) -> None:
        name = text_of(node.child_by_field_name("variable"))
        words = self.expander.words(node.children_by_field_name("value"))
        if not any(child.type == "in" for child in node.children):
            words = self.state.arguments or []
        for word in words:
            self.assign(name, word)
            names = unknown_names(word.text)
            if not self._round(node, Maybe(tuple(names)) if names else True):
                break

    def _while(self, node: Node) -> None:
        fields, is_c = node.children_by_field_name, node.type == "c_style_for_statement"
        for part in fields("initializer"):
            self.number(part)
        for count in range(_MAX_ROUNDS, -1, -1):
            if is_c:
                truth = expressions.truth_of("".join(map(self.number, fields("condition"))))
            else:
                truth = self._block(fields("condition"))
            truth = negated(truth) if node.children[0].type == "until" else truth
            # What a loop with no end in sight changes in one more round is unknown.
            truth = Maybe() if truth is True and not count else truth
            if truth is False or not self._round(node, truth) or truth is not True:
                return
            for part in fields("update"):
                self.number(part)

    def _round(self, loop: Node, truth: Truth) -> bool:
        """Run the body once, and say whether the loop goes on."""

        def body() -> Truth:
            self.run(loop.child_by_field_name("body"))
            left.append(self.state.leaving)
            if self.state.leaving in ("break", "continue"):
                self.state.leaving = ""
            return True

        left: list[str] = []
        self._branch(truth, body, lambda: True)
        return left != ["break"] and not self.state.leaving
