"""`epstress run` as a process of its own, for what happens to the driver."""

import contextlib
import json
import subprocess
import time

import psutil

from tests.running import ROOT, command

PATIENCE_S = 120


def wait_until(condition, what):
    end = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.02)


class Driver:
    def __init__(self, scenario, out, *arguments):
        self.folder = out / "the-run"
        self.process = subprocess.Popen(
            command("run", scenario, "--out", out, "--run-id", "the-run", "--json", *arguments),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.family = []

    def verdict(self):
        path = self.folder / "verdict.json"
        return json.loads(path.read_text()) if path.exists() else {"steps_completed": 0}

    def await_steps(self):
        def stepping():
            assert self.process.poll() is None, self.verdict()
            return self.verdict()["steps_completed"] > 0

        wait_until(stepping, "the first step")
        self.note_family()

    def note_family(self):
        self.family += psutil.Process(self.process.pid).children(recursive=True)

    def survivors(self):
        return [process for process in self.family if _runs(process)]

    def end(self):
        self.process.kill()
        self.process.communicate()
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
