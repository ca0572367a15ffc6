"""A scenario in the making, written as YAML with a comment on where each value came from."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from stress.deployment.scenario_values import ScenarioValue
from stress.scenario.document import printable

_ASSUMED = "assumed: "
_wrap = textwrap.TextWrapper(98, break_on_hyphens=False).wrap


@dataclass
class Draft:
    values: dict[str, ScenarioValue[Any]] = field(default_factory=dict)
    # What was assumed of the launch as a whole, and what of it was left out, each as a sentence.
    premises: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    @property
    def assumed(self) -> list[str]:
        own = (
            f"{path} = {_flow(one.value)}: {one.comment.removeprefix(_ASSUMED)}"
            for path, one in self.values.items()
            if one.is_assumed
        )
        return [*self.premises, *own]

    def text(self, header: str) -> str:
        premises = (f"Assumed: {premise}." for premise in self.premises)
        return commented_yaml(self.values, [header, *premises])


def commented_yaml(values: Mapping[str, ScenarioValue[Any]], remarks: Iterable[str]) -> str:
    """`values` are by dotted path, which only its first two dots divide.

    The keys under `faults` are written as a list of one fault.
    """
    tree: dict[str, Any] = {}
    for path, value in values.items():
        *sections, key = path.split(".", 2)
        parent = tree
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[key] = value
    lines = (f"# {line}" for remark in remarks for line in _wrap(printable(remark)))
    return "\n".join([*lines, *_lines(tree, ""), ""])


def _lines(tree: dict[str, Any], indent: str) -> Iterator[str]:
    for key, item in tree.items():
        if isinstance(item, dict):
            yield f"{indent}{_flow(key)}:"
            if (indent, key) == ("", "faults"):
                first, *rest = _lines(item, "    ")
                yield from [f"  - {first.lstrip()}", *rest]
            else:
                yield from _lines(item, f"{indent}  ")
            continue
        comment = f"  # {printable(item.comment)}" if item.comment else ""
        is_long = len(_flow(item.value)) > 80 and isinstance(item.value, dict | list)
        if is_long and not all(isinstance(one, int) for one in item.value):
            yield f"{indent}{key}:{comment}"
            for one in item.value:
                entry = (
                    f"{_flow(one)}: {_flow(item.value[one])}"
                    if isinstance(item.value, dict)
                    else f"- {_flow(one)}"
                )
                yield f"{indent}  {entry}"
        else:
            yield f"{indent}{_flow(key)}: {_flow(item.value)}{comment}"


def _flow(value: Any) -> str:
    """On one line, and quoted wherever YAML would read it as something else."""
    is_plain = not isinstance(value, str) or value.isprintable()
    text = yaml.safe_dump(
        [value],
        default_flow_style=True,
        default_style=None if is_plain else '"',
        width=math.inf,
        sort_keys=False,
    )
    return text.strip()[1:-1]
