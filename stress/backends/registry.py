"""Finds a back end by name: a folder of this package, an installed entry point or `module:Class`.

Nothing is imported until its name is used, so a broken distribution affects only its own runs.
"""

import functools
import pkgutil
import re
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from stress.backends.protocol import PROTOCOL_VERSION, Exchange
from stress.backends.spec import BackendSpec
from stress.errors import CannotStart, suggest
from stress.fields.units import Section

GROUP = "epstress.backends"
CLASS_PATTERN = r"[^\W\d][\w.]*:[^\W\d]\w*"
# What the engines' flags call the built-in back ends.
ENGINE_NAMES = {
    "deepep_low_latency": "deepep-ll",
    "deepep_high_throughput": "deepep",
    "deepep_v2": "deepep-v2",
    "flashinfer_nvlink_one_sided": "flashinfer-one-sided",
    "allgather_reducescatter": "nccl",
}


def backend_names() -> list[str]:
    """The built-in back ends, then the installed ones."""
    return list(_built_in() | _installed())


def usable_backends() -> dict[str, BackendSpec]:
    """Every back end whose spec can be loaded."""
    specs = {}
    for name in backend_names():
        try:
            specs[name] = backend_spec(name)
        except CannotStart:
            continue
    return specs


def backend_name(value: Any) -> str:
    """Validate a scenario's `backend`, and return it in its usual letter case."""
    is_a_class = isinstance(value, str) and re.fullmatch(CLASS_PATTERN, value)
    name = value if is_a_class else str(value).strip().lower()
    if not (is_a_class or _entries(name)):
        meant = ENGINE_NAMES.get(name.replace("-", "_"), name)
        raise ValueError(f"{value!r:.60} is not a back end. {suggest(meant, backend_names())}")
    try:
        backend_spec(name)
    except CannotStart as error:
        raise ValueError(str(error)) from None
    return str(name)


@functools.cache
def backend_spec(name: str) -> BackendSpec:
    """Raises `CannotStart` if the back end is not installed on this host, or is broken."""
    if re.fullmatch(CLASS_PATTERN, name):
        neutral = BackendSpec(name)
        neutral.exchange = name
        return neutral
    entries = _entries(name)
    if not entries:
        raise CannotStart(f"the back end {name} is not installed on this host")
    origins = " and ".join(sorted(map(_origin, entries)))
    if len({entry.value for entry in entries}) > 1:
        raise CannotStart(f"the back end {name} is installed more than once, as {origins}")
    try:
        return _load(name, entries[0])
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}"
        raise CannotStart(f"cannot load the back end {name} from {origins}: {problem}") from error


def exchange_class(spec: BackendSpec, route: str) -> type[Exchange]:
    """Import the class that a rank runs. Raises `CannotStart`."""
    target = spec.routes.get(route, spec.exchange)
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:
        raise CannotStart(f"cannot load the back end {target}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Exchange)):
        raise CannotStart(f"{target} is not a subclass of stress.api.Exchange")
    if found.protocol_version != PROTOCOL_VERSION:
        raise CannotStart(
            f"{target} speaks protocol {found.protocol_version}, and epstress {PROTOCOL_VERSION}"
        )
    return found


def _load(name: str, entry: EntryPoint) -> BackendSpec:
    found = entry.load()
    if not (isinstance(found, type) and issubclass(found, BackendSpec)):
        raise TypeError("it is not a subclass of stress.api.BackendSpec")
    spec = found(name)
    if not isinstance(getattr(spec, "exchange", None), str):
        raise TypeError('its `exchange` must name a class as "module:Class"')
    if not issubclass(spec.options, Section):
        raise TypeError("its `options` must be a subclass of stress.api.Section")
    return spec


def _entries(name: str) -> list[EntryPoint]:
    """A built-in name cannot be taken over, and using one reads no distribution's metadata."""
    return _built_in().get(name) or _installed().get(name, [])


@functools.cache
def _built_in() -> dict[str, list[EntryPoint]]:
    """They are not in pyproject.toml, since a checkout also runs without being installed."""
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/spec.py"))
    entries = (
        EntryPoint(folder.replace("_", "-"), f"{__package__}.{folder}.spec:SPEC", GROUP)
        for folder in folders
    )
    return {entry.name: [entry] for entry in entries}


@functools.cache
def _installed() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        found.setdefault(entry.name.lower(), []).append(entry)
    return found


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value} (distribution {entry.dist.name})" if entry.dist else entry.value
