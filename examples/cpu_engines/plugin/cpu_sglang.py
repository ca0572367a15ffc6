"""Lets SGLang's wheel serve a small MoE model on a CPU, with DP attention and expert parallelism.

The signatures follow the release that `packages/sglang.txt` pins.
"""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import MagicMock

from cpu_experts import run_experts
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

IMAGE_MODULES = (
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.functional",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
)


class AbsentKernels(ModuleType):
    """Any kernel can be imported from this module, and fails when it is called."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_args: Any, **_kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"The CPU plugin has no {self.__name__}.{name}.")

        return absent


def register() -> None:
    """SGLang calls this in its first process, from which the others are then forked."""
    supply_imports()
    supply_kernels()
    use_gloo()
    force_fork()


def supply_imports() -> None:
    """SGLang imports these packages, though a text model on a CPU without AMX calls neither."""
    from transformers.utils import is_torchvision_available

    # Transformers remembers this answer, and so leaves the stand-in alone.
    is_torchvision_available()
    sys.modules.update(dict.fromkeys(IMAGE_MODULES, MagicMock()))
    sys.modules["sgl_kernel"] = AbsentKernels("sgl_kernel")


def supply_kernels() -> None:
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native

    # The length of a request that only pads a batch.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _self: 1
    fused_moe_native.moe_forward_native = apply_experts


def use_gloo() -> None:
    """SGLang has Gloo forms of its uneven collectives, but first demands NCCL."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    GroupCoordinator.require_pynccl_comm = lambda *_: None


def force_fork() -> None:
    """A spawned process would import torchvision before it loads any plugin."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_args, **_kwargs: None
    # A spawned one would not hold the HTTP server's port open, so neither may a forked one.
    HookRegistry.register(
        "sglang.srt.entrypoints.http_server._reserve_http_socket", close_in_children, HookType.AFTER
    )


def close_in_children(listener: socket.socket | None, *_: Any) -> socket.socket | None:
    if listener is not None:
        os.register_at_fork(after_in_child=listener.close)
    return listener


def apply_experts(layer: Any, rows: Tensor, topk_output: Any, _config: Any) -> Tensor:
    """SGLang's own fallback rejects the id -1, which stands for an expert of another rank."""
    weights, ids, _ = topk_output
    return run_experts(rows, layer.w13_weight, layer.w2_weight, weights, ids)
