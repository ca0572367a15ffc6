"""A folder with a user's files and stored results, and one checkout of epstress to run in it."""

import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ARCHIVE = "files.tar.xz"
TIMEOUT_S = 600


@dataclass(frozen=True)
class Workspace:
    folder: Path
    checkout: Path

    def unpack(self, release):
        with tarfile.open(release / ARCHIVE) as archive:
            archive.extractall(self.folder, filter="data")
        return self

    def start(self, *arguments):
        """Start Python here, with the checkout and the user's back ends on its path."""
        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        environment["PYTHONPATH"] = f"{self.checkout}{os.pathsep}{self.folder / 'inputs'}"
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def python(self, *arguments):
        with self.start(*arguments) as process:
            try:
                stdout, stderr = process.communicate(timeout=TIMEOUT_S)
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def observe(self, group):
        """Run one group of `probe.py`, and return what it saw in each case.

        It has a process of its own, because epstress would use a Ray that another test left here.
        """
        output = self.folder / f"{group}.json"
        done = self.python(HERE / "probe.py", self.checkout, group, output)
        if done.returncode:
            raise RuntimeError(f"The probe of {group} failed:\n{done.stderr}")
        return json.loads(output.read_text().replace(str(self.folder), "/workspace"))
