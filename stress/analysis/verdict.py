"""Holds what happened against what the scenario requires and expects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stress.analysis.coverage import load_left_out
from stress.analysis.evidence import Blame
from stress.analysis.wording import counted, numbered
from stress.history.records import FailureRow
from stress.history.results.server import ServerResult
from stress.kinds import CulpritKind, Outcome, Verdict
from stress.markers.status import RankStatus
from stress.scenario.schema import ExpectedCulprit, Scenario


@dataclass(frozen=True, kw_only=True)
class Transport:
    name: str
    # False if it is only what the set-up implies.
    proved: bool = False


@dataclass(frozen=True)
class ServerFacts:
    result: ServerResult
    # Why a run in which nothing failed still cannot pass.
    doubts: tuple[str, ...] = ()
    # The keys of `expect.server` that its failure went beyond.
    unmet: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    outcome: Outcome
    # Why the run did not start, or was cut short.
    cut_short: str | None = None
    failure: FailureRow | None = None
    culprit: Blame | None = None
    wrong_data: FailureRow | None = None
    # The operation that faulted when there was a sync after each.
    operation: str | None = None
    stragglers: tuple[int, ...] = ()
    # In shrink mode: the ranks that the others were to go on without, and what went wrong then.
    lost: tuple[int, ...] | None = None
    survival_problem: str | None = None
    fired: frozenset[int] = frozenset()
    # Whether one of those faults can have caused the failure.
    injected: bool = False
    statuses: tuple[RankStatus, ...] = ()
    # None: not known.
    rows_checked: int | None = None
    hosts: int | None = None
    gpus: int | None = None
    transport: Transport | None = None
    server: ServerFacts | None = None


def judge(scenario: Scenario, happened: RunFacts) -> tuple[Verdict, str]:
    """By the first rule that applies."""
    differences = list(_differences(scenario, happened))
    failure = happened.failure
    if failure is not None and failure.kind in (scenario.hunt or ()):
        how = "injected" if happened.injected else "reproduced"
        return Verdict.FAIL, f"{how} after {_dispatches(scenario, happened)}: {_named(happened)}"
    if failure is not None and (differences or not scenario.expect.a_failure):
        expected = f" (expected {'; '.join(differences)})" if scenario.expect.a_failure else ""
        return Verdict.FAIL, f"unexpected {_named(happened)}{expected}"
    if happened.wrong_data is not None:
        said = happened.wrong_data.message
        return Verdict.FAIL, f"beside the expected {_named(happened)}, wrong data: {said}"
    if happened.survival_problem:
        return Verdict.FAIL, happened.survival_problem
    if happened.server is not None and happened.server.unmet:
        when = "while it served" if failure is None else f"after {_named(happened)}"
        return Verdict.FAIL, f"{when}: expect.server.{happened.server.unmet[0]}"
    for key, required, seen in _requirements(scenario, happened):
        if seen is not None and not (seen == required if key == "transport" else seen >= required):
            return Verdict.FAIL, f"require.{key} is {required}, and the run had {seen}"
    for doubt in _doubts(scenario, happened):
        return Verdict.INCONCLUSIVE, doubt
    if differences:
        return Verdict.FAIL, f"the run was clean, and expected {'; '.join(differences)}"
    if failure is not None:
        return Verdict.PASS, f"as expected: {_named(happened)}"
    if happened.server is not None:
        canaries = happened.server.result.canaries
        checks = f"{canaries.checked if canaries else 0:,} canary answers were right"
        return Verdict.PASS, f"{_dispatches(scenario, happened)} ended well, and {checks}"
    if any(fault.flips_a_checked_bit for fault in scenario.faults):
        return Verdict.FAIL, "a bit was flipped, and no check noticed"
    every = scenario.workload.check_every
    checks = "every row checked" if every == 1 else f"only 1 step in {every} checked"
    if happened.rows_checked == 0:
        checks = "with no row to check"
    if switches := happened.statuses[0].map_switches:
        checks += f", across {counted(switches, 'rebalance')}"
    if scenario.hunt:
        return Verdict.PASS, f"not reproduced in {_dispatches(scenario, happened)}, {checks}"
    return Verdict.PASS, f"{counted(happened.statuses[0].steps, 'clean step')}, {checks}"


def batches_due(scenario: Scenario, steps: int) -> int:
    """How many batches a rank must have checked after this many steps."""
    workload = scenario.workload
    return -(-steps // workload.check_every) * scenario.model.layers * workload.microbatches


def _dispatches(scenario: Scenario, happened: RunFacts) -> str:
    """Those of the steps that every rank completed, or a server's requests."""
    if happened.server is not None:
        return counted(sum(happened.server.result.requests.values()), "request")
    steps = min(status.steps for status in happened.statuses)
    count = steps * scenario.model.layers * scenario.workload.microbatches
    return f"{count:,} dispatch{'' if count == 1 else 'es'}"


def _named(happened: RunFacts) -> str:
    assert happened.failure is not None and happened.culprit is not None
    return f"{happened.failure.kind}, culprit {name_of(happened.culprit)}"


def name_of(culprit: Blame) -> str:
    if culprit.kind is CulpritKind.RANK:
        return numbered("rank", culprit.ranks)
    if culprit.kind is CulpritKind.LINK:
        return f"the link between {numbered('node', culprit.nodes)}"
    return (
        numbered("node", culprit.nodes) if culprit.kind is CulpritKind.NODE else culprit.kind.value
    )


def _requirements(scenario: Scenario, happened: RunFacts) -> Iterator[tuple[str, Any, Any]]:
    """The key, what is required, and what was seen or None."""
    transport = happened.transport
    seen = {
        "hosts": happened.hosts,
        "gpus": happened.gpus,
        "transport": transport.name if transport and transport.proved else None,
    }
    for key, required in scenario.require.model_dump(exclude_none=True).items():
        yield key, required, seen[key]


def _doubts(scenario: Scenario, happened: RunFacts) -> Iterator[str]:
    if happened.cut_short is not None:
        yield happened.cut_short
    for index, fault in enumerate(scenario.faults):
        if index not in happened.fired:
            when = f"step {fault.step}" if fault.at is None else f"{fault.at:g} s"
            yield f"faults[{index}] ({fault.kind} at {when}) never fired"
    if happened.server is not None:
        yield from happened.server.doubts if happened.failure is None else ()
    elif happened.failure is None:
        steps = scenario.workload.steps or max((s.steps for s in happened.statuses), default=0)
        for status in happened.statuses:
            due = batches_due(scenario, steps)
            if status.checked_batches != due or not status.done or not steps:
                yield f"rank {status.rank} checked {status.checked_batches} of {due} batches"
        if left_out := load_left_out(scenario, steps):
            yield left_out
        workload = scenario.workload
        if workload.rebalance and not all(status.map_switches for status in happened.statuses):
            yield "the run ended before the experts were rebalanced: give it more time"
        elif workload.rebalance and not any(s.experts_received for s in happened.statuses):
            yield "no rebalance moved an expert to another rank: give it more ranks, or more load"
        if workload.idle and steps <= workload.idle.starts[0]:
            yield "the run ended before its first idle gap: give it more time"
    else:
        for status in happened.statuses:
            due = batches_due(scenario, status.steps)
            # A rank that left out a call has nothing to check for it.
            if status.checked_batches < due and status.gap is None:
                yield f"rank {status.rank} checked {status.checked_batches} of {due} batches"
        if scenario.expect.stragglers is not None:
            yield "stragglers are not looked for in a run that failed"
    for key, _, seen in _requirements(scenario, happened):
        if seen is None:
            yield f"require.{key} could not be proved"


def _differences(scenario: Scenario, happened: RunFacts) -> Iterator[str]:
    """What was expected and did not happen."""
    expect, failure = scenario.expect, happened.failure
    for key, field in (("failure", "kind"), ("step", "step"), ("phase", "phase")):
        wanted = getattr(expect, key)
        if wanted is not None and wanted != getattr(failure, field, None):
            yield f"{key} {wanted}"
    # A run that was cut short before its rerun ended has yet to say.
    undecided = happened.operation is None and happened.cut_short is not None
    if expect.operation not in (None, happened.operation) and not undecided:
        yield f"operation {expect.operation}"
    if expect.culprit is not None and not _matches(expect.culprit, happened.culprit):
        wanted = expect.culprit.model_dump(exclude_none=True).items()
        yield f"culprit {', '.join(f'{key} {value}' for key, value in wanted)}"
    if expect.stragglers is not None and set(expect.stragglers) != set(happened.stragglers):
        yield f"stragglers {expect.stragglers}"


def _matches(expected: ExpectedCulprit, culprit: Blame | None) -> bool:
    if culprit is None:
        return False
    ranks, nodes, kind = set(culprit.ranks), set(culprit.nodes), culprit.kind
    if kind is CulpritKind.SOFTWARE and expected.kind is CulpritKind.UNKNOWN:
        # Such a failure had an unknown culprit before this one could be named.
        kind = CulpritKind.UNKNOWN
    # Beside a rank, `node` says where that rank is. Alone, it expects the whole node.
    names_ranks = expected.rank is not None or expected.ranks is not None
    implied = CulpritKind.RANK if names_ranks else CulpritKind.NODE
    if expected.link is not None:
        implied = CulpritKind.LINK
    elif not names_ranks and expected.node is None:
        implied = kind
    return (
        kind is (expected.kind or implied)
        and (expected.rank is None or ranks == {expected.rank})
        and (expected.ranks is None or ranks == set(expected.ranks))
        and (expected.node is None or nodes == {expected.node})
        and (expected.nodes is None or nodes == set(expected.nodes))
        and (expected.link is None or nodes == set(expected.link))
    )
