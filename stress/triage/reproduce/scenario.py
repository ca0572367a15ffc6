"""Writes a scenario for a log's first cause.

It runs the job's shape under load, which may provoke the real failure. If a fault gives the same
kind of failure, it is injected near the end, to show how this image and cluster react.
"""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stress.backends.registry import backend_spec
from stress.deployment import scenario_values
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.errors import BadInput
from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.scenario.loading import parse_scenario
from stress.scenario.presets import PRESETS
from stress.triage.diagnose import notes
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation
from stress.triage.read.lines import printable
from stress.triage.reproduce import job_shape, requests

HEADER = "# Written by `epstress triage`."
STEPS = 1000
FAULT_STEP = 990

_wrap = textwrap.TextWrapper(98, break_on_hyphens=False).wrap

_FAULTS = {
    Kind.STALL: "hang",
    Kind.EP_TIMEOUT: "hang",
    Kind.COLLECTIVE_TIMEOUT: "hang",
    Kind.LAUNCH_FAILURE: "trap",
    Kind.DEVICE_ASSERT: "trap",
    Kind.ILLEGAL_ADDRESS: "illegal_address",
    Kind.CUBLAS_FAILURE: "illegal_address",
    Kind.TMA_DESCRIPTOR: "tma_descriptor",
    Kind.GRAPH_CAPTURE: "capture_violation",
    Kind.OUT_OF_MEMORY: "fill_memory",
    Kind.PROCESS_DIED: "kill",
}
# These faults stand in for the failure, so the run may name another kind.
_STAND_INS = {
    Kind.CUBLAS_FAILURE: "An earlier kernel's fault is the usual cause of this cuBLAS status.",
    Kind.DEVICE_ASSERT: "A trap ends the CUDA context as a device-side assertion does.",
}
# No injected fault gives these. They come from the cluster or the configuration, if at all.
_NOT_INJECTED = ("launch_refused", "host_memory", "cublas_refused")


@dataclass
class _Draft:
    """A scenario's values by dotted path. `faults` is written as a list of one fault."""

    values: dict[str, ScenarioValue[Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [HEADER]
        for remark in self.remarks:
            lines += (f"# {line}" for line in _wrap(printable(remark)))
        for section in dict.fromkeys(path.partition(".")[0] for path in self.values):
            lines += self._section(section)
        return "\n".join(lines) + "\n"

    def _section(self, section: str) -> Iterator[str]:
        if section in self.values:
            yield _entry("", section, self.values[section])
            return
        yield f"{section}:"
        keys = [path for path in self.values if path.startswith(f"{section}.")]
        opened = ""
        for at, path in enumerate(keys):
            inner, _, key = path.partition(".")[2].rpartition(".")
            if inner not in ("", opened):
                yield f"  {inner}:"
            opened = inner
            indent = "  - " if section == "faults" and not at else "  "
            indent = "    " if inner or (section == "faults" and at) else indent
            yield _entry(indent, key, self.values[path])


def scenario_text(case: TriageCase, failure: Observation) -> str:
    draft, job = _Draft(), case.evidence.job
    phase = "" if failure.phase is Phase.UNKNOWN else f" in {failure.phase}"
    draft.remarks.append(f"Aimed at {failure.kind}{phase}, from {failure.file}:{failure.line}.")
    backend = job_shape.backend(case, failure)
    nodes, size = job_shape.topology(case, backend.value)
    draft.values = {
        "name": ScenarioValue(f"triage-{failure.kind}".replace("_", "-")),
        "topology.nodes": nodes,
        "topology.ranks_per_node": size,
        "backend": backend,
        "model.preset": scenario_values.preset(job),
        "model.layers": assumed(4, "enough to reuse each buffer; delete it to run every layer"),
    }
    for key, limit in (("hidden", 2**16), ("redundant_experts", 2**13)):
        if (
            (number := job.number(key))
            and number <= limit
            and (key != "hidden" or number % 128 == 0)
        ):
            draft.values[f"model.{key}"] = stated(number, job, key)
    if backend_spec(backend.value).uses_rdma:
        draft.values["model.dtype"] = assumed("fp8", "engines dispatch in FP8")
    ranks = nodes.value * size.value
    _even_out_experts(draft, ranks)
    target = _target(case, failure, ranks)
    _add_load(draft, case, failure, target, ranks)
    _add_fault(draft, case, failure, target)
    text = draft.text()
    try:
        parse_scenario(text, "scenario")
    except BadInput as error:
        raise AssertionError(f"triage wrote a scenario that does not load: {error}") from error
    return text


def _even_out_experts(draft: _Draft, ranks: int) -> None:
    """Adds redundant experts if the ranks do not divide the experts, as the job must have done."""
    spare = -PRESETS[draft.values["model.preset"].value]["num_experts"] % ranks
    if spare and "model.redundant_experts" not in draft.values:
        why = f"the fewest that divide the experts among {ranks} ranks"
        draft.values["model.redundant_experts"] = assumed(spare, why)


def _target(case: TriageCase, failure: Observation, ranks: int) -> ScenarioValue[int]:
    for suspect in case.diagnosis.suspects:
        if suspect.ranks[0] < ranks:
            return ScenarioValue(suspect.ranks[0], "the first suspect")
    for edge in case.diagnosis.waits:
        if edge.node_local and edge.awaited < ranks:
            return assumed(edge.awaited, "the awaited local rank, on the first node")
    for seen in case.diagnosis.evidence:
        if seen.kind is failure.kind and seen.rank is not None and seen.rank < ranks:
            return assumed(seen.rank, "there is no suspect, and this rank reported the failure")
    return assumed(ranks - 1, "the log names no rank")


def _add_load(
    draft: _Draft, case: TriageCase, failure: Observation, target: ScenarioValue[int], ranks: int
) -> None:
    job, values = case.evidence.job, draft.values
    backend = values["backend"].value
    values["workload.steps"] = assumed(STEPS, "raise it to hunt a rare failure")
    if requests.applies(case, failure):
        values.update(requests.values(case, failure, backend, ranks, STEPS))
    else:
        values["workload.tokens_per_rank"] = scenario_values.tokens(job, backend, failure.phase)
    if backend_spec(backend).has_fixed_shapes:
        values["workload.max_tokens_per_rank"] = scenario_values.capacity(job)
    routing = assumed({"kind": "zipf", "alpha": 1.2}, "real routing is skewed")
    # With 128 experts or more, each of the first 128 ranks of an even split holds one.
    if case.diagnosis.suspects and failure.kind is Kind.EP_TIMEOUT and 128 % ranks == 0:
        hot = {"kind": "hot_rank", "rank": target.value, "share": 0.5}
        if "model.redundant_experts" not in values:
            routing = assumed(hot, "loads the paths of the first suspect")
    values["workload.routing"] = routing
    if job.text("two_batch"):
        values["workload.overlap"] = stated("two_batch", job, "two_batch")
    captures = failure.kind is Kind.GRAPH_CAPTURE or failure.phase is Phase.GRAPH_CAPTURE
    if captures and backend_spec(backend).enforces_capacity(prefill=True):
        values["workload.cuda_graph"] = ScenarioValue(True, "the failure was in graph capture")


def _add_fault(
    draft: _Draft, case: TriageCase, failure: Observation, target: ScenarioValue[int]
) -> None:
    values = draft.values
    kind = None if failure.signature in _NOT_INJECTED else _FAULTS.get(failure.kind)
    backend, graphs = values["backend"].value, "workload.cuda_graph" in values
    if "tokens_per_rank" in failure.message and backend_spec(backend).enforces_capacity(
        prefill=True
    ):
        kind = "over_capacity" if failure.kind is Kind.EP_ASSERTION else kind
    if kind is None or (kind == "capture_violation" and not graphs):
        found = "any failure of this run is a real one"
        why = "the scheduler models the cause" if "expect.failure" in values else found
        draft.remarks.append(f"No fault is injected: {why}.")
        return
    values["faults.kind"] = ScenarioValue(kind)
    values["faults.rank"] = target
    if graphs and kind in ("capture_violation", "illegal_address", "trap", "tma_descriptor"):
        values["faults.phase"] = ScenarioValue("graph_capture", "from the log")
    elif kind == "fill_memory":
        values["faults.phase"] = assumed("warmup", "later steps reuse cached memory")
    else:
        values["faults.step"] = assumed(FAULT_STEP, "late, so that a real failure can come first")
        phases = [Phase.DISPATCH, Phase.COMBINE]
        phases += [Phase.SYNC, Phase.ATTENTION] if requests.applies(case, failure) else []
        exact = failure.phase in phases and kind != "over_capacity"
        values["faults.phase"] = (
            ScenarioValue(str(failure.phase), "from the log")
            if exact
            else assumed("dispatch", "the start of an exchange")
        )
    descriptor = notes.descriptor_of(list(case.evidence.events.values()))
    if kind == "tma_descriptor":
        strides = [s for s in descriptor.bad_strides if s < 2**64] if descriptor else []
        values["faults.stride"] = (
            ScenarioValue(strides[0], "from the log")
            if strides
            else assumed(2**40, "over TMA's limit; the log shows no bad stride")
        )
    if failure.kind is Kind.EP_TIMEOUT:
        values["deadlines.step"] = ScenarioValue("150s", "longer than DeepEP's own 100 s")
    if failure.kind is Kind.COLLECTIVE_TIMEOUT and backend_spec(backend).uses_nccl_collectives:
        values["backend_options.timeout"] = assumed("20s", "shorter than the step deadline")
    if failure.kind in _STAND_INS:
        draft.remarks.append(_STAND_INS[failure.kind])
    elif failure.kind is not Kind.COLLECTIVE_TIMEOUT or backend_spec(backend).uses_nccl_collectives:
        values["expect.failure"] = ScenarioValue(str(failure.kind))
    values["expect.culprit"] = ScenarioValue({"rank": target.value})
    draft.remarks.append(
        "The fault injects the symptom, not its cause. To hunt the cause under this load, "
        "delete `faults` and `expect`."
    )


def _entry(indent: str, key: str, value: ScenarioValue[Any]) -> str:
    # No value is text from the log, so none needs quoting.
    text = json.dumps(value.value).replace('"', "")
    return f"{indent}{key}: {text}" + (f"  # {printable(value.comment)}" if value.comment else "")
