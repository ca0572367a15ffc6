"""Evaluates arithmetic, and the tests of `[ ]` and `[[ ]]`."""

import fnmatch
import functools
import glob
import operator
import re
from collections.abc import Callable, Iterator, Sequence

import re2
from tree_sitter import Node

from stress.deployment.shell.expansion import Expander, Shell, passed_on
from stress.deployment.shell.syntax import text_of
from stress.deployment.shell.values import (
    Maybe,
    State,
    Truth,
    Word,
    both,
    either,
    negated,
    unknown,
    unknown_names,
)

_WHOLE = re.compile(r"\s*(?:10#)?([-+]?\d{1,18})\s*")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    ">>": operator.rshift,
    # The shell rounds toward zero.
    "/": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "%": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "<<": lambda a, b: a << min(b, 64),
    "**": lambda a, b: int(a ** min(b, 64)),
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def calculate(left: str, symbol: str, right: str) -> str:
    """A whole number, or the mark of what is unknown about it."""
    if names := unknown_names(left, right):
        return unknown(*names)
    one, other = _WHOLE.fullmatch(left), _WHOLE.fullmatch(right)
    if not (one and other and symbol in _ARITHMETIC):
        return unknown()
    try:
        result = int(_ARITHMETIC[symbol](int(one[1]), int(other[1])))
    except (ZeroDivisionError, ValueError):
        return unknown()
    return str(result) if abs(result) < 2**63 else unknown()


def truth_of(number: str) -> Truth:
    return Maybe(tuple(names)) if (names := unknown_names(number)) else number != "0"


def arithmetic(shell: Shell, node: Node) -> str:
    shell.spend(1)
    inner = functools.partial(arithmetic, shell)
    parts = node.named_children
    symbol = next((child.type for child in node.children if not child.is_named), "")
    if node.type == "binary_expression" and len(parts) == 2:
        if symbol in _ARITHMETIC:
            return calculate(inner(parts[0]), symbol, inner(parts[1]))
        return _assigned(shell, parts[0], symbol[:-1], inner(parts[1]))
    if node.type == "variable_assignment" and len(parts) == 2:
        return _assigned(shell, parts[0], symbol[:-1], inner(parts[1]))
    if node.type in ("unary_expression", "postfix_expression") and parts:
        before = inner(parts[0])
        if symbol not in ("++", "--"):
            return calculate("0", "==" if symbol == "!" else symbol, before)
        after = _assigned(shell, parts[0], symbol[0], "1")
        return after if node.type == "unary_expression" else before
    if node.type == "ternary_expression" and len(parts) == 3:
        condition = inner(parts[0])
        truth = truth_of(condition)
        return condition if isinstance(truth, Maybe) else inner(parts[1 if truth else 2])
    if symbol in ("$((", "((", "$[", "(") and parts:
        return [inner(part) for part in parts][-1]
    text = text_of(node) if node.type == "variable_name" else Expander(shell).text(node)
    if text.isidentifier():
        value = shell.state.variables.get(text, {"0": Word(unknown(text), "")}).get("0")
        text = value.text if value else ""
    return calculate("0", "+", text or "0")


def _assigned(shell: Shell, target: Node, symbol: str, value: str) -> str:
    result = calculate(arithmetic(shell, target), symbol, value) if symbol else value
    shell.assign(text_of(target), Word(result, shell.source.origin(target)))
    return result


class _Pattern(str):
    """An operand with no quotes around it."""


def test_words(shell: Shell, node: Node) -> Iterator[str]:
    """The operands and operators of a test, in the order in which they are written."""
    for child in node.children:
        if child.type.endswith("_expression") and child.type != "brace_expression":
            yield from test_words(shell, child)
        elif child.type not in ("[", "]", "[[", "]]"):
            written = text_of(child)
            is_plain_regex = child.type == "regex" and not re.search(r"\$[\w{]", written)
            text = written if is_plain_regex else Expander(shell).text(child)
            if child.type == "regex" and not is_plain_regex:
                text = unknown()
            yield text if child.type in ("string", "raw_string") else _Pattern(text)


def test(words: Sequence[str], state: State, patterns: bool) -> Truth:
    """`patterns` is for `[[ ]]`, in which the right side of `==` is one."""
    inner = functools.partial(test, state=state, patterns=patterns)
    for symbols, combine in ((("||", "-o"), either), (("&&", "-a"), both)):
        depth = 0
        for at, word in enumerate(words[:-1]):
            depth += (word == "(") - (word == ")")
            if word in symbols and at and not depth:
                return combine(inner(words[:at]), inner(words[at + 1 :]))
    match words:
        case ["!", _, *_]:
            return negated(inner(words[1:]))
        case ["(", *inside, ")"]:
            return inner(inside)
        case [text] | ["-n", text] | [text, "!=", ""]:
            return _is_not_empty(text, state)
        case ["-z", text] | [text, "=" | "==", ""]:
            return negated(_is_not_empty(text, state))
        case ["-v", name]:
            return bool(state.variables[name]) if name in state.variables else Maybe((name,), False)
        case [left, symbol, right] if symbol in _COMPARISONS:
            return truth_of(calculate(left or "0", _COMPARISONS[symbol], right or "0"))
        case [left, "=" | "==" | "!=" as symbol, right]:
            is_a_pattern = patterns and isinstance(right, _Pattern)
            truth = matches(left, right if is_a_pattern else glob.escape(right))
            return negated(truth) if symbol == "!=" else truth
        case [left, "=~", right]:
            return _found(left, right)
    return Maybe()


def matches(text: str, pattern: str) -> Truth:
    if pattern != "*" and (names := unknown_names(text, pattern)):
        return Maybe(tuple(names))
    return fnmatch.fnmatchcase(text[:4096], pattern[:256])


def _found(text: str, pattern: str) -> Truth:
    if names := unknown_names(text, pattern):
        return Maybe(tuple(names))
    options = re2.Options()
    options.log_errors = False
    try:
        # It takes linear time, whatever the pattern.
        return re2.search(pattern, text, options) is not None
    except re2.error:
        return Maybe()


def _is_not_empty(text: str, state: State) -> Truth:
    names = unknown_names(text)
    if names and text == unknown(*names):
        return Maybe(tuple(names), False if passed_on(state, text) else None)
    return bool(text)
