"""The system programs that the lab is built with."""

import os
import shutil
import subprocess

from stress.errors import CannotStart

# Program: the Debian package that has it.
PACKAGES = {
    "unshare": "util-linux",
    "mount": "mount",
    "ip": "iproute2",
    "tc": "iproute2",
    "nft": "nftables",
}
TOOL_DEADLINE_S = 30.0


def find(program: str) -> str:
    # An ordinary user's PATH often lacks the sbin folders.
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    path = shutil.which(program, path=folders)
    if path is None:
        raise CannotStart(f"the lab needs `{program}`: apt-get install {PACKAGES[program]}")
    return path


def call(program: str, *arguments: str, script: str = "") -> str:
    """Run a program with `script` as its input, and return its output."""
    shown = " ".join([program, *arguments])
    try:
        done = subprocess.run(
            [find(program), *arguments],
            input=script,
            capture_output=True,
            text=True,
            timeout=TOOL_DEADLINE_S,
            # Out of reach of a Ctrl-C that is meant for the user's command.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise CannotStart(f"`{shown}` did not end in {TOOL_DEADLINE_S:g} s") from None
    if done.returncode != 0:
        raise CannotStart(f"`{shown}` failed: {done.stderr.strip()}")
    return done.stdout
