"""Writes a scenario for a log's first cause.

It is a hunt: the job's shape with no fault, under the load that is likeliest to provoke the cause.
A drill injects the symptom instead, and so says nothing of the cause.
"""

import shlex

from stress.deployment.scenario_values import ScenarioValue, assumed
from stress.errors import BadInput
from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.scenario.loading import parse_scenario
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation
from stress.triage.reproduce import job_shape
from stress.triage.reproduce.draft import Draft
from stress.triage.reproduce.drill import add_fault
from stress.triage.reproduce.loads import add_load

# All ranks share the GPU's memory and time, so the model is cut down.
SOFT_NIC = (
    "topology.rdma=soft",
    "rdma_schedule=adversarial",
    "model.hidden=2048",
    "model.layers=1",
    "workload.steps=200",
)

# One cause can show as any kind of its group, depending on who notices first.
_ALIKE = (
    (Kind.EP_TIMEOUT, Kind.LAUNCH_FAILURE, Kind.STALL),
    (Kind.STALL, Kind.COLLECTIVE_TIMEOUT, Kind.EP_TIMEOUT),
    (Kind.COLLECTIVE_TIMEOUT, Kind.STALL),
    (Kind.LAUNCH_FAILURE, Kind.EP_TIMEOUT, Kind.ILLEGAL_ADDRESS),
    (Kind.ILLEGAL_ADDRESS, Kind.CUBLAS_FAILURE),
    (Kind.CUBLAS_FAILURE, Kind.ILLEGAL_ADDRESS, Kind.LAUNCH_FAILURE),
)


def scenario_text(case: TriageCase, failure: Observation, drill: bool = False) -> str:
    draft = _job_shape(case, failure)
    add_load(draft, case, failure, drill)
    if failure.kind is Kind.EP_TIMEOUT:
        why = "longer than DeepEP's own 100 s, or the 1,000 s of SGLang's builds"
        draft.values["deadlines.step"] = ScenarioValue("20m", why)
    if "expect.failure" in draft.values:
        draft.remarks.append("No fault is injected: the scheduler models the cause.")
    elif drill and add_fault(draft, case, failure):
        draft.remarks.append(
            "This is a drill. Its fault injects the symptom, and says nothing of the cause."
        )
    else:
        kinds = next((group for group in _ALIKE if group[0] is failure.kind), (failure.kind,))
        draft.values["hunt"] = ScenarioValue(list(map(str, kinds)))
        draft.remarks.append(
            ("No fault gives this failure, so this is a hunt. " if drill else "This is a hunt. ")
            + "Nothing is injected: any failure is a real one, and a clean run rules nothing out."
        )
    draft.remarks += (f"{found.cause} {found.experiment}" for found in case.bad_versions)
    text = draft.text()
    try:
        command = soft_nic_command(text, "FILE")
    except BadInput as error:
        raise AssertionError(f"triage wrote a scenario that does not load: {error}") from error
    offer = f"# With one GPU in place of a cluster, and a software NIC:\n#   {command}\n"
    return text + offer if command else text


def soft_nic_command(text: str, file: str) -> str | None:
    """The command that runs the scenario on one GPU, if it hunts a timeout across nodes."""
    if Kind.EP_TIMEOUT not in (parse_scenario(text, file).hunt or ()):
        return None
    try:
        parse_scenario(text, file, SOFT_NIC)
    except BadInput:
        return None  # it has one node, too many ranks, or a back end that the soft NIC cannot serve
    return shlex.join(["epstress", "run", file, *(w for each in SOFT_NIC for w in ("--set", each))])


def _job_shape(case: TriageCase, failure: Observation) -> Draft:
    phase = "" if failure.phase is Phase.UNKNOWN else f" in {failure.phase}"
    draft = Draft(remarks=[f"Aimed at {failure.kind}{phase}, from {failure.file}:{failure.line}."])
    backend = job_shape.backend(case, failure)
    nodes, size = job_shape.topology(case, backend.value)
    draft.values["name"] = ScenarioValue(f"triage-{failure.kind}".replace("_", "-"))
    draft.put("topology", {"nodes": nodes, "ranks_per_node": size})
    draft.values["backend"] = backend
    if draft.spec.needs_one_nvlink_domain and nodes.value > 1:
        draft.values["topology.nvlink_domain"] = assumed(draft.ranks, "it sends only over NVLink")
    if backend.is_assumed and not draft.spec.uses_rdma:
        draft.values["route"] = assumed("allgather", "the engines' exchange without DeepEP")
    draft.put("model", job_shape.model(case.evidence.job, backend.value, draft.ranks))
    return draft
