"""Finds out what the installed DeepEP offers by looking, since its version numbers do not say."""

import contextlib
import inspect
import os
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import torch

from stress.backends.collective.direct import join_group
from stress.backends.deepep_common.nvshmem_start import shared_start
from stress.backends.protocol import Setup
from stress.errors import CannotStart

_DISTRIBUTIONS = ("deep_ep", "sgl-deep-ep", "nvidia-nvshmem-cu13", "nvidia-nvshmem-cu12")


def load(class_name: str) -> Any:
    """The `deep_ep` module, if it has this buffer class."""
    try:
        import deep_ep
    except Exception as error:
        raise CannotStart(f"deep_ep cannot be imported: {error!r}") from error
    _require_matching_torch()
    if not hasattr(deep_ep, class_name):
        generation = "2.0 or later" if class_name == "ElasticBuffer" else "with its V1 kernels"
        raise CannotStart(f"{describe()} has no {class_name}: install DeepEP {generation}")
    return deep_ep


def connect(setup: Setup, arguments: Mapping[str, Any]) -> Any:
    """V1's `Buffer`."""
    buffer, group = load("Buffer").Buffer, join_group(setup, "gloo")
    shares_nvshmem = setup.share_gpus and arguments["num_rdma_bytes"] and not setup.soft_nic
    with shared_start(setup.rank == 0) if shares_nvshmem else contextlib.nullcontext():
        return buffer(group, **arguments)


def versions() -> dict[str, str]:
    found = {}
    for name in _DISTRIBUTIONS:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def describe() -> str:
    named = [f"{name} {version}" for name, version in versions().items() if "deep" in name]
    return f"the installed DeepEP ({', '.join(named) or 'of unknown version'})"


def offers(function: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def given(function: Callable[..., Any], options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The options of these names that were set. Raises if one is on and `function` lacks it."""
    arguments = {}
    for name in names:
        if options[name] is not None and offers(function, name):
            arguments[name] = options[name]
        elif options[name]:
            raise CannotStart(f"{describe()} has no {name}: leave backend_options.{name} out")
    return arguments


def topk_idx(deep_ep: Any, indices: torch.Tensor) -> torch.Tensor:
    """Some builds take 32-bit expert indices."""
    return indices.to(getattr(deep_ep, "topk_idx_t", torch.int64))


def default_environment(settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def _require_matching_torch() -> None:
    """SGLang's build imports under another torch than its own, and then misreads tensors."""
    if "sgl-deep-ep" not in versions():
        return
    for requirement in metadata.requires("sgl-deep-ep") or ():
        name, _, pinned = requirement.partition(";")[0].replace(" ", "").partition("==")
        if name == "torch" and pinned and pinned != torch.__version__.partition("+")[0]:
            raise CannotStart(f"{describe()} is built for torch {pinned}, not {torch.__version__}")
