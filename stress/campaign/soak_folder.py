"""Opens a soak's folder, new or to be resumed, and refuses a resume that would mix two soaks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from stress.campaign.soak_loading import Loaded
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.store import Store, place_of
from stress.history.writer import VERDICT_NAME
from stress.scenario.campaign_loading import CAMPAIGN_NAME
from stress.scenario.remote import Uri


@dataclass(frozen=True, kw_only=True)
class Plan:
    loaded: Loaded
    # The soak ends at whichever comes first. Each counts what was done before a resume.
    duration_s: float | None = None
    trials: int | None = None
    resume: bool = False
    # The user's word that no earlier driver, on another machine, lost a finding with its store.
    assume_killed: bool = False
    baseline: Folder | None = None
    # More files to keep beside the verdict, each made from it.
    renderers: Mapping[str, Callable[[dict[str, Any]], bytes]] = field(default_factory=dict)


@dataclass(frozen=True)
class Earlier:
    """What a resume takes from the verdict that the last driver left."""

    trials: int
    labels: dict[str, str]
    started_at: str
    duration_s: float
    budget_s: float | None
    max_trials: int | None
    resumes: int
    baseline_path: str | None


def open_folder(store: Store, plan: Plan, labels: dict[str, str]) -> tuple[Folder, Earlier | None]:
    """Raises `BadInput`, and has then changed nothing."""
    place = place_of(store.as_out)
    # An object store has no folder until something is in it.
    folder = Folder(place, *place.open()) if isinstance(place, Uri) else Folder.at(store.as_out)
    if plan.baseline is not None and plan.baseline.location == folder.location:
        raise BadInput("--baseline names this soak itself")
    stored, text = folder.read(CAMPAIGN_NAME), plan.loaded.text.encode()
    if stored is None:
        if any(not name.startswith(".") for name in folder.files()):
            raise BadInput(f"{folder.location} has no {CAMPAIGN_NAME}, so it is not a soak")
        with writing(store):
            store.put(CAMPAIGN_NAME, text)
        return folder, None
    if _values(stored) != _values(text):
        raise BadInput(
            f"{folder.location} is a soak of another campaign, or had other --set options. "
            f"To go on with its own: epstress soak {folder.location} --resume"
        )
    if folder.read(VERDICT_NAME) is None:
        return folder, None
    return folder, _earlier(folder, plan, labels)


@contextlib.contextmanager
def writing(store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{store.location} cannot be written: {error.strerror or error}") from None


def _earlier(folder: Folder, plan: Plan, labels: dict[str, str]) -> Earlier:
    try:
        earlier = TypeAdapter(Earlier).validate_python(folder.verdict)
    except ValidationError:
        where = folder.child(VERDICT_NAME).location
        raise BadInput(f"{where}: damaged. Remove it, and the ledger will do") from None
    # Without it, a regression would turn into a pass.
    if earlier.baseline_path and plan.baseline is None:
        raise BadInput(f"{folder.location} had a baseline: give --baseline {earlier.baseline_path}")
    for key, value in labels.items():
        if (was := earlier.labels.get(key, value)) != value:
            raise BadInput(f"{folder.location} has the label {key}={was}: choose another --run-id")
    return earlier


def _values(text: bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None
