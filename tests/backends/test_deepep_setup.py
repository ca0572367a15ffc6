"""What is asked of each kind of DeepEP install. The stand-ins here only have signatures."""

import os
import sys
import threading
import types

import pytest

from stress.backends.deepep_common import install
from stress.backends.deepep_common.nvshmem_start import shared_start
from stress.errors import CannotStart


def constructor_of_1_2_1(self, group, allow_mnnvl=False):
    raise NotImplementedError


@pytest.mark.parametrize("off", [None, False])
def test_an_option_that_is_off_is_not_passed_to_a_release_that_lacks_it(off):
    options = {"allow_mnnvl": True, "enable_shrink": off}
    assert install.given(constructor_of_1_2_1, options, *options) == {"allow_mnnvl": True}


def test_an_option_that_the_release_lacks_is_refused_by_name():
    with pytest.raises(CannotStart, match="has no enable_shrink"):
        install.given(constructor_of_1_2_1, {"enable_shrink": True}, "enable_shrink")


def test_v1_is_refused_for_the_elastic_buffer(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", types.SimpleNamespace(Buffer=object))
    assert install.load("Buffer").Buffer is object
    with pytest.raises(CannotStart, match="no ElasticBuffer: install DeepEP 2"):
        install.load("ElasticBuffer")


def test_sglangs_build_is_refused_under_another_torch(monkeypatch, tmp_path):
    record = tmp_path / "sgl_deep_ep-0.1.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        "Name: sgl-deep-ep\nVersion: 0.1.1\nRequires-Dist: torch==1.0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "deep_ep", types.SimpleNamespace(Buffer=object))
    with pytest.raises(CannotStart, match=r"sgl-deep-ep 0\.1\.1.* built for torch 1\.0"):
        install.load("Buffer")


def test_nvshmem_starts_take_turns_and_leave_only_what_was_there(tmp_path):
    (tmp_path / "mps_shm_4").touch()
    second_is_in = threading.Event()

    def second():
        with shared_start(True, tmp_path):
            second_is_in.set()

    with shared_start(True, tmp_path):
        for name in ("mps_shm_0", f"cuda.shm.0.{os.getpid():x}.1", "cuda.shm.0.0.1"):
            (tmp_path / name).touch()
        threading.Thread(target=second).start()
        assert not second_is_in.wait(0.1)
    assert second_is_in.wait(20)
    assert {path.name for path in tmp_path.iterdir()} == {"mps_shm_4", "cuda.shm.0.0.1"}
