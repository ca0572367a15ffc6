"""Finds out what the installed DeepEP offers by looking, since its version numbers do not say."""

import contextlib
import importlib.util
import inspect
import itertools
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import torch

from stress.backends.collective.direct import join_group
from stress.backends.deepep_common.distributions import PROVIDERS
from stress.backends.deepep_common.nvshmem_start import shared_start
from stress.backends.libraries import installed, load
from stress.backends.protocol import Setup
from stress.errors import CannotStart

_NVSHMEM = ("nvidia-nvshmem-cu13", "nvidia-nvshmem-cu12")
# DeepEP 2.5 renamed it, and kept the arguments.
_V2_BUFFERS = ("ElasticBuffer", "EPBuffer")


def load_v1() -> Any:
    """The `deep_ep` module, if it has V1's `Buffer`."""
    deep_ep = _import("deep_ep")
    if not hasattr(deep_ep, "Buffer"):
        raise CannotStart(
            f"{describe()} has no Buffer: install a DeepEP before 2.5, or use backend deepep-v2"
        )
    return deep_ep


def load_v2(module: str | None) -> tuple[Any, Any]:
    """A module and its V2 buffer class. By default `deep_ep` comes first, as in the engines."""
    present = [module] if module else list(filter(importlib.util.find_spec, PROVIDERS))
    for deep_ep in map(_import, present or ["deep_ep"]):
        for name in _V2_BUFFERS:
            if hasattr(deep_ep, name):
                return deep_ep, getattr(deep_ep, name)
    raise CannotStart(
        f"{describe()} has no {' or '.join(_V2_BUFFERS)}: install DeepEP 2.0 or later"
    )


def connect(setup: Setup, arguments: Mapping[str, Any]) -> Any:
    """V1's `Buffer`."""
    buffer, group = load_v1().Buffer, join_group(setup, "gloo")
    shares_nvshmem = setup.share_gpus and arguments["num_rdma_bytes"] and not setup.soft_nic
    with shared_start(setup.rank == 0) if shares_nvshmem else contextlib.nullcontext():
        return buffer(group, **arguments)


def versions(module: str = "deep_ep") -> dict[str, str]:
    """Only those of the module in use, since an image may have two."""
    return installed(*PROVIDERS[module], *_NVSHMEM)


def describe() -> str:
    found = installed(*itertools.chain(*PROVIDERS.values()))
    named = [f"{name} {version}" for name, version in found.items()]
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


def _import(module: str) -> Any:
    deep_ep = load(module)
    for distribution, version in installed(*PROVIDERS[module]).items():
        # SGLang's builds import under another torch than their own, and then misread tensors.
        pinned = _pinned_torch(distribution)
        if pinned not in (None, torch.__version__.partition("+")[0]):
            raise CannotStart(
                f"{distribution} {version} is built for torch {pinned}, not {torch.__version__}"
            )
    return deep_ep


def _pinned_torch(distribution: str) -> str | None:
    for requirement in metadata.requires(distribution) or ():
        name, _, pinned = requirement.partition(";")[0].replace(" ", "").partition("==")
        if name == "torch" and pinned:
            return pinned.partition("+")[0]
    return None
