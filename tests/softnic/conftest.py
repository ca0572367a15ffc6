import ctypes
import subprocess
from pathlib import Path

import pytest

from stress.softnic.build import NATIVE


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    library = tmp_path_factory.mktemp("softnic") / "engine.so"
    source = Path(__file__).with_name("engine_on_cpu.cpp")
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{NATIVE}"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))
