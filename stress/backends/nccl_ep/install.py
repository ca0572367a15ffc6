"""Finds what NCCL EP lacks before the ranks meet, where it would look like a failure."""

import os
import shutil
from pathlib import Path
from typing import Any

from stress.backends import libraries
from stress.errors import CannotStart


def load() -> Any:
    """The `nccl.ep` module, if its library loads and can compile its kernels."""
    ep, env = libraries.load("nccl.ep"), os.environ
    try:
        ep.get_lib_version()
    except RuntimeError as error:
        raise CannotStart(f"NCCL EP does not load beside this NCCL and driver: {error}") from error
    # Both are looked for as the library does. Its import sets NCCL_HOME to NCCL's wheel.
    in_toolkit = f"{env.get('CUDA_HOME') or env.get('CUDA_PATH') or ''}/bin/nvcc"
    named = env.get("NCCL_EP_JIT_NVCC") or env.get("NVCC")
    if not any(map(shutil.which, [named] if named else [in_toolkit, "nvcc"])):
        raise CannotStart("NCCL EP compiles with nvcc: put it on PATH, or set CUDA_HOME")
    headers = env.get("NCCL_EP_JIT_BUILD_INCLUDE_DIR") or f"{env.get('NCCL_HOME', '/usr')}/include"
    if not Path(headers, "nccl_device.h").is_file():
        raise CannotStart(
            f"NCCL EP compiles with nccl_device.h, which {headers} lacks: set NCCL_HOME"
        )
    return ep
