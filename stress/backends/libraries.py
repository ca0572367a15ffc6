"""What every back end does to load its library. It imports no torch."""

import importlib
import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from stress.errors import CannotStart

# For NCCL's device API among ranks on one GPU, which has no NVLink multicast among them.
NCCL_ON_ONE_GPU = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise CannotStart(f"{module} cannot be imported: {error!r}") from error


def installed(*names: str) -> dict[str, str]:
    """The version of each of these distributions that this Python has."""
    found = {}
    for name in names:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def default_environment(settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        os.environ.setdefault(name, value)
