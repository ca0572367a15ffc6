"""Runs that never took place, as small as the logic under test needs them."""

import json
from pathlib import Path

from stress.analysis.trials import Trial
from stress.history.results.run import RunResult
from stress.scenario.loading import dump_scenario
from tests.running import scenario

STALL = {"kind": "stall", "phase": "dispatch", "step": 3, "layer": 0}
STALE = {**STALL, "kind": "wrong_result", "buffer": "received", "mismatch": "stale"}


def verdict(of, failure=None, us=100.0, **changes):
    """What `verdict.json` would hold."""
    failure = failure and {"step": None, "detected_after_s": 1.0, **failure}
    speed = {"shared_gpu": False, "steps_per_s": 1e6 / (4 * us), "dispatch_us": us}
    return {
        "format": 1,
        "run_id": "made-up",
        "path": "made-up",
        "name": of.name,
        "nodes": of.topology.nodes,
        "ranks": of.topology.ranks,
        "hosts": 1,
        "checks": {"every": 1, "rows": 1},
        "verdict": "fail" if failure else "pass",
        "outcome": "failed" if failure else "clean",
        "reason": "made up",
        "failure": failure,
        "culprit": None,
        "steps_completed": (failure["step"] or 0) if failure else of.workload.steps,
        "speed": {**speed, "combine_us": us, "dispatch_gb_per_s": 1000 / us},
        "seed": of.seed,
        "backend": of.backend,
        "transport": "tcp",
        "placement": [{"host": "a"}],
        "gpus": 0,
        "shared_gpus": False,
        "duration_s": 1.0,
        "replay": "epstress run made-up",
        "warnings": [],
        **changes,
    }


def run_result(of=None, *arguments, **changes):
    return RunResult(**verdict(of or scenario(), *arguments, **changes))


def trial(of, *arguments, **changes):
    return Trial.of(run_result(of, *arguments, **changes), of)


def write_run(parent: Path, of=None, **changes) -> Path:
    of = of or scenario()
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / f"{len(list(parent.iterdir())):03d}"
    folder.mkdir()
    (folder / "scenario.yaml").write_text(dump_scenario(of))
    (folder / "verdict.json").write_text(json.dumps(verdict(of, **changes)))
    return folder


def write_campaign(folder: Path, kind: str, **fields) -> Path:
    """Returns where its runs go."""
    (folder / "trials").mkdir(parents=True)
    (folder / "verdict.json").write_text(json.dumps({"format": 1, "type": kind, **fields}))
    return folder / "trials"
