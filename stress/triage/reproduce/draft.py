"""A scenario while it is put together, and its text with a comment on each value."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stress.backends.registry import backend_spec
from stress.backends.spec import BackendSpec
from stress.deployment.scenario_values import ScenarioValue
from stress.scenario.model import Model
from stress.triage.read.lines import printable

HEADER = "# Written by `epstress triage`."

_wrap = textwrap.TextWrapper(98, break_on_hyphens=False).wrap


def plain(values: Mapping[str, ScenarioValue[Any]]) -> dict[str, Any]:
    return {key: value.value for key, value in values.items()}


@dataclass
class Draft:
    """A scenario's values by dotted path. `faults` is written as a list of one fault."""

    values: dict[str, ScenarioValue[Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return str(self.values["backend"].value)

    @property
    def spec(self) -> BackendSpec:
        return backend_spec(self.backend)

    @property
    def ranks(self) -> int:
        topology = self._section_values("topology")
        return int(topology["nodes"] * topology["ranks_per_node"])

    @property
    def model(self) -> Model:
        return Model.model_validate(self._section_values("model"))

    def put(self, section: str, values: Mapping[str, ScenarioValue[Any]]) -> None:
        self.values.update({f"{section}.{key}": value for key, value in values.items()})

    def text(self) -> str:
        lines = [HEADER]
        for remark in self.remarks:
            lines += (f"# {line}" for line in _wrap(printable(remark)))
        for section in dict.fromkeys(path.partition(".")[0] for path in self.values):
            lines += self._section(section)
        return "\n".join(lines) + "\n"

    def _section_values(self, section: str) -> dict[str, Any]:
        parts = ((*path.partition("."), value) for path, value in plain(self.values).items())
        return {key: value for name, _, key, value in parts if name == section}

    def _section(self, section: str) -> Iterator[str]:
        if section in self.values:
            yield _entry("", section, self.values[section])
            return
        yield f"{section}:"
        keys = [path for path in self.values if path.startswith(f"{section}.")]
        opened = ""
        for at, path in enumerate(keys):
            inner, _, key = path.partition(".")[2].rpartition(".")
            if inner not in ("", opened):
                yield f"  {inner}:"
            opened = inner
            indent = "  - " if section == "faults" and not at else "  "
            indent = "    " if inner or (section == "faults" and at) else indent
            yield _entry(indent, key, self.values[path])


def _entry(indent: str, key: str, value: ScenarioValue[Any]) -> str:
    # No value is text from the log, so none needs quoting.
    text = json.dumps(value.value).replace('"', "")
    return f"{indent}{key}: {text}" + (f"  # {printable(value.comment)}" if value.comment else "")
