"""What a fork server does once, so that the GPU ranks of each later run need not."""

import os
from collections.abc import Callable
from pathlib import Path


def may_use_a_gpu(needs_gpu: bool | None) -> bool:
    """A back end of the user's could only say by being imported, which may open the GPU."""
    return Path("/dev/nvidiactl").exists() if needs_gpu is None else needs_gpu


def warm_gpu_libraries() -> None:
    """Each is tried apart, so that one which opens the GPU does not cost the other."""
    for work in (_import_dynamo, _hash_triton):
        do_if_forkable(work)


def _import_dynamo() -> None:
    """DeepEP 2 calls `torch.compile` when it is imported. The call itself would open the GPU."""
    import torch._dynamo  # noqa: F401


def _hash_triton() -> None:
    """Triton hashes its whole installation before its first launch."""
    from triton.runtime.cache import triton_key

    triton_key()


def do_if_forkable(work: Callable[[], None]) -> bool:
    """Try `work` in a child first: a process with a thread or an open GPU cannot fork ranks."""
    pid = os.fork()
    if not pid:
        try:
            work()
            os._exit(0 if _is_forkable() else 1)
        finally:
            os._exit(1)
    harmless = os.waitpid(pid, 0)[1] == 0
    if harmless:
        work()
    return harmless


def _is_forkable() -> bool:
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    threads = list(Path("/proc/self/task").iterdir())
    return len(threads) == 1 and not any(name.startswith("/dev/nvidia") for name in opened)
