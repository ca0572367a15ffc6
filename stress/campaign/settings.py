"""A scenario as plain data, for campaigns that change it or hold two against each other."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stress.history.results.series import SettingChange
from stress.machine.environment import is_secret
from stress.scenario.schema import Scenario

Data = dict[str, Any]
HIDDEN = "(secret)"


def settings_of(scenario: Scenario) -> Data:
    """The settings by dotted key, as `--set` takes them. A list is one value."""
    return dict(_flat(scenario.as_data(), ""))


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def changes(before: Scenario, after: Scenario) -> list[SettingChange]:
    """The settings that differ. A section that was added or removed is one change."""
    return list(_changes(before.as_data(), after.as_data(), ""))


def _changes(before: Data, after: Data, prefix: str) -> Iterator[SettingChange]:
    for name in differing(before, after):
        key, old, new = prefix + name, before.get(name), after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{key}.")
        else:
            yield SettingChange(key=key, before=public(key, old), after=public(key, new))


def frozen(value: Any) -> str:
    """The value as text, so that it can be the key of a dict."""
    return json.dumps(value, sort_keys=True)


def public(key: str, value: Any) -> Any:
    """The setting's value, or a placeholder if it is a secret."""
    name = key.removeprefix("env.")
    return HIDDEN if name != key and value is not None and is_secret(name, str(value)) else value


def _flat(data: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
