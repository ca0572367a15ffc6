"""Walks the plan of a scenario with requests, and says at which step it first crosses a limit."""

from collections.abc import Iterator
from dataclasses import dataclass

from stress.backends.violation import Violation
from stress.scenario.schema import Scenario
from stress.scenario.workload import MAX_STEPS
from stress.traffic.plan import Plan, Step

INT32_LIMIT = 2**31
TMA_STRIDE_LIMIT_BYTES = 2**40
_ELEMENT_BYTES = 2
# In requests that are scheduled, which take about half a second.
_WALK_BUDGET = 2_000_000
_COST_OF_A_GROUP = 50


@dataclass(frozen=True)
class Walk:
    steps: int
    # Whether the run has steps beyond those.
    partial: bool
    arrived: int
    finished: int
    turned_away: int
    violations: tuple[Violation, ...]

    def __str__(self) -> str:
        walked = f"{'the first ' if self.partial else ''}{self.steps:,} steps of the plan"
        away = f", {self.turned_away:,} turned away" if self.turned_away else ""
        return f"{walked}: requests {self.arrived:,} arrived, {self.finished:,} finished{away}"


def walk(scenario: Scenario, gpu_bytes: int) -> Walk:
    plan, last = Plan(scenario), scenario.workload.steps or MAX_STEPS
    first: dict[tuple[str, str], Violation] = {}
    # The largest chunk of keys whose stride TMA refuses, and the first step that has it.
    worst = (0, 0)
    steps = spent = 0
    while steps < last and spent + 10 * plan.arrived < _WALK_BUDGET:
        step = next(plan)
        chunk = _largest_kv_chunk(scenario, step)
        for violation in _crossed(scenario, plan, step, chunk, gpu_bytes):
            first.setdefault((violation.limit, violation.field), violation)
        if chunk > worst[0] and _stride_bytes(scenario, chunk) >= TMA_STRIDE_LIMIT_BYTES:
            worst = (chunk, step.index)
        spent += sum(_COST_OF_A_GROUP + batch.requests for batch in step.batches)
        steps += 1
    found = [*first.values(), *_tma(scenario, *worst), *_too_long(scenario, plan)]
    return Walk(steps, steps < last, plan.arrived, plan.finished, plan.turned_away, tuple(found))


def wrapped_stride_bytes(elements: int) -> int:
    """An element count that is kept as an int32, widened to 64 bits and scaled by way of bits."""
    as_int32 = (elements + INT32_LIMIT) % 2**32 - INT32_LIMIT
    return as_int32 * 8 * _ELEMENT_BYTES % 2**64 // 8


def kv_bytes_per_token(scenario: Scenario) -> int:
    """On one rank, in BF16. Every rank of a group keeps the whole MLA latent."""
    model = scenario.model
    gqa = 2 * scenario.local_kv_heads * model.head_dim
    width = model.kv_rank + model.rope_dim if model.attention == "mla" else gqa
    return _ELEMENT_BYTES * width * model.layers


def _key_width(scenario: Scenario) -> int:
    return scenario.local_heads * scenario.model.qk_dim


def _stride_bytes(scenario: Scenario, chunk: int) -> int:
    return wrapped_stride_bytes(chunk * _key_width(scenario))


def _largest_kv_chunk(scenario: Scenario, step: Step) -> int:
    """The most cached tokens that a group expands to per-head keys at once. Only MLA does."""
    if scenario.model.attention != "mla" or not step.prefill:
        return 0
    kv_chunk = scenario.scheduler.kv_chunk
    return max(
        sum(min(cached, batch.kv_chunk_each(kv_chunk)) for cached, _ in batch.prefills)
        for batch in step.batches
    )


def _crossed(
    scenario: Scenario, plan: Plan, step: Step, chunk: int, gpu_bytes: int
) -> Iterator[Violation]:
    at, scheduler = step.index, "workload.scheduler"
    yield from _int32_counts(scenario, plan, step, chunk)
    if scenario.scheduler.dummy_requests == "padded":
        rules = (plan.broken_rule(step, group) for group in range(len(step.batches)))
        if broken := next(filter(None, rules), None):
            field, limit = f"{scheduler}.dummy_requests", scenario.scheduler.max_num_seqs
            yield Violation(
                "dummy_batch", field, f"at step {at}, {broken}", "use unpadded", at, limit
            )
    if scenario.backend_info.enforces_capacity(step.prefill):
        tokens, capacity = max(plan.rank_tokens(step)), scenario.capacity
        if tokens > capacity:
            message = f"at step {at}, {tokens:,} tokens do not fit a buffer made for {capacity:,}"
            fix = f"raise it, or lower the limits of {scheduler}"
            yield Violation("capacity", "workload.max_tokens_per_rank", message, fix, at, capacity)
    held = max(batch.kv_tokens for batch in step.batches)
    if held > (room := gpu_bytes // kv_bytes_per_token(scenario)):
        message = (
            f"at step {at}, an engine's rank would hold {held:,} KV tokens, and a GPU of "
            f"{gpu_bytes / 2**30:.1f} GiB has room for {room:,} even with no weights"
        )
        yield Violation("kv_memory", f"{scheduler}.kv_tokens", message, "lower it", at, room)


def _int32_counts(scenario: Scenario, plan: Plan, step: Step, chunk: int) -> Iterator[Violation]:
    model, most = scenario.model, max(step.padded)
    per_head = f"{scenario.local_heads} heads x {model.qk_dim}"
    gathered = sum(plan.rank_tokens(step)) if scenario.route == "allgather" else 0
    keys = ("workload.scheduler.kv_chunk", "a chunk of expanded keys", "KV tokens")
    queries = ("workload.scheduler.prefill_chunk", "a batch's queries", "tokens")
    for (field, tensor, unit), tokens, width, factors in (
        (keys, chunk, _key_width(scenario), per_head),
        (queries, most, _key_width(scenario), per_head),
        (("route", "the gathered batch", "tokens"), gathered, model.hidden, str(model.hidden)),
    ):
        if tokens * width >= INT32_LIMIT:
            threshold = -(-INT32_LIMIT // width)
            message = (
                f"the element count of {tensor} overflows int32 from {threshold:,} {unit} on "
                f"(x {factors}), and step {step.index} has {tokens:,}"
            )
            fix = f"stay below {threshold:,} {unit}"
            yield Violation("int32_elements", field, message, fix, step.index, threshold)


def _tma(scenario: Scenario, chunk: int, step: int) -> Iterator[Violation]:
    if chunk:
        threshold = -(-INT32_LIMIT // _key_width(scenario))
        yield Violation(
            "tma_stride",
            "workload.scheduler.kv_chunk",
            f"at step {step}, the wrapped count of {chunk:,} KV tokens gives the stride "
            f"{_stride_bytes(scenario, chunk)}, and a TMA descriptor takes less than 2^40 bytes",
            f"stay below {threshold:,} KV tokens, or use FlashInfer 0.6.0 or later",
            step,
            threshold,
        )


def _too_long(scenario: Scenario, plan: Plan) -> Iterator[Violation]:
    if plan.too_long is not None:
        (step, request), budget = plan.too_long, scenario.scheduler.kv_tokens
        needed = request.prompt + request.output
        message = f"at step {step}, a request of {needed:,} tokens is over the budget of {budget:,}"
        field = "workload.scheduler.kv_tokens"
        yield Violation("kv_budget", field, f"{message} and never runs", "raise it", step, budget)
