"""The values of a script, parts of which may be known only once it runs.

Such a part stays in the text as a mark that holds a name. So it survives being joined, split and
passed on, and whoever needs the value in the end can ask for it by that name.
"""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# Characters of Unicode's private use area, which `without_marks` takes out of every input.
_OPEN, _CLOSE = "\ue000", "\ue001"
_MARK = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
# The name in the mark of what a program prints, or of a test on the machine.
OUTPUT = ""


class Word(NamedTuple):
    text: str
    origin: str  # file:line


def unknown(*names: str) -> str:
    return "".join(f"{_OPEN}{name}{_CLOSE}" for name in dict.fromkeys(names or [OUTPUT]))


def unknown_names(*texts: str) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in _MARK.findall(text)))


def is_known(*texts: str) -> bool:
    return not any(_OPEN in text for text in texts)


def known_part(text: str, instead: str = "") -> str:
    return _MARK.sub(instead, text)


def quoted_marks(text: str) -> str:
    """JSON in which each mark that stands for a whole value is a string."""
    return re.sub(rf"(:\s*)((?:{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE})+)(?=\s*[,}}])", r'\1"\2"', text)


def without_marks(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def named_after(variable: str, text: str) -> str:
    """What a program prints is asked for by the name of the variable that takes it."""
    return text.replace(unknown(OUTPUT), unknown(variable))


@dataclass(frozen=True)
class Maybe:
    """The outcome of a test that depends on the unknown values with these names."""

    names: tuple[str, ...] = (OUTPUT,)
    # The outcome if those variables are simply not set, where the test is about just that.
    if_unset: bool | None = None
    # Of a program that is run for its work and not for its answer, as in `mkdir x && y`.
    is_meant_to_succeed: bool = False


Truth = bool | Maybe


def negated(truth: Truth) -> Truth:
    if isinstance(truth, bool):
        return not truth
    return Maybe(truth.names, None if truth.if_unset is None else not truth.if_unset)


def both(left: Truth, right: Truth) -> Truth:
    if isinstance(left, bool):
        return left and right
    if isinstance(right, bool):
        return right and left
    outcomes = {left.if_unset, right.if_unset}
    if_unset = False if False in outcomes else None if None in outcomes else True
    return Maybe(tuple(dict.fromkeys(left.names + right.names)), if_unset)


def either(left: Truth, right: Truth) -> Truth:
    return negated(both(negated(left), negated(right)))


@dataclass
class State:
    """What a script has set so far. A plain variable is an array with the one key `0`."""

    variables: dict[str, dict[str, Word]] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    # After `set -a`.
    exports_all: bool = False
    # $1 and on. None if the user gave none, so that the script's own defaults hold.
    arguments: list[Word] | None = None
    # What ends the commands that follow: exit, return, break or continue.
    leaving: str = ""

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    @property
    def environment(self) -> dict[str, Word]:
        plain = ((name, values.get("0")) for name, values in self.variables.items())
        return {name: word for name, word in plain if word and name in self.exported}


def merged(one: State, other: State, names: Iterable[str]) -> State:
    """The state after one of two branches, when `names` decide which. What differs is unknown."""
    if bool(one.leaving) != bool(other.leaving):
        return other if one.leaving else one
    state, mark = one.copy(), unknown(*names)
    state.exported |= other.exported
    for name in {**one.variables, **other.variables}:
        left, right = one.variables.get(name, {}), other.variables.get(name, {})
        if left is not right:
            state.variables[name] = _merged_values(left, right, named_after(name, mark))
    return state


def _merged_values(left: dict[str, Word], right: dict[str, Word], mark: str) -> dict[str, Word]:
    """Flags that only one branch has are kept with the mark, since they may not matter."""
    one, other = ([word.text for word in side.values()] for side in (left, right))
    if one == other:
        return left or right
    if len(one) > 1 or len(other) > 1:
        words = _merged_words([*left.values()], [*right.values()], mark)
        return {str(index): word for index, word in enumerate(words)}
    origin = next(iter((left or right).values())).origin
    sides = ([Word(part, origin) for part in "".join(side).split()] for side in (one, other))
    text = " ".join(word.text for word in _merged_words(next(sides), next(sides), mark))
    return {"0": Word(text if re.search(r"(^| )-", known_part(text)) else mark, origin)}


def _merged_words(left: list[Word], right: list[Word], mark: str) -> list[Word]:
    pairs = zip(left, right, strict=False)
    same = len(list(itertools.takewhile(lambda pair: pair[0].text == pair[1].text, pairs)))
    differing = left[same:] + right[same:]
    marked = (word._replace(text=word.text + mark * (mark not in word.text)) for word in differing)
    return [*left[:same], *marked]
