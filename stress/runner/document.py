"""Builds a run's result, and the row of `runs` that says the same."""

import dataclasses
import math
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from stress import __version__
from stress.analysis.evidence import Blame
from stress.analysis.transport import Carrier
from stress.analysis.verdict import RunFacts, judge
from stress.history.records import FORMAT, FailureRow, RunRow
from stress.history.results.run import (
    BlamedMachine,
    CheckCounts,
    DeadlineInForce,
    FaultStatus,
    HardwareFindings,
    PlacedNode,
    ReasonCode,
    RerunResult,
    RunCulprit,
    RunFailure,
    RunResult,
    RunSpeed,
    SoftNicTotals,
    SurvivalResult,
)
from stress.kinds import CulpritKind, FailureKind, Phase, Verdict
from stress.markers import position as at
from stress.runner.folder import UNFINISHED
from stress.runner.hardware import Hardware
from stress.runner.recorder import Recorder
from stress.scenario.schema import Scenario
from stress.scenario.topology import LinkKind, Require

_ALWAYS = ("kind", "step", "phase")
_NEVER = ("first", "time_s", "node")


@dataclass(kw_only=True)
class About:
    """What is known of a run apart from what its verdict rests on."""

    run_id: str
    path: str
    labels: dict[str, str]
    address: str | None
    warnings: list[str]
    started_at: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    ray_up_s: float | None = None
    # Pairs of nodes, and the sentences behind them and the stragglers.
    slow_links: list[list[int]] = field(default_factory=list)
    slow_evidence: list[str] = field(default_factory=list)
    # The ranks that their own requests made slow, each with its evidence.
    loaded: dict[int, str] = field(default_factory=dict)
    rerun: dict[str, Any] | None = None
    deadline: DeadlineInForce | None = None
    # The soft NIC's totals, and whom the evidence of a real cluster would have named.
    soft_nic: dict[str, Any] | None = None
    culprit_without_queues: Blame | None = None


def document(
    scenario: Scenario, about: About, record: Recorder, happened: RunFacts, hardware: Hardware
) -> dict[str, Any]:
    """The run's result as `verdict.json` holds it."""
    return _result(scenario, about, record, happened, hardware).as_json()


def _result(
    scenario: Scenario, about: About, record: Recorder, happened: RunFacts, hardware: Hardware
) -> RunResult:
    verdict, reason = judge(scenario, happened)
    placement = [PlacedNode(**node) for node in hardware.placement()]
    if happened.culprit is not None and verdict is not Verdict.INCONCLUSIVE:
        # A node's number need not be the one in its host's name, and people drain hosts.
        hosts = [node.host for node in placement]
        if len(set(hosts)) > 1 and happened.culprit.nodes:
            reason += f"; on {', '.join(hosts[node] for node in happened.culprit.nodes[:4])}"
    failure, gpus = happened.failure, record.gpus
    steps = min(status.steps for status in record.statuses)
    shared = record.shares_gpus
    speed = record.speed.figures(steps, shared)
    if failure is not None and (
        failure.kind == FailureKind.WRONG_RESULT or failure.source == "markers"
    ):
        # The ranks go on after these, but no step from there on is a good one.
        steps = min(steps, failure.step or 0)
    address = [] if about.address is None else ["--address", about.address]
    transport, culprit = happened.transport, happened.culprit
    first_step_s = record.speed.first_step_s
    return RunResult(
        format=FORMAT,
        run_id=about.run_id,
        path=about.path,
        name=scenario.name,
        reproduction=scenario.reproduction,
        verdict=verdict,
        reason=reason,
        reason_code=reason_code(scenario, happened),
        outcome=happened.outcome.value,
        backend=scenario.backend_info.name,
        transport=transport.name if transport else "none",
        transport_evidence=transport.evidence if isinstance(transport, Carrier) else None,
        nodes=scenario.topology.nodes,
        ranks=scenario.topology.ranks,
        hosts=happened.hosts or 0,
        gpus=len(set(gpus.values())) or happened.gpus or 0,
        shared_gpus=shared,
        steps_completed=steps,
        failure=None if failure is None else _failure(failure, culprit, record),
        culprit=None if culprit is None else _culprit(scenario, culprit, record),
        injected=happened.injected,
        consequences=_consequences(failure, record),
        wrong_data=_failure(happened.wrong_data, None, record) if happened.wrong_data else None,
        stragglers=sorted(happened.stragglers),
        slow_links=about.slow_links,
        slow_evidence=about.slow_evidence,
        loaded=sorted(about.loaded),
        load_evidence=list(about.loaded.values()),
        rerun=None if about.rerun is None else RerunResult(**about.rerun),
        survival=_survival(happened),
        soft_nic=_soft_nic(scenario, about, record),
        **{"server": happened.server.result} if happened.server else {},
        checks=CheckCounts(
            every=scenario.workload.check_every,
            batches=sum(status.checked_batches for status in record.statuses),
            rows=record.traffic.rows_checked,
        ),
        faults=[
            FaultStatus(kind=fault.kind, fired=index in happened.fired)
            for index, fault in enumerate(scenario.faults)
        ],
        stuck_faults=record.stuck_faults,
        deadline=about.deadline,
        speed=None if speed is None else RunSpeed(**speed),
        placement=placement,
        hardware=HardwareFindings(**hardware.findings()),
        warnings=about.warnings,
        seed=scenario.seed,
        labels=about.labels,
        started_at=about.started_at.isoformat(timespec="milliseconds"),
        ray_up_s=about.ray_up_s,
        first_step_s=first_step_s if math.isfinite(first_step_s) else None,
        duration_s=round(record.now_s(), 3),
        replay=shlex.join(["epstress", "run", about.path, *address]),
        epstress_version=__version__,
    )


def reason_code(scenario: Scenario, happened: RunFacts) -> ReasonCode | None:
    """A key of `require` decided the verdict if that key alone brings the same verdict about."""

    def judged(require: Require) -> tuple[Verdict, str]:
        return judge(scenario.model_copy(update={"require": require}), happened)

    actual = judge(scenario, happened)
    for key, value in scenario.require.model_dump(exclude_none=True).items():
        if judged(Require(**{key: value})) == actual != judged(Require()):
            return ReasonCode(f"require.{key}")
    is_unfinished = actual[0] is Verdict.INCONCLUSIVE and happened.cut_short == UNFINISHED
    return ReasonCode.UNFINISHED if is_unfinished else None


def run_row(result: dict[str, Any], about: About) -> RunRow:
    failure, culprit = result["failure"] or {}, result["culprit"] or {}
    same = {f.name: result[f.name] for f in dataclasses.fields(RunRow) if f.name in result}
    return RunRow(
        **{**same, "started_at": about.started_at},
        failure_kind=failure.get("kind"),
        culprit_kind=culprit.get("kind"),
        culprit_ranks=culprit.get("ranks", []),
        culprit_nodes=culprit.get("nodes", []),
    )


def _failure(row: FailureRow, culprit: Blame | None, record: Recorder) -> RunFailure:
    fields = {
        name: value
        for name, value in dataclasses.asdict(row).items()
        if name in _ALWAYS or (name not in _NEVER and value not in (None, []))
    }
    if call := _call_in_warm_up(row, culprit, record):
        fields["call"] = call.value
    return RunFailure(**fields, detected_after_s=round(record.detection_s(row), 3))


def _call_in_warm_up(row: FailureRow, culprit: Blame | None, record: Recorder) -> Phase | None:
    """The call that the failure's rank is still in. After wrong data, it has gone on."""
    if row.phase != Phase.WARMUP or row.kind == FailureKind.WRONG_RESULT:
        return None
    blamed = culprit.ranks if culprit is not None and culprit.kind is CulpritKind.RANK else ()
    ranks = [row.rank] if row.rank is not None else blamed or range(len(record.statuses))
    position = min(record.statuses[rank].position for rank in ranks)
    if at.stage_of(position) is not at.Stage.WARMUP:
        return None
    point = at.unpack(position)[3]
    is_inside = point is not at.Point.STAGE_ENTER and (point in at.EXITS or "AWAIT" in point.name)
    return point.phase if is_inside else None


def _culprit(scenario: Scenario, culprit: Blame, record: Recorder) -> RunCulprit:
    topology = scenario.topology
    # A link may come with the ranks at its ends, or only with its nodes.
    by_node = {
        node: [r for r in culprit.ranks if topology.node_of(r) == node] or topology.ranks_of(node)
        for node in culprit.nodes
    }
    machines = [
        BlamedMachine(
            node=node,
            host=record.facts[ranks[0]].get("host"),
            kubernetes_node=record.facts[ranks[0]].get("kubernetes_node"),
            gpu_uuids=_distinct(record.facts[rank].get("gpu_uuid") for rank in ranks),
            nics=_distinct(record.facts[rank].get("nic") for rank in ranks),
        )
        for node, ranks in by_node.items()
    ]
    extra: dict[str, Any] = {}
    if culprit.kind in (CulpritKind.UNKNOWN, CulpritKind.SOFTWARE):
        extra["suspects"] = list(culprit.suspects)
    elif culprit.kind is CulpritKind.LINK and by_node:
        ends = [rank for ranks in by_node.values() for rank in ranks]
        kinds = {topology.link_kind(ends[0], rank, record.domains) for rank in ends[1:]}
        if len(by_node) > 1:
            kinds.discard(LinkKind.NODE)
        extra["link_kinds"] = sorted(map(str, kinds))
    return RunCulprit(
        kind=culprit.kind.value,
        ranks=list(culprit.ranks),
        nodes=list(culprit.nodes),
        **extra,
        hosts=_distinct(machine.host for machine in machines),
        kubernetes_nodes=_distinct(machine.kubernetes_node for machine in machines),
        gpu_uuids=_distinct(uuid for machine in machines for uuid in machine.gpu_uuids),
        nics=_distinct(nic for machine in machines for nic in machine.nics),
        machines=machines,
        evidence=list(culprit.evidence),
    )


def _soft_nic(scenario: Scenario, about: About, record: Recorder) -> SoftNicTotals | None:
    if about.soft_nic is None:
        return None
    culprit = about.culprit_without_queues
    return SoftNicTotals(
        **about.soft_nic,
        culprit_without_queues=_culprit(scenario, culprit, record) if culprit else None,
    )


def _distinct(values: Iterable[str | None]) -> list[str]:
    return sorted(set(filter(None, values)))


def _consequences(first: FailureRow | None, record: Recorder) -> list[str]:
    kinds = (str(row.kind) for row in record.observations if first is not None and row is not first)
    return list(dict.fromkeys(kinds))


def _survival(happened: RunFacts) -> SurvivalResult | None:
    if happened.lost is None:
        return None
    survivors = [status for status in happened.statuses if status.rank not in happened.lost]
    return SurvivalResult(
        lost=list(happened.lost),
        masked=sorted({rank for status in survivors for rank in status.masked}),
        steps_completed=min((status.steps for status in survivors), default=0),
        problem=happened.survival_problem,
    )
