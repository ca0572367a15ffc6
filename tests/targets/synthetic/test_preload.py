import subprocess
import sys

import pytest

from tests.running import ROOT

PROGRAM = """
import threading, time
from stress.targets.synthetic.rank.preload import do_if_forkable
done = []
def work():
    done.append(1)
    {}
print(do_if_forkable(work), len(done), threading.active_count())
"""


@pytest.mark.parametrize(
    ("work", "seen"),
    [
        ("pass", "True 1 1"),
        ("threading.Thread(target=time.sleep, args=[60], daemon=True).start()", "False 0 1"),
        ("raise RuntimeError", "False 0 1"),
    ],
)
def test_a_fork_server_does_only_what_leaves_it_fit_to_fork(work, seen):
    command = [sys.executable, "-c", PROGRAM.format(work)]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == seen
