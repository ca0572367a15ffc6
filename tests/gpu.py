"""Scenarios for however many GPUs there are, with a skip for what is not installed."""

import functools
import importlib.util
import subprocess
import sys

import pytest

from tests.running import ROOT, merged

DEEPEP = ["deepep", "deepep-ll", "deepep-v2"]
# The other libraries, each as a back end with its options and the module that it needs.
OTHERS = {
    "nccl-ep-ll": ("nccl-ep", {}, "nccl.ep"),
    "nccl-ep-ht": ("nccl-ep", {"algorithm": "high_throughput"}, "nccl.ep"),
    "one-sided": ("flashinfer-one-sided", {}, "flashinfer"),
}


@functools.cache
def _can_load(call):
    probe = f"from stress.backends.deepep_common import install; install.{call}"
    return (
        subprocess.run([sys.executable, "-c", probe], cwd=ROOT, capture_output=True).returncode == 0
    )


def on_gpu(backend, **changes):
    if backend in OTHERS:
        backend, options, needed = OTHERS[backend]
        if not all(map(importlib.util.find_spec, (needed.partition(".")[0], needed))):
            pytest.skip(f"needs the {needed} package")
        changes = merged({"backend_options": options}, changes)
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
