"""The public Python of epstress. Everything else may change between releases.

A rank imports this module for `Exchange`, so what only the driver needs is imported late.
"""

import json
import os
import signal
from collections.abc import Mapping
from typing import Any

from stress.backends.protocol import PROTOCOL_VERSION, Batch, Exchange, Received, Setup
from stress.backends.spec import BackendSpec
from stress.backends.violation import Violation
from stress.errors import BadInput, CannotStart
from stress.fields.problems import FieldError
from stress.fields.units import Bytes, Count, Seconds, Section
from stress.history.result import Culprit, Failure, Result
from stress.scenario.schema import Scenario
from stress.triage.diagnose.diagnosis import triage
from stress.triage.diagnose.findings import Diagnosis

__all__ = [
    "PROTOCOL_VERSION",
    "BackendSpec",
    "BadInput",
    "Batch",
    "Bytes",
    "CannotStart",
    "Count",
    "Culprit",
    "Diagnosis",
    "Exchange",
    "Failure",
    "FieldError",
    "Received",
    "Result",
    "Scenario",
    "Seconds",
    "Section",
    "Setup",
    "Violation",
    "load",
    "run",
    "triage",
]


def run(
    scenario: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] = "results",
    address: str | None = None,
    run_id: str | None = None,
    labels: Mapping[str, str] | None = None,
    allow_commands: bool = False,
) -> Result:
    """Run a file, a built-in name, an earlier run's folder, or a scenario's keys.

    `overrides` is `--set`, as in `{"workload.steps": 10}`, and the rest are the flags of
    `epstress run`. A run that fails or cannot start is a result too. Raises `BadInput`.
    """
    from stress.history.reader import Folder
    from stress.launch.cluster import Cluster
    from stress.runner.interrupt import Interrupt
    from stress.runner.run import Options, run_scenario

    loaded = _scenario(scenario, overrides or {})
    options = Options(
        out=os.fspath(out),
        run_id=run_id,
        labels={str(key): str(value) for key, value in (labels or {}).items()},
        allow_commands=allow_commands,
    )
    with Interrupt() as interrupt, Cluster(address) as cluster:
        document = run_scenario(loaded, options, cluster, interrupt)
    if interrupt.signal is not None:
        # The run is saved and its ranks are gone. The signal was meant for the caller too.
        signal.raise_signal(interrupt.signal)
    return Result(Folder.at(options.out or ".", check=False).child(document["run_id"]), document)


def load(location: str | os.PathLike[str]) -> Result:
    """Open the folder or URI of a run or a campaign, finished or not. Raises `BadInput`."""
    from stress.history.reader import Folder

    return Result.of(Folder.of_result(os.fspath(location)))


def _scenario(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> Scenario:
    from stress.scenario.loading import load_scenario, parse_scenario

    changes = [
        f"{key}={value if _is_read_as_typed(key, value) else _as_yaml(value)}"
        for key, value in overrides.items()
    ]
    if isinstance(source, Mapping):
        return parse_scenario(_as_yaml(source), "scenario", changes)
    return load_scenario(os.fspath(source), changes)


def _is_read_as_typed(key: str, value: Any) -> bool:
    return key.startswith("env.") and isinstance(value, str | os.PathLike)


def _as_yaml(value: Any) -> str:
    def plain(item: Any) -> Any:
        return dict(item) if isinstance(item, Mapping) else os.fspath(item)

    try:
        return json.dumps(value, default=plain, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise BadInput(f"a scenario holds text, numbers, lists and mappings: {error}") from None
