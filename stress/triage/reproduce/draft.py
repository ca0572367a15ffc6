"""A scenario while it is put together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stress.backends.registry import backend_spec
from stress.backends.spec import BackendSpec
from stress.deployment.draft import commented_yaml
from stress.deployment.scenario_values import ScenarioValue
from stress.scenario.model import Model

HEADER = "Written by `epstress triage`."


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
        return commented_yaml(self.values, [HEADER, *self.remarks])

    def _section_values(self, section: str) -> dict[str, Any]:
        parts = ((*path.partition("."), value) for path, value in plain(self.values).items())
        return {key: value for name, _, key, value in parts if name == section}
