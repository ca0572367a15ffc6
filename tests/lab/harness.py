"""A lab that stays up for many tests. Run as a script, this is the lab's command."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EPSTRESS = [sys.executable, "-m", "stress"]


class Lab:
    def __init__(self, nodes):
        self.nodes = nodes
        self._process = subprocess.Popen(
            [*EPSTRESS, "lab", "--nodes", str(nodes), "--", sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
        )
        assert self._process.stdout.readline() == "ready\n", "the lab did not start"

    def run(self, *command, cwd=ROOT, timeout_s=180):
        """Run a command on the head, as the lab's own command would be."""
        words = [str(word) for word in command]
        print(json.dumps([words, str(cwd), timeout_s]), file=self._process.stdin, flush=True)
        return subprocess.CompletedProcess(words, *json.loads(self._process.stdout.readline()))

    def output(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def call(self, module, function, *arguments):
        """Call a function of a test module on the head. Arguments and result travel as JSON."""
        code = (
            f"import json, {module} as m; "
            f"print(); print(json.dumps(m.{function}(*json.loads({json.dumps(arguments)!r}))))"
        )
        return json.loads(self.output(sys.executable, "-c", code).splitlines()[-1])

    def rules(self):
        """Every filter rule and shaper on the switch, whose namespace is that of process 1."""
        listing = "nft list ruleset && tc qdisc show"
        shell = ["sh", "-c", f"PATH=$PATH:/usr/sbin:/sbin; {listing}"]
        lines = self.output("nsenter", "--target=1", "--net", *shell).splitlines()
        return [line for line in lines if "noqueue" not in line]

    def close(self):
        self._process.communicate(timeout=30)


def serve():
    print("ready", flush=True)
    for line in sys.stdin:
        command, cwd, timeout_s = json.loads(line)
        try:
            done = subprocess.run(
                command,
                cwd=cwd,
                env=os.environ | {"PWD": cwd},
                timeout=timeout_s,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            reply = [done.returncode, done.stdout, done.stderr]
        except subprocess.TimeoutExpired as error:
            reply = [124, (error.stdout or b"").decode(), (error.stderr or b"").decode()]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve()
