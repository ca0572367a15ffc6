"""Makes a run's folder, with the scenario that replays it."""

import re
import secrets
from datetime import datetime, timezone

from stress.errors import BadInput
from stress.history.store import Store
from stress.history.writer import HistoryWriter
from stress.machine.environment import without_secrets
from stress.scenario.loading import RESOLVED_NAME, dump_scenario
from stress.scenario.schema import Scenario

# The reason in a verdict that is not yet the last.
UNFINISHED = "the driver was killed, could no longer write here, or is still running"
_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def new_run_id(name: str) -> str:
    """Ids sort by time."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "run"
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{slug}-{secrets.token_hex(2)}"


def checked_run_id(run_id: str) -> str:
    if not _RUN_ID.fullmatch(run_id):
        raise BadInput(
            f"--run-id {run_id!r:.60}: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return run_id


def open_history(scenario: Scenario, out: str, run_id: str) -> HistoryWriter:
    history = HistoryWriter(Store(out, checked_run_id(run_id)), run_id)
    history.put(RESOLVED_NAME, stored_scenario(scenario)[0])
    return history


def stored_scenario(scenario: Scenario) -> tuple[str, list[str]]:
    """Its text, and the variables that are left out of that as secrets."""
    public = without_secrets(scenario.env)
    hidden = sorted(scenario.env.keys() - public.keys())
    note = f"# Left out of env as secrets, to be exported for a replay: {hidden}\n" * bool(hidden)
    server = scenario.server and scenario.server.without_secrets()
    return note + dump_scenario(
        scenario.model_copy(update={"env": public, "server": server})
    ), hidden
