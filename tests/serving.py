"""Runs scenarios with a `server` in this process."""

import json
import socket
from pathlib import Path

import yaml

from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario
from tests.running import Result, merged

SHORT = {
    "server": {"engine": "vllm", "canary_every": "50ms"},
    "workload": {"duration": "0.5s", "requests": {"rate": 20, "prompt": 16, "output": 4}},
    "deadlines": {"step": "20s", "linger": 0},
}


def server_scenario(**changes):
    return parse_scenario(yaml.safe_dump(merged(SHORT, changes)), "server.yaml")


def run_server(cluster, out, keep=False, **changes):
    options = Options(out=str(out), allow_commands=True, keeps_server=keep)
    result = run_scenario(server_scenario(**changes), options, cluster, Interrupt())
    assert result == json.loads((Path(result["path"]) / "verdict.json").read_text())
    return Result(result)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
