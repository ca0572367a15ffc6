"""`cluster/install.py`, with real pip in an environment whose NCCL is not torch's own.

Every package but epstress is a stand-in that holds only its name, version and requirements.
"""

import os
import re
import subprocess
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pip

from cluster.install import requirements_of
from tests.running import ROOT
from tests.test_wheel import wheel  # noqa: F401

NCCL = "nvidia-nccl-cu13"
TORCH = ("torch", "2.14.0", f"Requires-Dist: {NCCL}==2.30.7")
RAY = ("ray", "2.61.0", "Provides-Extra: default", "Requires-Dist: dashboard; extra == 'default'")


def stand_in(folder, name, version, *fields):
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-py3-none-any.whl"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{stem}.dist-info/RECORD", f"{stem}.dist-info/METADATA,,")
    return path


class Image:
    def __init__(self, folder, wheel, *packages):  # noqa: F811
        index = folder / "index"
        index.mkdir()
        self.wanted = {re.match(r"[\w-]+", one)[0] for one in requirements_of(wheel)}
        for name in self.wanted - {"torch", "ray"} | {"dashboard"}:
            stand_in(index, name, "99")
        stand_in(index, NCCL, "2.30.7")
        venv.create(folder / "env", symlinks=True)
        (self._site,) = folder.glob("env/lib/python*/site-packages")
        (self._site / "pip").symlink_to(Path(pip.__file__).parent)
        for package in packages:
            zipfile.ZipFile(stand_in(index, *package)).extractall(self._site)
        self._python = folder / "env/bin/python"
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), "PIP_COMPILE": "0"}
        self._env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, **offline}

    def python(self, *arguments):
        line = [self._python, *arguments]
        return subprocess.run(line, env=self._env, capture_output=True, text=True, cwd=self._site)

    @property
    def packages(self):
        return {one.name: one.version for one in metadata.distributions(path=[str(self._site)])}


def test_the_install_adds_what_is_lacking_and_changes_nothing(tmp_path, wheel):  # noqa: F811
    image = Image(tmp_path, wheel, TORCH, RAY, (NCCL, "2.31.2"), ("numpy", "1.26.0"))
    before = image.packages
    plain = image.python("-m", "pip", "install", "--dry-run", wheel)
    assert f"{NCCL}-2.30.7" in plain.stdout.partition("Would install")[2], plain.stderr
    done = image.python(ROOT / "cluster/install.py", wheel)
    assert done.returncode == 0, done.stderr
    assert before.items() <= image.packages.items()
    assert set(image.packages) == {"epstress", "dashboard", NCCL, *image.wanted}
    assert {"py-spy", "tree-sitter-bash", "triton"} <= image.wanted and "pytest" not in image.wanted


def test_a_package_that_is_too_old_stops_the_install(tmp_path, wheel):  # noqa: F811
    image = Image(tmp_path, wheel, TORCH, RAY, (NCCL, "2.31.2"), ("numpy", "1.0"))
    before = image.packages
    done = image.python(ROOT / "cluster/install.py", wheel)
    assert (done.returncode, image.packages) == (1, before)
    assert "numpy" in done.stderr


def test_a_module_that_came_under_another_name_is_left_alone(tmp_path, wheel):  # noqa: F811
    image = Image(tmp_path, wheel, TORCH, RAY, (NCCL, "2.31.2"), ("pytorch-triton", "3.2.0"))
    assert image.python("-c", "open('triton.py', 'w')").returncode == 0
    done = image.python(ROOT / "cluster/install.py", wheel)
    assert done.returncode == 0 and "triton" not in image.packages, done.stderr
