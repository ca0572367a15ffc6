"""Looks up the versions in the logs among those that are known to fail in this way."""

import re
from itertools import product
from typing import TYPE_CHECKING

from stress.triage.decode.ep_timeouts import Library
from stress.triage.decode.evidence import LogEvent, LogEvidence

if TYPE_CHECKING:
    from stress.analysis.known_versions import VersionFinding

_V1_ACROSS_NODES = (
    r"DeepEP (?:error: timeout \(dispatch CPU|timeout for \w+ receive,|(?:dispatch|combine) [NRf])"
)


def version_findings(first: LogEvent, evidence: LogEvidence) -> list["VersionFinding"]:
    """One finding for each problem that can show as `first`.

    A report may name several versions of a library, such as one that works, so each is tried.
    """
    if not evidence.versions:
        return []
    from stress.analysis.known_versions import KNOWN_PROBLEMS, known_problems, library_name

    job = evidence.job
    versions: dict[str, list[str]] = {}
    for name, named in evidence.versions.items():
        versions.setdefault(library_name(name), []).extend(named)
    printers = {line.timeout.library for line in evidence.timeouts.values()}
    uses_uccl = evidence.uses_uccl or Library.UCCL_EP in printers
    # Images hold DeepEP whether or not the job uses it. UCCL-EP prints its lines, without NVSHMEM.
    if uses_uccl or (printers and Library.DEEPEP not in printers):
        versions.pop("deep-ep", None)
    elif re.search(_V1_ACROSS_NODES, first.message):
        versions.setdefault("deep-ep", ["1.x"])
    one_node = job.certain_ranks is not None and job.certain_ranks <= (job.ranks_per_node or 8)
    found: dict[str, VersionFinding] = {}
    for problem in KNOWN_PROBLEMS:
        if first.kind not in problem.kinds or (one_node and problem.needs_several_nodes):
            continue
        names = [releases.library for releases in problem.releases]
        others = {name: named[0] for name, named in versions.items()}
        for choice in product(*(versions.get(name, ()) for name in names)):
            for finding in known_problems(others | dict(zip(names, choice, strict=True))):
                if finding.problem is problem:
                    found.setdefault(problem.code, finding)
    return list(found.values())
