"""Injects a failure's symptom, to show how an image and a cluster react to it."""

from stress.deployment.scenario_values import ScenarioValue, assumed
from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.diagnose import notes
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation
from stress.triage.reproduce import job_shape, requests
from stress.triage.reproduce.draft import Draft

FAULT_STEP = 990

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
# No injected fault gives these. They come from the cluster or the configuration, if at all.
_NOT_INJECTED = ("launch_refused", "host_memory", "cublas_refused")


def add_fault(draft: Draft, case: TriageCase, failure: Observation) -> bool:
    """Adds the fault and what it should bring about. Returns False if no fault gives the kind."""
    values, spec = draft.values, draft.spec
    kind = None if failure.signature in _NOT_INJECTED else _FAULTS.get(failure.kind)
    is_capacity = failure.kind is Kind.EP_ASSERTION and "tokens_per_rank" in failure.message
    if is_capacity and spec.enforces_capacity(prefill=True):
        kind = "over_capacity"
    if kind is None:
        return False
    target = job_shape.suspect(case, failure, draft.ranks)
    draft.put("faults", {"kind": ScenarioValue(kind), "rank": target})
    _place(draft, case, failure, kind)
    if failure.kind is Kind.CUBLAS_FAILURE:
        # A long prompt may end with no decode.
        operation = "attention.prefill" if requests.applies(case, failure) else "attention.decode"
        why = "a kernel that faults unseen before a GEMM is the usual cause"
        values["faults.operation"] = assumed(operation, why)
    if kind == "tma_descriptor":
        values["faults.stride"] = _bad_stride(case)
    times_out = failure.kind is Kind.COLLECTIVE_TIMEOUT
    if times_out and spec.uses_nccl_collectives:
        values["backend_options.timeout"] = assumed("20s", "shorter than the step deadline")
    if failure.kind is Kind.DEVICE_ASSERT:
        draft.remarks.append("A trap ends the CUDA context as a device-side assertion does.")
    elif not times_out or spec.uses_nccl_collectives:
        values["expect.failure"] = ScenarioValue(str(failure.kind))
    values["expect.culprit"] = ScenarioValue({"rank": target.value})
    return True


def _place(draft: Draft, case: TriageCase, failure: Observation, kind: str) -> None:
    values = draft.values
    of_the_gpu = ("capture_violation", "illegal_address", "trap", "tma_descriptor")
    if job_shape.in_capture(failure) and kind in of_the_gpu:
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


def _bad_stride(case: TriageCase) -> ScenarioValue[int]:
    descriptor = notes.descriptor_of(list(case.evidence.events.values()))
    strides = [s for s in descriptor.bad_strides if s < 2**64] if descriptor else []
    if strides:
        return ScenarioValue(strides[0], "from the log")
    return assumed(2**40, "over TMA's limit; the log shows no bad stride")
