"""Scenarios for however many GPUs there are, with a skip for what is not installed."""

import functools
import importlib.util
import subprocess
import sys

import pytest

from tests.running import merged

DEEPEP = ["deepep", "deepep-ll", "deepep-v2"]


@functools.cache
def _has_elastic_buffer():
    probe = "import deep_ep, sys; sys.exit(not hasattr(deep_ep, 'ElasticBuffer'))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def on_gpu(backend, **changes):
    if backend in DEEPEP and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs the deep_ep package")
    if backend == "deepep-v2" and not _has_elastic_buffer():
        pytest.skip("needs DeepEP 2, with ElasticBuffer")
    base = {
        "backend": backend,
        "topology": {"nodes": 1, "ranks_per_node": 4, "share_gpus": True},
        "model": {"hidden": 2048},
    }
    return merged(base, changes)
