"""`soak`: runs a campaign's trials, one after another on the same agents, until its time is up."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from stress.analysis.signature import Signature
from stress.analysis.trials import versions_of
from stress.campaign.folder import TRIALS
from stress.campaign.series import CutShort, Session
from stress.campaign.soak.judge import problems_of, stands_if_cut_short
from stress.campaign.soak.ledger import LOST_NODE, Entry, Problem, Sample, TrialOutcome
from stress.campaign.soak.long_life import LongLife
from stress.campaign.soak.plan import SoakPlan
from stress.campaign.soak.recorder import SoakRecorder
from stress.campaign.soak.resource_monitor import ResourceMonitor
from stress.campaign.soak.space import PlannedTrial
from stress.campaign.soak.totals import DRAWN, LONG_LIFE, REFERENCE
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.results.base import WhatRan
from stress.history.results.run import ReasonCode, RunResult
from stress.history.results.soak import BaselineResult, SoakResult
from stress.history.store import Taken
from stress.kinds import CulpritKind, Outcome, Verdict
from stress.runner.fault_scheduler import refuse_faults
from stress.runner.folder import UNFINISHED
from stress.runner.interrupt import Interrupted
from stress.runner.run import run_scenario

_RETRY_S = 0.5


def soak(plan: SoakPlan, session: Session) -> SoakResult:
    """Run a new soak, or resume one."""
    for example in plan.loaded.examples:
        refuse_faults(example.scenario, session.options.allow_commands, session.cluster.embedded)
    return _Soak(plan, session).run()


class _Soak:
    def __init__(self, plan: SoakPlan, session: Session) -> None:
        options, cluster, interrupt = session.options, session.cluster, session.interrupt
        self._plan, self._cluster, self._interrupt, self._say = (
            plan,
            cluster,
            interrupt,
            session.say,
        )
        self._soak = plan.loaded.space.soak
        address = None if cluster.embedded else cluster.address
        self._record = record = SoakRecorder(plan, options, address)
        self._tally = record.tally
        self._trials = record.folder.child(TRIALS)
        self._options = replace(options, out=self._trials.as_out, keeps_server=True)
        self._monitor = ResourceMonitor(self._soak, cluster, interrupt, record.ledger.driver)
        # Whether a trial has started under this driver.
        self._has_run = False
        # For the next trial that is counted.
        self._warnings: list[str] = []

    def run(self) -> SoakResult:
        record = self._record
        for warning in record.warnings:
            self._say(f"warning: {warning}")
        if record.is_resumed:
            self._say(f"resuming after {self._tally.trials:,} trials and {record.elapsed_s:,.0f} s")
        elif self._plan.resume:
            self._say(f"{record.folder.location} has no soak to resume, so one begins")
        cut_short = None
        try:
            self._recover()
            if self._soak.long_life and self._tally.long_life is None:
                self._try_while(1 - self._soak.long_life)
                self._try(self._long_life())
            self._try_while(1.0)
            self._compare()
        except Interrupted:
            cut_short = self._interrupt.reason
        except CutShort as error:
            cut_short = str(error)
        return self._finish(cut_short)

    def _try_while(self, share: float) -> None:
        """Run short trials until this share of the time is up.

        The first is always run, and so is one after a lethal fault, to show recovery.
        """
        tally = self._tally
        while not tally.trials or tally.follows_lethal or self._is_within(share):
            self._try(tally.next_trial())

    def _is_within(self, share: float) -> bool:
        record = self._record
        in_time = record.budget_s is None or record.elapsed_s < share * record.budget_s
        return in_time and not self._has_enough_trials()

    def _has_enough_trials(self) -> bool:
        short, most = self._tally.trials - bool(self._tally.long_life), self._record.max_trials
        return most is not None and short >= most

    def _long_life(self) -> LongLife:
        """If `--trials` has ended the short trials, it is a share of the time that they took."""
        record = self._record
        soak_s = record.budget_s or record.elapsed_s
        if self._has_enough_trials():
            soak_s = min(soak_s, record.elapsed_s)
        return LongLife.of(self._plan.loaded.space, soak_s)

    def _recover(self) -> None:
        """A driver that was killed may have left a trial that it had not yet counted."""
        folders = self._trials.children() if self._record.is_resumed else []
        while folders:
            run_id = self._record.trial_id()
            left = [one for one in folders if f"{one.name}.".startswith(f"{run_id}.")]
            verdicts = {one.name: self._stored_verdict(one) for one in left}
            standing = [
                verdict
                for verdict in verdicts.values()
                if verdict and stands_if_cut_short(self._trial_of(verdict).scenario, verdict)
            ]
            if not standing:
                self._warnings += [
                    f"its attempt {name} has no end, and what that saw last is not known"
                    for name, verdict in verdicts.items()
                    if verdict is not None and verdict.reason_code == ReasonCode.UNFINISHED
                ]
                return
            trial = self._trial_of(standing[0])
            self._count(trial, standing[0], self._problems(trial, standing[0]), [])

    def _trial_of(self, attempt: RunResult) -> PlannedTrial:
        """What an attempt at the next trial ran."""
        is_long = attempt.labels.get("role") == LONG_LIFE
        return self._long_life() if is_long else self._tally.next_trial()

    def _stored_verdict(self, attempt: Folder) -> RunResult | None:
        """None for a pass that has a damaged part. A failure counts whatever else is lost."""
        verdict = attempt.result(RunResult)
        # A part that ends well may still be damaged within, and this is the one that is counted.
        attempt.table("ranks")
        damage = attempt.check_parts()
        if damage and verdict.verdict == Verdict.PASS:
            self._warnings.append(f"its attempt {attempt.name} was run again: {damage[0]}")
            return None
        return verdict

    def _try(self, trial: PlannedTrial) -> None:
        result = self._run(trial)
        if self._interrupt.reason and not stands_if_cut_short(trial.scenario, result):
            raise Interrupted
        problems, samples = self._problems(trial, result), []
        try:
            self._interrupt.check()
            seen = self._monitor.after(trial.scenario, result, lambda: self._gpus(result))
            problems = _without_echoes(problems, seen, result) + seen
        except Interrupted:
            if stands_if_cut_short(trial.scenario, result):
                self._count(trial, result, problems, [])
            raise
        started = result.outcome != Outcome.NOT_STARTED
        is_explained = any(problem.kind == LOST_NODE for problem in problems)
        if not started and not is_explained and self._should_have_started(trial):
            message = f"it did not start, though trials like it had: {result.reason}"
            problems.append(Problem.of(Signature("not_recovered"), message))
        if started and trial.cell is None:
            samples = self._monitor.samples(result)
        self._has_run |= started
        if started or problems or trial.cell is not None:
            self._count(trial, result, problems, samples)
        if not started and trial.cell is None and not is_explained:
            raise CutShort(result.reason)

    def _run(self, trial: PlannedTrial) -> RunResult:
        """Run the trial. An earlier attempt at it keeps its folder, so this takes a new name."""
        record, end_s = self._record, time.monotonic() + self._plan.store_away_s
        labels = {**record.labels, "soak": record.run_id, "role": _role(trial)}
        attempt = 1
        while True:
            self._interrupt.check()
            options = replace(self._options, run_id=record.trial_id(attempt), labels=labels)
            self._monitor.begin()
            try:
                record.make_room()
                document = run_scenario(
                    trial.scenario, options, self._cluster, self._interrupt, self._monitor.during
                )
                return RunResult.model_validate(document)
            except Taken:
                attempt += 1
            except BadInput as error:
                if time.monotonic() > end_s:
                    raise CutShort(str(error)) from None
                time.sleep(_RETRY_S)

    def _should_have_started(self, trial: PlannedTrial) -> bool:
        """False if the trial is the first to ask for something, which the image may lack."""
        last = self._tally.last
        if not self._has_run or (last and last.lost_a_node):
            return False
        if trial.cell is None:
            return True
        known = all(self._tally.covered.values[value] for value in trial.cell.items())
        return known and self._tally.follows_lethal

    def _problems(self, trial: PlannedTrial, result: RunResult) -> list[Problem]:
        return problems_of(trial.scenario, result, self._soak.grace)

    def _gpus(self, result: RunResult) -> set[str]:
        return {row["gpu_uuid"] for row in self._rows(result, "ranks", ["gpu_uuid"])} - {None}

    def _versions(self, result: RunResult) -> dict[str, str]:
        return versions_of(result.epstress_version, self._rows(result, "ranks", ["versions"]))

    def _rows(
        self, result: RunResult, table: str, columns: list[str] | None = None
    ) -> list[dict[str, Any]]:
        # If the store is away, the trial's own verdict says so.
        with contextlib.suppress(BadInput):
            return list(self._trials.child(result.run_id).table(table, columns).to_pylist())
        return []

    def _count(
        self, trial: PlannedTrial, result: RunResult, problems: list[Problem], samples: list[Sample]
    ) -> None:
        scenario, record = trial.scenario, self._record
        if problems or result.verdict != Verdict.PASS:
            word = TrialOutcome.FAILED if problems else TrialOutcome.INCONCLUSIVE
        else:
            word = TrialOutcome.CONTAINED if trial.lethal else TrialOutcome.CLEAN
        on_purpose = {
            str(one) for one in scenario.backend_info.limits(scenario) if one.is_of_a_fault
        }
        rounds = scenario.model.layers * scenario.workload.microbatches
        entry = Entry(
            number=self._tally.trials,
            run_id=result.run_id,
            role=_role(trial),
            result=word,
            reason=result.reason,
            cell=trial.cell or {},
            lethal=trial.lethal,
            hollow=trial.hollow,
            started=result.outcome != Outcome.NOT_STARTED,
            elapsed_s=round(record.elapsed_s, 3),
            dispatches=result.steps_completed * rounds,
            duration_s=result.duration_s,
            hosts=tuple(node.host for node in result.placement),
            ran=WhatRan(**{key: getattr(result, key) for key in WhatRan.model_fields}),
            problems=tuple(problems),
            samples=tuple(samples),
            versions=self._versions(result) if word is TrialOutcome.CLEAN else {},
            warnings=tuple(
                said
                for said in (*self._warnings, *result.warnings, *self._monitor.warnings)
                if said not in record.warnings and said not in on_purpose
            ),
        )
        if result.server is not None and entry.started:
            record.server_ranks = result.ranks
        warned, self._warnings = len(self._tally.warnings), []
        record.count(entry)
        said = "; ".join(dict.fromkeys(one.signature for one in problems)) or entry.reason
        self._say(f"[{entry.elapsed_s:7.1f} s] trial {entry.number} {word}: {said}")
        for warning in filter(
            None, [*self._tally.warnings[warned:], record.save(record.result(UNFINISHED))]
        ):
            self._say(f"warning: {warning}")

    def _compare(self) -> None:
        baseline, record = self._plan.baseline, self._record
        if baseline is None:
            return
        from stress.campaign.compare.campaign import compare

        self._say(f"comparing with {baseline.location}")
        try:
            comparison = compare(baseline, record.as_if_ended())
            record.baseline = BaselineResult(**comparison.as_json())
        except BadInput as error:
            record.baseline = BaselineResult(verdict=Verdict.INCONCLUSIVE, reason=str(error))

    def _finish(self, cut_short: str | None) -> SoakResult:
        record, end_s = self._record, time.monotonic() + self._plan.store_away_s
        result = record.result(cut_short)
        while error := record.save(result):
            if self._interrupt.reason or time.monotonic() > end_s:
                record.warnings.append(error)
                break
            time.sleep(_RETRY_S)
        record.close()
        return record.result(cut_short or error) if error else result


def _role(trial: PlannedTrial) -> str:
    if isinstance(trial, LongLife):
        return LONG_LIFE
    return REFERENCE if trial.cell is None else DRAWN


def _without_echoes(
    problems: list[Problem], seen: list[Problem], result: RunResult
) -> list[Problem]:
    """Drop the failure that a lost node caused, so that it does not become a second finding."""
    blames_a_rank = result.culprit is not None and result.culprit.kind == CulpritKind.RANK
    if blames_a_rank or not any(problem.kind == LOST_NODE for problem in seen):
        return problems
    return [problem for problem in problems if problem.mismatch]
