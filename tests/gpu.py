"""Scenarios for however many GPUs there are, with a skip for what is not installed."""

import functools
import subprocess
import sys

import pytest

from tests.running import ROOT, merged

DEEPEP = ["deepep", "deepep-ll", "deepep-v2"]


@functools.cache
def _can_load(call):
    probe = f"from stress.backends.deepep_common import install; install.{call}"
    return (
        subprocess.run([sys.executable, "-c", probe], cwd=ROOT, capture_output=True).returncode == 0
    )


def on_gpu(backend, **changes):
    module = changes.get("backend_options", {}).get("module")
    if backend == "deepep-v2" and not _can_load(f"load_v2({module!r})"):
        pytest.skip(f"needs DeepEP 2{f' as {module}' if module else ''}")
    if backend in ("deepep", "deepep-ll") and not _can_load("load_v1()"):
        pytest.skip("needs the deep_ep package, with its V1 kernels")
    base = {
        "backend": backend,
        "topology": {"nodes": 1, "ranks_per_node": 4, "share_gpus": True},
        "model": {"hidden": 2048},
    }
    return merged(base, changes)
