"""Finds, reads and validates a scenario, and writes a resolved one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from stress.backends.registry import backend_name, backend_spec
from stress.errors import BadInput, suggest
from stress.scenario.document import Document, dotted, parse, printable, read_text
from stress.scenario.explain import explain
from stress.scenario.model_config import read_model_config
from stress.scenario.near_paths import suggest_path
from stress.scenario.overrides import apply_override
from stress.scenario.recordings import inline_recordings
from stress.scenario.remote import Uri, read_scenario_text
from stress.scenario.schema import Scenario

RESOLVED_NAME = "scenario.yaml"
MAX_PROBLEMS = 10
_Model = TypeVar("_Model", bound=BaseModel)


class IsACampaign(BadInput):
    def __init__(self, where: str) -> None:
        super().__init__(f"{where}: this is a campaign, and no scenario: give it to epstress soak")


def builtin_scenarios() -> dict[str, Path]:
    # A wheel has them inside the package, a checkout at its top.
    here = Path(__file__).parent
    folder = here / "builtin" if (here / "builtin").is_dir() else here.parent.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_scenario(source: str | Path, overrides: Iterable[str] = ()) -> Scenario:
    """Load a file, a built-in name or an earlier run's folder. Raises `BadInput`."""
    if "://" in str(source):
        # Messages name the source, so it loses its credentials.
        shown = str(Uri.parse(str(source)))
        return parse_scenario(read_scenario_text(str(source)), shown, overrides)
    path = _locate(str(source))
    return parse_scenario(read_text(path), str(path), overrides)


def parse_scenario(text: str, source: str, overrides: Iterable[str] = ()) -> Scenario:
    """Load the text of the file called `source`. Raises `BadInput`."""
    document = parse_mapping(text, source, "scenario")
    for override in overrides:
        apply_override(document, override)
    if "soak" in document.root:
        raise IsACampaign(document.origin(("soak",)))
    return validated(Scenario, document, source)


def parse_mapping(text: str, source: str, noun: str) -> Document:
    document = parse(text, source)
    if not isinstance(document.root, dict):
        found = "is empty" if document.root is None else "is not a mapping of keys to values"
        raise BadInput(f"{source}:1: the {noun} {found}")
    return document


def validated(model: type[_Model], document: Document, source: str) -> _Model:
    """Completes `document` first: its name, and the files that it refers to."""
    noun = model.__name__.lower()
    document.root.setdefault("name", Path(source).stem[:100] or noun)
    _inline_file_options(document, Path(source).parent)
    _inline_model_config(document, Path(source).parent)
    inline_recordings(document, Path(source).parent)
    document.root = without_nulls(document.root)
    try:
        return model.model_validate(document.root)
    except ValidationError as error:
        problems = []
        for marked, message in explain(model, error):
            # pydantic marks a mapping's bad key with a last part of its own.
            path = tuple(part for part in marked if part != "[key]")
            problems.append(
                f"{document.origin(path)}: {dotted(path) or noun}: {printable(message)}"
            )
        if len(problems) > MAX_PROBLEMS:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more"]
        raise BadInput("\n".join(problems)) from None


def dump_scenario(scenario: Scenario) -> str:
    """YAML with every default spelled out, so that it replays the same in a later release."""
    return yaml.safe_dump(scenario.as_data(), sort_keys=False, default_flow_style=None, width=100)


def suggest_source(missing: str, builtins: Iterable[str]) -> str:
    """The user's own file or run comes before a built-in name."""
    if (hint := suggest_path(missing)) or "/" in missing:
        return hint
    return f" {suggest(Path(missing).stem, builtins)}"


def _locate(source: str) -> Path:
    # `os.path`, unlike `Path`, answers for a name that is too long or not searchable.
    is_folder = os.path.isdir(source)  # noqa: PTH112
    path = Path(source) / RESOLVED_NAME if is_folder else Path(source)
    if source and os.path.exists(path):  # noqa: PTH110
        return path
    builtins = builtin_scenarios()
    if source in builtins:
        return builtins[source]
    campaigns = next(iter(builtins.values())).parent.glob("campaigns/*.yaml")
    if source in (one.stem for one in campaigns) or os.path.exists(f"{source}/campaign.yaml"):  # noqa: PTH110
        raise IsACampaign(source)
    if is_folder:
        raise BadInput(f"{source}: this folder has no {RESOLVED_NAME}, so it is not a run")
    hint = suggest_source(source, builtins)
    raise BadInput(f"{printable(source)[:200]}: no such file, run or built-in scenario.{hint}")


def _inline_file_options(document: Document, folder: Path) -> None:
    """An option that names a JSON file is replaced by its text, since the nodes have no copy."""
    options = document.root.get("backend_options")
    if not isinstance(options, dict):
        return
    try:
        spec = backend_spec(backend_name(document.root.get("backend")))
    except ValueError:
        # Validation reports a bad name, with its line.
        return
    for key in spec.file_options:
        if isinstance(value := options.get(key), str) and not value.lstrip().startswith("{"):
            origin = document.origin(("backend_options", key))
            base = Path() if origin.startswith("--set") else folder
            try:
                options[key] = read_text(base / value)
            except (BadInput, ValueError) as error:
                raise BadInput(f"{origin}: backend_options.{key}: {error}") from None


def _inline_model_config(document: Document, folder: Path) -> None:
    """A `config.json` in a preset's place is replaced by its values, under those that are given."""
    model = document.root.get("model")
    given = dict(model) if isinstance(model, dict) else {"preset": model}
    name = given.pop("preset", None)
    if not isinstance(name, str) or not name.lower().endswith((".json", "/")):
        return
    origin = document.origin(("model", "preset"))
    try:
        config = read_model_config((Path() if origin.startswith("--set") else folder) / name)
    except (BadInput, OSError, ValueError) as error:
        raise BadInput(f"{origin}: model: {printable(str(error))}") from None
    document.root["model"] = config.values | without_nulls(given)


def without_nulls(value: Any) -> Any:
    """A key with no value is a key left out."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
