"""Opens a soak's folder, new or to be resumed, and refuses a resume that would mix two soaks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import ValidationError

from stress.campaign.folder import CampaignFolder
from stress.campaign.soak.loading import Loaded
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.results.base import ResultModel
from stress.history.results.soak import SoakResult
from stress.history.writer import VERDICT_NAME
from stress.scenario.campaign_loading import CAMPAIGN_NAME


@dataclass(frozen=True, kw_only=True)
class SoakPlan:
    loaded: Loaded
    # The soak ends at whichever comes first. Each counts what was done before a resume.
    duration_s: float | None = None
    trials: int | None = None
    resume: bool = False
    # The user confirms that no earlier driver on another machine had a finding it could not store.
    assume_killed: bool = False
    baseline: Folder | None = None
    # How long the folder may refuse writes before the soak gives up.
    store_away_s: float = 60.0
    # More files to write beside `verdict.json`: each name, and what makes the file from the result.
    renderers: Mapping[str, Callable[[SoakResult], bytes]] = field(default_factory=dict)


class EarlierSoak(ResultModel):
    """The fields of `SoakResult` that a resume takes from the last driver's verdict."""

    trials: int
    labels: dict[str, str]
    started_at: str
    duration_s: float
    budget_s: float | None
    max_trials: int | None
    resumes: int
    baseline_path: str | None


def begin_or_resume(
    writer: CampaignFolder, plan: SoakPlan, labels: dict[str, str]
) -> EarlierSoak | None:
    """Store the campaign, or check it against the stored one. `BadInput` leaves no change."""
    folder = writer.reader
    if plan.baseline is not None and plan.baseline.location == folder.location:
        raise BadInput("--baseline names this soak itself")
    stored, text = folder.read(CAMPAIGN_NAME), plan.loaded.text.encode()
    if stored is None:
        if any(not name.startswith(".") for name in folder.files()):
            raise BadInput(f"{folder.location} has no {CAMPAIGN_NAME}, so it is not a soak")
        writer.put(CAMPAIGN_NAME, text)
        return None
    if _values(stored) != _values(text):
        raise BadInput(
            f"{folder.location} is a soak of another campaign, or had other --set options. "
            f"To go on with its own: epstress soak {folder.location} --resume"
        )
    if folder.read(VERDICT_NAME) is None:
        return None
    return _earlier(folder, plan, labels)


def _earlier(folder: Folder, plan: SoakPlan, labels: dict[str, str]) -> EarlierSoak:
    try:
        earlier = EarlierSoak.model_validate(folder.verdict)
    except ValidationError:
        where = folder.child(VERDICT_NAME).location
        raise BadInput(
            f"{where}: damaged. Remove it and resume again: the ledger has every trial"
        ) from None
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
