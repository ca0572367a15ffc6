"""Adds epstress to a serving image, and changes no package that the image has.

    python3 cluster/install.py [CHECKOUT_OR_WHEEL_OR_GIT_URL]

An image may hold another NCCL than the one that its torch asks for. A plain `pip install` goes
through torch's requirements and "repairs" that. So pip resolves only what the image lacks, with
every installed package pinned. This script needs nothing but Python and pip.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# What drives the GPU back ends, and Ray's Jobs API.
EXTRAS = ("deepep", "lab")
_EXTRA = re.compile(r"\s*;\s*extra == ['\"]([\w-]+)['\"]$")
# Images also have these modules from other distributions, such as pytorch-triton or pynvml.
_MODULES = {"triton": "triton", "cuda-bindings": "cuda.cuda", "nvidia-ml-py": "pynvml"}
_NAME = re.compile(r"[\w.-]+")


def install(source: str, scratch: Path) -> None:
    pip("wheel", "--no-deps", "--wheel-dir", scratch, source)
    (wheel,) = scratch.glob("*.whl")
    pins = scratch / "installed.txt"
    pins.write_text(pip("list", "--format=freeze", "--exclude", "epstress", capture=True))
    wanted = [one for one in requirements_of(wheel) if not comes_under_another_name(one)]
    present = [requirement for requirement in wanted if is_present(requirement)]
    lacking = [requirement for requirement in wanted if requirement not in present]
    if present:
        # This installs nothing. It fails if one of them is too old.
        pip("install", "--quiet", "--constraint", pins, "--no-deps", *present)
    if lacking:
        pip("install", "--constraint", pins, *lacking)
    pip("install", "--no-deps", "--force-reinstall", wheel)


def requirements_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        (folder,) = (one for one in zipfile.Path(archive).iterdir() if ".dist-info" in one.name)
        listed = metadata.PathDistribution(folder).requires or []
    return [
        _EXTRA.sub("", requirement)
        for requirement in listed
        if not (extra := _EXTRA.search(requirement)) or extra[1] in EXTRAS
    ]


def is_present(requirement: str) -> bool:
    """One with an extra, such as `ray[default]`, may lack its parts though it is installed."""
    name = _NAME.match(requirement)[0]
    return "[" not in requirement and any(metadata.distributions(name=name))


def comes_under_another_name(requirement: str) -> bool:
    """pip does not know that, and would write over the other distribution's files."""
    module = _MODULES.get(_NAME.match(requirement)[0])
    try:
        return bool(module and not is_present(requirement) and find_spec(module))
    except ImportError:
        return False


def pip(*arguments: object, capture: bool = False) -> str:
    line = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    done = subprocess.run(line, stdout=subprocess.PIPE if capture else None, text=True, check=False)
    if done.returncode:
        sys.exit("epstress was not installed, and the image's own packages are as they were.")
    return done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", default=str(Path(__file__).resolve().parents[1]))
    with tempfile.TemporaryDirectory() as folder:
        install(parser.parse_args().source, Path(folder))
