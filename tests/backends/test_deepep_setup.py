"""What is asked of each kind of DeepEP install. The stand-ins here only have signatures."""

import importlib
import os
import sys
import threading

import pytest

from stress.backends.deepep_common import distributions, install
from stress.backends.deepep_common.nvshmem_start import shared_start
from stress.errors import CannotStart
from tests.running import scenario

V1_SCENARIOS = [
    (scenario(backend=name), scenario(backend=name, backend_options={"compiled_timeout": "20s"}))
    for name in ("deepep", "deepep-ll", "deepep-auto")
]


def constructor_of_1_2_1(self, group, allow_mnnvl=False):
    raise NotImplementedError


@pytest.mark.parametrize("off", [None, False])
def test_an_option_that_is_off_is_not_passed_to_a_release_that_lacks_it(off):
    options = {"allow_mnnvl": True, "enable_shrink": off}
    assert install.given(constructor_of_1_2_1, options, *options) == {"allow_mnnvl": True}


def test_an_option_that_the_release_lacks_is_refused_by_name():
    with pytest.raises(CannotStart, match="has no enable_shrink"):
        install.given(constructor_of_1_2_1, {"enable_shrink": True}, "enable_shrink")


@pytest.fixture
def image(monkeypatch, tmp_path):
    """Adds a distribution, and maybe its module, to a Python that has no other DeepEP."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for module in distributions.PROVIDERS:
        # So that the stand-ins are forgotten afterwards.
        monkeypatch.setitem(sys.modules, module, None)
        del sys.modules[module]

    def add(distribution, module=None, classes="", requires=""):
        record = tmp_path / f"{distribution.replace('-', '_')}-0.1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {distribution}\nVersion: 0.1\n{requires}")
        if module:
            source = "".join(f"class {name}: ...\n" for name in classes.split())
            (tmp_path / f"{module}.py").write_text(source)
        importlib.invalidate_caches()

    distributions.v1_timeout_s.cache_clear()
    yield add
    distributions.v1_timeout_s.cache_clear()


V1, V2 = ("deep_ep", "deep_ep", "Buffer"), ("deep_ep", "deep_ep", "Buffer ElasticBuffer")
V25, SGLANG_V25 = ("deep_ep", "deep_ep", "EPBuffer"), ("sgl-deep-ep-v25", "deep_ep_v25", "EPBuffer")


@pytest.mark.parametrize(
    ("installed", "module", "due"),
    [
        ([V2], None, "deep_ep.ElasticBuffer"),
        ([V25], None, "deep_ep.EPBuffer"),
        ([SGLANG_V25], None, "deep_ep_v25.EPBuffer"),
        ([V1, SGLANG_V25], None, "deep_ep_v25.EPBuffer"),
        ([V2, SGLANG_V25], None, "deep_ep.ElasticBuffer"),
        ([V2, SGLANG_V25], "deep_ep_v25", "deep_ep_v25.EPBuffer"),
    ],
)
def test_v2_is_found_under_each_of_its_names(image, installed, module, due):
    for distribution in installed:
        image(*distribution)
    deep_ep, buffer = install.load_v2(module)
    assert f"{deep_ep.__name__}.{buffer.__name__}" == due
    (recorded,) = install.versions(deep_ep.__name__)
    assert (recorded == "sgl-deep-ep-v25") == due.startswith("deep_ep_v25")


def test_v1_is_refused_for_v2_and_so_is_a_module_that_is_not_there(image):
    image(*V1)
    assert install.load_v1().Buffer
    with pytest.raises(CannotStart, match="no ElasticBuffer or EPBuffer: install DeepEP 2"):
        install.load_v2(None)
    with pytest.raises(CannotStart, match="deep_ep_v25 cannot be imported"):
        install.load_v2("deep_ep_v25")


def test_2_5_is_refused_for_v1(image):
    image(*V25)
    with pytest.raises(CannotStart, match="has no Buffer"):
        install.load_v1()


@pytest.mark.parametrize("build", [("sgl-deep-ep", "deep_ep", "ElasticBuffer"), SGLANG_V25])
def test_sglangs_builds_are_refused_under_another_torch(image, build):
    image(*build, requires="Requires-Dist: torch==1.0")
    with pytest.raises(CannotStart, match=rf"{build[0]} 0\.1 is built for torch 1\.0"):
        install.load_v2(None)


@pytest.mark.parametrize(
    ("installed", "due_s"),
    [("deep_ep", 100), ("sgl-deep-ep", 1000), ("deep_ep sglang", 1000), ("", 1000)],
)
def test_v1s_timeout_goes_by_the_distribution_unless_it_is_given(image, installed, due_s):
    for distribution in installed.split():
        image(distribution)
    for made, patched in V1_SCENARIOS:
        assert (made.library_timeout_s, patched.library_timeout_s) == (due_s, 20)


def test_v2s_timeout_outlasts_a_rank_that_is_still_compiling():
    assert scenario(backend="deepep-v2").library_timeout_s == 305
    deadlines = {"warmup": "10s", "step": "40s"}
    assert scenario(backend="deepep-v2", deadlines=deadlines).library_timeout_s == 45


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
