"""Puts an agent's GPUs back into its host's order, so that a rank has the same GPU in every run.

If `CUDA_VISIBLE_DEVICES` was set before `ray start`, as Slurm sets it, Ray rebuilds it for each
actor from a set of strings, whose order differs from process to process.
"""

import os
from collections.abc import Mapping

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_HOST_ORDER = "EPSTRESS_HOST_GPUS"


def remember_gpu_order(job_env: Mapping[str, str]) -> dict[str, str]:
    """For a runtime environment, in which Ray fills in each node's value before it reorders it."""
    return {_HOST_ORDER: job_env.get(_VISIBLE, f"${{{_VISIBLE}}}")}


def restore_gpu_order() -> None:
    """In the agent, before it starts any process. Entries may be indices or UUIDs."""
    places = {gpu: at for at, gpu in enumerate(os.environ.pop(_HOST_ORDER, "").split(","))}
    if given := os.environ.get(_VISIBLE):
        # On a host that set no order, Ray's entries are indices, and 2 comes before 10.
        gpus = sorted(given.split(","), key=lambda gpu: (places.get(gpu, 0), len(gpu), gpu))
        os.environ[_VISIBLE] = ",".join(gpus)
