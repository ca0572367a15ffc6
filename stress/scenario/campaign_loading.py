"""Finds and reads a campaign, and applies `--set` to it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stress.errors import BadInput
from stress.fields.problems import Path as KeyPath
from stress.scenario.campaign import Campaign
from stress.scenario.document import Document, dotted, parse, printable, read_text
from stress.scenario.loading import builtin_scenarios, parse_mapping, suggest_source, validated
from stress.scenario.overrides import apply_override

CAMPAIGN_NAME = "campaign.yaml"
# To give one of these is to give the other, or to rule it out.
_SAME_KEY = {"workload.duration": "workload.steps"}


@dataclass(frozen=True)
class Written:
    """A campaign, and its values as written, since a default may depend on a drawn key."""

    campaign: Campaign
    document: Document

    @property
    def base(self) -> dict[str, Any]:
        return {key: value for key, value in self.document.root.items() if key != "soak"}

    def problem(self, path: KeyPath, message: str) -> str:
        return f"{self.document.origin(path)}: {dotted(path)}: {printable(message)}"


def builtin_campaigns() -> dict[str, Path]:
    folder = next(iter(builtin_scenarios().values())).parent / "campaigns"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_campaign(source: str) -> tuple[str, str]:
    """The text of a file or a built-in name, and where it is. Raises `BadInput`."""
    builtins = {**builtin_scenarios(), **builtin_campaigns()}
    # `os.path`, unlike `Path`, answers for a name that is too long or not searchable.
    is_a_file = os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112
    path = Path(source) if is_a_file else builtins.get(source)
    if path is None:
        hint = suggest_source(source, builtin_campaigns())
        raise BadInput(f"{printable(source)[:200]}: no such file, soak or built-in campaign.{hint}")
    return read_text(path), str(path)


def parse_campaign(text: str, source: str, overrides: Iterable[str] = ()) -> Written:
    """Load the text of the file called `source`. Raises `BadInput`."""
    document = parse_mapping(text, source, "campaign")
    for override in overrides:
        _override(document, override)
    return Written(validated(Campaign, document, source), document)


def dump_campaign(root: dict[str, Any]) -> str:
    return yaml.safe_dump(root, sort_keys=False, default_flow_style=None, width=100)


def overlaps(key: str, other: str) -> bool:
    """Whether the two dotted keys are the same, or one is inside the other."""
    one, two = (f"{_SAME_KEY.get(name, name)}." for name in (key, other))
    return one.startswith(two) or two.startswith(one)


def _override(document: Document, override: str) -> None:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    # What follows `vary` or `set` is one key, dots and all.
    depth = 4 if parts[:2] == ["soak", "cases"] else 2
    is_in_a_table = parts[0] == "soak" and parts[depth - 1 : depth] in (["vary"], ["set"])
    if equals and is_in_a_table and (name := ".".join(parts[depth:])):
        _put_dotted(document, parts[:depth], name, text, f"--set {printable(override)[:80]}")
        return
    if parts[:2] == ["soak", "faults"] and len(parts) > 3:
        faults = _mapping_at(document.root, parts[:2])
        if isinstance(weight := faults.get(parts[2]), int | float | str):
            faults[parts[2]] = {"weight": weight}
    apply_override(document, override)
    if parts[0] != "soak":
        _pin(_mapping_at(document.root, ["soak"]), ".".join(parts))


def _put_dotted(document: Document, parts: list[str], name: str, text: str, source: str) -> None:
    if not _mapping_at(document.root, parts):
        apply_override(document, f"{'.'.join(parts)}={{}}")
    path = (*parts, name)
    change = parse(text, source, at=path, numbered=False)
    _mapping_at(document.root, parts)[name] = change.root
    kept = {key: at for key, at in document.origins.items() if key[: len(path)] != path}
    document.origins = {**kept, **change.origins, path: source}


def _pin(soak: dict[str, Any], key: str) -> None:
    """A key that is given on the command line is no longer drawn."""
    cases = _mapping_at(soak, ["cases"])
    tables = [_mapping_at(cases, [name, table]) for name in cases for table in ("set", "vary")]
    for table in (_mapping_at(soak, ["vary"]), *tables):
        for name in [name for name in table if overlaps(name, key)]:
            if key.startswith(f"{name}."):
                raise BadInput(
                    f"--set {printable(key)[:80]}: the campaign draws {name} whole. "
                    "Set all of it, or change its values under soak"
                )
            del table[name]
    if key == "workload.tokens_per_rank":
        soak.pop("batches", None)


def _mapping_at(root: Any, parts: Iterable[str]) -> dict[str, Any]:
    """Empty if there is none. What is wrong with the document is reported later."""
    for part in parts:
        root = root.get(part) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else {}
