"""A vLLM plugin that counts each rank's calls to its peers, and fires faults just before them.

The agent copies this one file onto the server's PYTHONPATH, so it imports nothing of epstress.
Each process shares a small file of 64-bit slots with the agent. A hook costs a few reads and
writes of that memory. Calls inside a replayed CUDA graph pass no hook.
"""

import contextlib
import functools
import importlib
import inspect
import json
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "EPSTRESS_PLUGIN_FOLDER"
REFUSAL_NAME = "refused"
PHASES = ("sync", "dispatch", "combine", "dummy_batch")
ACTIONS = ("none", "wait", "skip", "corrupt")
MAX_ORDERS = 16
# The audit keeps the first rows of the first calls that are too large to be dummy batches.
AUDITED_CALLS, FEWEST_AUDITED_ROWS, MOST_AUDITED_ROWS = 8, 16, 64
_LOOK_S = 0.01

_MOE = "vllm.model_executor.layers.fused_moe.modular_kernel"
# vLLM has two model runners, each with its own vote on the step's batch sizes. A vote is
# [fields, DP ranks], and the number here is the field that has each rank's tokens.
_VOTES = (
    ("vllm.v1.worker.dp_utils", "_run_ar", 1),
    ("vllm.v1.worker.gpu.dp_utils", "sync_cudagraph_and_dp_padding", 0),
)


class Slot(IntEnum):
    # How often the rank has entered each of `PHASES`.
    SYNC = 0
    DISPATCH = 1
    COMBINE = 2
    DUMMY_BATCH = 3
    LAYERS_BEGUN = 4
    LAYERS_ENDED = 5
    # One more than the index of the phase in which it waits for its peers, or 0.
    INSIDE = 6
    # The agent writes these two: how many more calls to audit, and how many orders to look at.
    AUDITS_LEFT = 7
    ORDERS = 8


class Order(IntEnum):
    """The slots of one fault. The agent writes the first three, and the rank the last two."""

    ACTION = 0
    PHASE = 1
    DURATION_NS = 2
    FIRED_NS = 3
    OVER = 4


def open_slots(path: Path) -> memoryview:
    size = 8 * (len(Slot) + MAX_ORDERS * len(Order))
    with path.open("a+b") as file:
        file.truncate(size)
        return memoryview(mmap.mmap(file.fileno(), size)).cast("q")


def order_slots(slots: memoryview, index: int) -> memoryview:
    start = len(Slot) + index * len(Order)
    return slots[start : start + len(Order)]


def register() -> None:
    """vLLM calls this in each of its processes."""
    if FOLDER_VARIABLE not in os.environ:
        return
    try:
        _install()
    except (ImportError, AttributeError) as error:
        version = importlib.import_module("vllm").__version__
        reason = f"epstress's plugin does not fit vLLM {version}: {error}"
        Path(os.environ[FOLDER_VARIABLE], REFUSAL_NAME).write_text(reason)
        raise RuntimeError(reason) from error


class _Layer(threading.local):
    """What a layer's dispatch leaves for its combine. Overlapped batches have a thread each."""

    is_skipped = False
    received: dict[str, Any] | None = None


_layer = _Layer()
_dummy_is_corrupt = threading.Event()


def _install() -> None:
    moe = importlib.import_module(_MOE).FusedMoEKernelModularImpl
    worker = importlib.import_module("vllm.v1.worker.gpu_worker").Worker
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (moe, "apply", _moe_layer),
        (moe, "_prepare", _dispatch),
        (moe, "_finalize", _combine),
        (worker, "execute_dummy_batch", _dummy_batch),
    ]
    votes = []
    for module, name, field in _VOTES:
        with contextlib.suppress(ImportError):
            votes.append((importlib.import_module(module), name, functools.partial(_sync, field)))
    if not votes:
        raise AttributeError("it has no DP sync that the plugin knows")
    for owner, name, hook in hooks + votes:
        original = getattr(owner, name)
        if getattr(original, "epstress_hook", None):
            continue
        # A hook names the leading arguments that it reads or alters.
        expected = list(inspect.signature(hook).parameters)[1:-2]
        if list(inspect.signature(original).parameters)[: len(expected)] != expected:
            raise AttributeError(f"{name} does not begin with the arguments {expected}")
        setattr(owner, name, _hooked(original, hook))


def _hooked(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = importlib.import_module("torch").compiler.is_compiling

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_compiling() else hook(original, *args, **kwargs)

    vars(call)["epstress_hook"] = hook
    return call


@functools.cache
def _slots_of(pid: int) -> memoryview:
    return open_slots(Path(os.environ[FOLDER_VARIABLE], f"{pid}.slots"))


def _slots() -> memoryview:
    """A forked worker must not write into its parent's."""
    return _slots_of(os.getpid())


def _fire(phase: str) -> str | None:
    """Act on the orders for this phase. Returns "skip" or "corrupt" if the call must do that."""
    slots, todo = _slots(), None
    for index in range(slots[Slot.ORDERS]):
        order = order_slots(slots, index)
        action = ACTIONS[order[Order.ACTION]]
        if action == "none" or order[Order.OVER] or PHASES[order[Order.PHASE]] != phase:
            continue
        order[Order.FIRED_NS] = order[Order.FIRED_NS] or time.monotonic_ns()
        while action == "wait" and _is_in_force(order):
            time.sleep(_LOOK_S)
        if action != "wait" and _is_in_force(order):
            todo = action
        order[Order.OVER] = int(action == "skip" or not _is_in_force(order))
    return todo


def _is_in_force(order: memoryview) -> bool:
    elapsed_ns = time.monotonic_ns() - order[Order.FIRED_NS]
    return bool(order[Order.ACTION]) and not 0 < order[Order.DURATION_NS] < elapsed_ns


@contextlib.contextmanager
def _marked(phase: Slot) -> Iterator[None]:
    slots = _slots()
    slots[phase] += 1
    slots[Slot.INSIDE] = phase + 1
    # After an exception, the rank is left inside the call in which it failed.
    yield
    slots[Slot.INSIDE] = 0


def _dummy_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    todo = _fire("dummy_batch")
    if todo == "skip":
        return None
    _slots()[Slot.DUMMY_BATCH] += 1
    if todo == "corrupt":
        _dummy_is_corrupt.set()
    try:
        return original(*args, **kwargs)
    finally:
        _dummy_is_corrupt.clear()


def _sync(field: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    todo = _fire("sync")
    marker = contextlib.nullcontext() if todo == "skip" else _marked(Slot.SYNC)
    with marker, _vote_changed(todo, field) if todo else contextlib.nullcontext():
        return original(*args, **kwargs)


@contextlib.contextmanager
def _vote_changed(todo: str, field: int) -> Iterator[None]:
    distributed: Any = importlib.import_module("torch.distributed")
    all_reduce = distributed.all_reduce

    def vote(votes: Any, group: Any) -> None:
        own = distributed.get_rank(group)
        if todo == "skip":
            votes[:] = votes[:, own, None].clone()
        else:
            # A wrong count that every rank sees would only be padding.
            all_reduce(votes, group=group)
            votes[field, own] += 1

    distributed.all_reduce = vote
    try:
        yield
    finally:
        distributed.all_reduce = all_reduce


def _moe_layer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _slots()[Slot.LAYERS_BEGUN] += 1
    result = original(*args, **kwargs)
    _slots()[Slot.LAYERS_ENDED] += 1
    return result


def _dispatch(
    original: Callable[..., Any],
    self: Any,
    hidden_states: Any,
    topk_weights: Any,
    topk_ids: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    todo = _fire("dispatch")
    _layer.is_skipped, _layer.received = todo == "skip", None
    if _layer.is_skipped:
        return hidden_states, None, None, topk_ids, topk_weights
    if todo == "corrupt":
        hidden_states = hidden_states.neg()
    with _marked(Slot.DISPATCH):
        result = original(self, hidden_states, topk_weights, topk_ids, *args, **kwargs)
    rows, choices = result[0], result[3]
    is_one_list = rows.dim() == 2 and len(rows) == len(choices) >= FEWEST_AUDITED_ROWS
    if _slots()[Slot.AUDITS_LEFT] > 0 and is_one_list:
        chosen = choices[:MOST_AUDITED_ROWS].tolist()
        _layer.received = {"received": _fingerprints(rows), "experts": chosen}
    return result


def _combine(
    original: Callable[..., Any], self: Any, output: Any, fused_out: Any, *args: Any, **kwargs: Any
) -> Any:
    todo = "skip" if _layer.is_skipped else _fire("combine")
    if todo == "skip":
        return output.zero_()
    if todo == "corrupt" or _dummy_is_corrupt.is_set():
        fused_out.neg_()
    if _layer.received is not None:
        _slots()[Slot.AUDITS_LEFT] -= 1
        call = {**_layer.received, "returned": _fingerprints(fused_out)}
        with Path(os.environ[FOLDER_VARIABLE], f"{os.getpid()}.audit").open("a") as file:
            file.write(json.dumps(call) + "\n")
    with _marked(Slot.COMBINE):
        return original(self, output, fused_out, *args, **kwargs)


def _fingerprints(rows: Any) -> list[list[float]]:
    """Each row as eight sums, which keep the distances between rows roughly in proportion."""
    torch = importlib.import_module("torch")
    rows = rows[:MOST_AUDITED_ROWS].flatten(1).float().cpu().nan_to_num(1e9, 1e9, -1e9)
    seeded = torch.Generator().manual_seed(0)
    weights = torch.randn(rows.shape[1], 8, generator=seeded, dtype=rows.dtype, device="cpu")
    return list((rows @ weights).tolist())
