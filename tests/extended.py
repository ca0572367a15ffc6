"""The `epstress` command, run from a folder that adds something to it."""

import json
import os

import yaml
from jsonschema import Draft202012Validator

from tests.running import ROOT, SMALL, epstress, merged

TINY = merged(SMALL, {"topology": {"nodes": 1}, "model": {"layers": 1}, "workload": {"steps": 3}})


class Extended:
    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}

    def __call__(self, *arguments):
        return epstress(*arguments, cwd=self.folder, env=self.env, timeout=300)

    def json(self, *arguments, code=0):
        done = self(*arguments, "--json")
        assert done.returncode == code, done.stdout + done.stderr
        return json.loads(done.stdout)

    def file(self, **changes):
        path = self.folder / "input.yaml"
        path.write_text(yaml.safe_dump(merged(TINY, changes)))
        return path

    def listed(self, section):
        return {entry["name"]: entry["description"] for entry in self.json("list")[section]}

    def editor(self):
        return Draft202012Validator(self.json("schema"))
