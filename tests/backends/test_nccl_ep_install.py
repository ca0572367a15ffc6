"""An image that cannot run NCCL EP gives an inconclusive run that says why, and no failure."""

import sys
from types import SimpleNamespace

import pytest

from stress.backends.nccl_ep import install
from stress.errors import CannotStart


@pytest.fixture
def ep(monkeypatch, tmp_path):
    """A stand-in for the module, in an image that has a compiler and NCCL's headers."""
    for name in ("bin/nvcc", "include/nccl_device.h"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    for name in ("CUDA_HOME", "NCCL_HOME", "PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("NVCC", "NCCL_EP_JIT_NVCC", "NCCL_EP_JIT_BUILD_INCLUDE_DIR"):
        monkeypatch.delenv(name, raising=False)
    module = SimpleNamespace(get_lib_version=lambda: "0.2.0")
    monkeypatch.setitem(sys.modules, "nccl.ep", module)
    return module


@pytest.mark.parametrize(
    ("file", "advice"), [("bin/nvcc", "set CUDA_HOME"), ("include/nccl_device.h", "set NCCL_HOME")]
)
def test_what_the_compiler_needs_is_asked_for(ep, tmp_path, file, advice):
    assert install.load() is ep
    (tmp_path / file).unlink()
    with pytest.raises(CannotStart, match=advice):
        install.load()


def test_a_library_that_does_not_load_is_quoted(ep):
    def fail():
        raise RuntimeError("Failed to dlopen libnccl_ep (undefined symbol: ncclTeamRail)")

    ep.get_lib_version = fail
    with pytest.raises(CannotStart, match="undefined symbol: ncclTeamRail"):
        install.load()
