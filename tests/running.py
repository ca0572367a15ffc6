"""Runs small scenarios for real, in this process or through the command."""

import ctypes
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from stress.analysis.stored_evidence import EVIDENCE_NAME
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

ROOT = Path(__file__).parents[1]
SMALL = {
    "topology": {"nodes": 2, "ranks_per_node": 2},
    "model": {"hidden": 128, "layers": 2, "num_experts": 16, "num_topk": 4, "groups": 4},
    "workload": {"steps": 6, "tokens_per_rank": 16},
    "deadlines": {"step": "20s"},
}


def merged(base, changes):
    both = {**base, **changes}
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            both[key] = merged(base[key], value)
    return both


def scenario(**changes):
    return parse_scenario(yaml.safe_dump(merged(SMALL, changes)), "test.yaml")


def scenario_file(folder, **changes):
    path = folder / "scenario-under-test.yaml"
    path.write_text(yaml.safe_dump(merged(SMALL, changes)))
    return path


class Result(dict):
    """What `verdict.json` holds, with the rest of the run's folder at hand."""

    def rows(self, table, **where):
        rows = pq.read_table(Path(self["path"]) / table).to_pylist()
        return [row for row in rows if all(row[key] == value for key, value in where.items())]

    def log(self, rank):
        return (Path(self["path"]) / "logs" / f"rank-{rank}.log").read_text()

    @property
    def finding(self):
        """The failure's kind, and the ranks that are blamed for it."""
        assert self["failure"], self["reason"]
        return self["failure"]["kind"], self["culprit"]["ranks"]

    def assert_clean(self):
        seen = (self["verdict"], self["outcome"], self["failure"], self["culprit"])
        assert seen == ("pass", "clean", None, None), json.dumps(self, indent=1)


class Runner:
    def __init__(self, cluster, out):
        self._cluster = cluster
        self._options = Options(out=str(out))

    def __call__(self, **changes):
        result = run_scenario(scenario(**changes), self._options, self._cluster, Interrupt())
        assert result == json.loads((Path(result["path"]) / "verdict.json").read_text())
        assert Path(result["path"], EVIDENCE_NAME).exists() or not result["failure"]
        return Result(result)


def command(*arguments):
    return [sys.executable, "-m", "stress", *map(str, arguments)]


def epstress(*arguments, timeout=120, **options):
    options.setdefault("cwd", ROOT)
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=timeout, **options
    )


def heaps_of_agents(cluster):
    """How many arenas glibc has in each."""

    def count():
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        with tempfile.NamedTemporaryFile() as file:
            stream = ctypes.c_void_p(libc.fopen(file.name.encode(), b"w"))
            libc.malloc_info(0, stream)
            libc.fclose(stream)
            return file.read().count(b"<heap nr=")

    return list(cluster.fleet.call_all("execute", count, timeout_s=60).values())
