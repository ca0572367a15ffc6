"""Loads a campaign from wherever it is, and makes sure that each of its values can be drawn."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from stress.campaign.soak.axes import Dimension, idle_skips
from stress.campaign.soak.space import Invalid, PlannedTrial, Space
from stress.errors import BadInput
from stress.fields.problems import Path
from stress.history.reader import Folder
from stress.machine.environment import without_secrets
from stress.scenario.campaign import DriftLimits
from stress.scenario.campaign_loading import (
    CAMPAIGN_NAME,
    dump_campaign,
    overlaps,
    parse_campaign,
    read_campaign,
)
from stress.scenario.document import decode
from stress.scenario.loading import MAX_PROBLEMS
from stress.scenario.remote import Uri, is_uri, read_scenario_text

# A drift limit beyond these was more likely written without its unit.
_ODD_LATENCY, _ODD_BYTES = 5.0, 2**16


@dataclass(frozen=True)
class Loaded:
    space: Space
    # Between them, they have every value.
    examples: list[PlannedTrial]
    # What `campaign.yaml` holds.
    text: str
    warnings: list[str]


def soak_folder(source: str) -> Folder | None:
    """The earlier soak that `source` names, if it names one."""
    if not (is_uri(source) or os.path.isdir(source)):  # noqa: PTH112
        return None
    try:
        folder = Folder.at(source)
    except BadInput:
        return None
    return folder if CAMPAIGN_NAME in folder.files() else None


def out_of(folder: Folder) -> str:
    """The `--out` that has this folder in it."""
    above = folder.root.rpartition("/")[0]
    if not is_uri(folder.as_out):
        return above or "/"
    parts = Uri.parse(folder.as_out).parts
    return Uri(parts._replace(path=parts.path.rstrip("/").rpartition("/")[0])).whole


def load_campaign(source: str, overrides: Sequence[str] = ()) -> Loaded:
    """A file, a built-in name or an earlier soak's folder. Raises `BadInput`."""
    if folder := soak_folder(source):
        where = folder.child(CAMPAIGN_NAME).location
        return load_text(decode(folder.read(CAMPAIGN_NAME) or b"", where), where, overrides)
    if is_uri(source):
        return load_text(read_scenario_text(source), str(Uri.parse(source)), overrides)
    return load_text(*read_campaign(source), overrides)


def load_text(text: str, source: str, overrides: Sequence[str] = ()) -> Loaded:
    """A value that no trial can have is an error, unless `--set` is what rules it out."""
    space = Space(parse_campaign(text, source, overrides))
    if isinstance(example := space.example(Random("any")), Invalid):
        raise BadInput(
            space.written.problem(_blamed(space, example), f"no trial is valid: {example}")
        )
    examples = list(space.examples())
    obstacles = [(one, name, why) for one, name, why in examples if isinstance(why, Invalid)]
    fine_before = _drawable(text, source) if obstacles and overrides else set()
    if errors := [one for one in obstacles if (one[0].name, one[1]) not in fine_before]:
        lines = [_cannot_be_drawn(space, *error) for error in errors[:MAX_PROBLEMS]]
        raise BadInput("\n".join(lines))
    if obstacles:
        skip = {axis: list(names) for axis, names in space.soak.skip.items()}
        for one, name, _ in obstacles:
            skip.setdefault(one.name, []).append(name)
        space = Space(parse_campaign(text, source, [*overrides, f"soak.skip={json.dumps(skip)}"]))
    return Loaded(
        space,
        [trial for _, _, trial in examples if isinstance(trial, PlannedTrial)],
        _stored_text(space),
        [
            *(f"{one.name} = {name} is not drawn: {why}" for one, name, why in obstacles),
            *idle_skips(space.soak),
            *_missing_units(space.soak.drift),
        ],
    )


def _missing_units(limits: DriftLimits) -> Iterator[str]:
    if limits.latency >= _ODD_LATENCY:
        yield f"soak.drift.latency is {limits.latency:,.0%}. Did you mean {limits.latency:g}%?"
    for key in ("gpu_memory", "host_memory"):
        if 0 < (size := getattr(limits, key)) < _ODD_BYTES:
            yield f"soak.drift.{key} is {size} bytes. Did you mean {size} MiB?"


def _drawable(text: str, source: str) -> set[tuple[str, str]]:
    try:
        space = Space(parse_campaign(text, source))
    except BadInput:
        return set()
    if isinstance(space.example(Random("any")), Invalid):
        return set()
    return {
        (one.name, name) for one, name, trial in space.examples() if isinstance(trial, PlannedTrial)
    }


def _blamed(space: Space, obstacle: Invalid) -> Path:
    axes = (one.path for one in space.dimensions if one.key and overlaps(one.key, obstacle.key))
    return next(axes, ("soak",))


def _cannot_be_drawn(space: Space, dimension: Dimension, name: str, obstacle: Invalid) -> str:
    path = dimension.path if dimension.key else (*dimension.path, name)
    return space.written.problem(path, f"no trial with {name:.60} is valid: {obstacle}")


def _stored_text(space: Space) -> str:
    """The base's secrets are left out. Those that are drawn would be in every table."""
    written, env = space.written, space.reference.scenario.env
    for one in space.dimensions:
        for name in one.choices if (one.key or "").startswith("env") else ():
            _refuse_secret(space, one.path, one.key or "", name)
    for name, case in space.soak.cases.items():
        for key, value in case.set.items():
            if key.startswith("env"):
                _refuse_secret(space, ("soak", "cases", name, "set", key), key, str(value))
    public = without_secrets(env)
    if hidden := sorted(env.keys() - public.keys()):
        note = f"# Left out of env as secrets, to be exported for a resume: {hidden}\n"
        return note + dump_campaign({**written.document.root, "env": public})
    return dump_campaign(written.document.root)


def _refuse_secret(space: Space, path: Path, key: str, value: str) -> None:
    if not without_secrets({key.removeprefix("env."): value}):
        why = "looks like a secret, and what is drawn is stored: put it under the top-level env"
        raise BadInput(space.written.problem(path, why))
