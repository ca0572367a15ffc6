"""`gloo` and `nccl` on route `direct`: one row for each token and destination rank."""

import ctypes
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.distributed as dist

from stress.backends.protocol import Batch, Exchange, Received, Setup
from stress.errors import CannotStart


@dataclass(frozen=True)
class _Handle:
    # The token of each row that was sent, grouped by destination.
    tokens: torch.Tensor
    sent: list[int]
    received: list[int]


def join_group(setup: Setup, library: str) -> dist.ProcessGroup:
    if not dist.is_backend_available(library):
        raise CannotStart(f"torch {torch.__version__} was built without {library}")
    if library == "nccl":
        pose_as_host(setup)
    return setup.join(library)


def pose_as_host(setup: Setup) -> None:
    """NCCL refuses two ranks on one GPU of one host."""
    if setup.share_gpus:
        os.environ.setdefault("NCCL_HOSTID", f"epstress-rank-{setup.rank}")


def nccl_versions() -> dict[str, str]:
    """Asked of the library that is loaded, which need not be the one that torch was built with."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(number))
    except OSError:
        return {"nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    return {"nccl": f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"}


def pack_rows(batch: Batch) -> torch.Tensor:
    """Bytes [T, row]: each token's payload, scales, expert indices and weights."""
    parts = [batch.x, batch.scales, batch.topk_idx.to(torch.int32), batch.topk_weights]
    return torch.cat([_bytes(part) for part in parts if part is not None], dim=1)


def unpack_rows(rows: torch.Tensor, setup: Setup, handle: object) -> Received:
    """The inverse of `pack_rows`, with expert indices made local."""
    hidden, slots = setup.hidden, 4 * setup.num_topk
    sizes = [hidden, 4 * setup.scale_words] if setup.fp8 else [2 * hidden, 0]
    x, scales, topk_idx, weights = rows.split([*sizes, slots, slots], dim=1)
    local = _typed(topk_idx, torch.int32).long() - setup.rank * setup.experts_per_rank
    foreign = (local < 0) | (local >= setup.experts_per_rank)
    return Received(
        x=_typed(x, torch.float8_e4m3fn if setup.fp8 else torch.bfloat16),
        scales=_typed(scales, setup.scale_dtype) if setup.fp8 else None,
        topk_idx=local.masked_fill(foreign, -1),
        topk_weights=_typed(weights, torch.float32).masked_fill(foreign, 0),
        handle=handle,
    )


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    shape = (len(tensor), tensor.shape[1] * tensor.element_size())
    return tensor.view(torch.uint8) if len(tensor) else tensor.new_empty(shape, dtype=torch.uint8)


def _typed(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    shape = (len(data), data.shape[1] // dtype.itemsize)
    return data.contiguous().view(dtype) if len(data) else data.new_empty(shape, dtype=dtype)


class _Direct(Exchange):
    library: ClassVar[str]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._group = join_group(setup, self.library)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        setup = self.setup
        goes_to = torch.zeros(len(batch.x), setup.num_ranks, dtype=torch.bool, device=setup.device)
        goes_to.scatter_(1, batch.topk_idx // setup.experts_per_rank, True)
        counts = goes_to.sum(dim=0)
        incoming = torch.empty_like(counts)
        dist.all_to_all_single(incoming, counts, group=self._group)
        handle = _Handle(goes_to.T.nonzero()[:, 1], counts.tolist(), incoming.tolist())
        rows = pack_rows(batch).index_select(0, handle.tokens)
        arrived = self._all_to_all(rows, handle.sent, handle.received)
        return lambda: unpack_rows(arrived(), setup, handle)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        handle: _Handle = received.handle
        arrived = self._all_to_all(_bytes(rows), handle.received, handle.sent)

        def add_up() -> torch.Tensor:
            total = torch.zeros(batch.x.shape, dtype=torch.float32, device=self.setup.device)
            total.index_add_(0, handle.tokens, _typed(arrived(), torch.bfloat16).float())
            return total.bfloat16()

        return add_up

    def _all_to_all(
        self, rows: torch.Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], torch.Tensor]:
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        work = dist.all_to_all_single(arrived, rows, received, sent, self._group, async_op=True)

        def wait() -> torch.Tensor:
            work.wait()
            return arrived

        return wait


class GlooDirect(_Direct):
    library = "gloo"
    needs_gpu = False


class NcclDirect(_Direct):
    library = "nccl"

    def versions(self) -> Mapping[str, str]:
        return nccl_versions()
