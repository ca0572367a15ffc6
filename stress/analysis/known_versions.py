"""Library versions that are known to fail, alone or in a pair. `triage` and `doctor` read this.

Libraries go by their distribution's name, and versions are compared by their leading numbers.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from stress.kinds import FailureKind as Kind


@dataclass(frozen=True)
class Releases:
    """The versions of `library` from `first` on and before `fixed`. An empty bound is open."""

    library: str
    first: str = ""
    fixed: str = ""

    def holds(self, version: str) -> bool:
        numbers = _numbers(version)
        before_fix = not self.fixed or numbers < _numbers(self.fixed)
        return bool(numbers) and numbers >= _numbers(self.first) and before_fix


@dataclass(frozen=True)
class KnownProblem:
    code: str
    releases: tuple[Releases, ...]  # the problem needs all of them
    effect: str
    remedy: str
    sources: tuple[str, ...]
    kinds: tuple[Kind, ...]  # the failures that it shows as
    needs_several_nodes: bool = False
    # Builds of one version that have the fix, by the commit after the version's `+`.
    fixed_commits: tuple[str, ...] = ()


@dataclass(frozen=True)
class VersionFinding:
    problem: KnownProblem
    versions: dict[str, str]  # of the libraries that the problem is about

    @property
    def message(self) -> str:
        found = " with ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{found}: {self.problem.effect}"

    @property
    def advice(self) -> str:
        return f"{self.problem.remedy} See {' and '.join(self.problem.sources)}"


_DEEPEP = "https://github.com/deepseek-ai/DeepEP"
_NEW_QP_LAYOUT = Releases("nvshmem", first="3.5.19")
_WRONG_QP = (
    "NVSHMEM 3.5.19 reordered its queue pairs. Unless this DeepEP was patched, its V1 kernels use "
    "the old order, so the first dispatch across nodes times out or faults."
)
_OF_A_WRONG_QP = (Kind.EP_TIMEOUT, Kind.ILLEGAL_ADDRESS, Kind.LAUNCH_FAILURE, Kind.STALL)
_PAGED_LOGITS = (
    "DeepGEMM's paged MQA logits kernel, which sparse attention uses, reads one entry past the "
    "context lengths. That faults if unmapped memory follows."
)
_PAGED_LOGITS_SOURCES = (
    "https://github.com/deepseek-ai/DeepGEMM/pull/344",
    "https://github.com/sgl-project/DeepGEMM/pull/38",
)

KNOWN_PROBLEMS = (
    KnownProblem(
        "nvshmem_qp_layout",
        (_NEW_QP_LAYOUT, Releases("deep-ep", fixed="2")),
        _WRONG_QP,
        "Use NVSHMEM 3.4.5, or a DeepEP with its PR 564, such as commit 567632d.",
        (f"{_DEEPEP}/issues/553", f"{_DEEPEP}/pull/564"),
        _OF_A_WRONG_QP,
        needs_several_nodes=True,
        fixed_commits=("29d31c0", "567632d"),
    ),
    KnownProblem(
        "nvshmem_qp_layout",
        (_NEW_QP_LAYOUT, Releases("deep-ep", first="2", fixed="2.2")),
        f"{_WRONG_QP} DeepEP 2.0 lost the fix of its PR 564.",
        "For the V1 kernels, use NVSHMEM 3.4.5 or apply DeepEP's PR 696.",
        (f"{_DEEPEP}/issues/707", f"{_DEEPEP}/pull/696"),
        _OF_A_WRONG_QP,
        needs_several_nodes=True,
    ),
    KnownProblem(
        "nccl_too_old",
        (Releases("deep-ep", first="2"), Releases("nccl", fixed="2.30.4")),
        "DeepEP V2 needs NCCL 2.30.4 or later.",
        "Install a newer NCCL with `--no-deps`, since torch pins its own.",
        (f"{_DEEPEP}/blob/dd758ca/README.md",),
        (Kind.TRANSPORT_INIT, Kind.EP_ASSERTION),
    ),
    KnownProblem(
        "nccl_too_old",
        (Releases("sgl-deep-ep-v25"), Releases("nccl", fixed="2.32.3")),
        "DeepEP 2.5 needs NCCL 2.32.3 or later.",
        "Install a newer NCCL with `--no-deps`, since torch pins its own.",
        ("https://pypi.org/project/sgl-deep-ep-v25/0.1.0rc0/",),
        (Kind.TRANSPORT_INIT, Kind.EP_ASSERTION),
    ),
    KnownProblem(
        "paged_logits_overread",
        (Releases("sgl-deep-gemm", first="0.1.0", fixed="0.1.2"),),
        _PAGED_LOGITS,
        "Use sgl-deep-gemm 0.1.2 or later.",
        _PAGED_LOGITS_SOURCES,
        (Kind.ILLEGAL_ADDRESS,),
    ),
    KnownProblem(
        "paged_logits_overread",
        (Releases("sglang", first="0.5.12", fixed="0.5.13"),),
        f"It pins sgl-deep-gemm 0.1.0. {_PAGED_LOGITS}",
        "Use SGLang 0.5.13 or later.",
        _PAGED_LOGITS_SOURCES,
        (Kind.ILLEGAL_ADDRESS,),
    ),
    KnownProblem(
        "tma_stride_overflow",
        (Releases("flashinfer-python", first="0.5", fixed="0.6"),),
        "Its TensorRT-LLM attention keeps a stride in an int32, so a prefill over 2^31 key "
        "elements gives a TMA descriptor that the driver refuses.",
        "Use FlashInfer 0.6.0 or later.",
        ("https://github.com/flashinfer-ai/flashinfer/pull/2134",),
        (Kind.TMA_DESCRIPTOR,),
    ),
)


def known_problems(versions: Mapping[str, str]) -> list[VersionFinding]:
    """The problems of these versions, which are by distribution, as in `nvidia-nccl-cu13`."""
    have = {library_name(name): version for name, version in versions.items()}
    if "sgl-deep-gemm" in have:
        have.pop("sglang", None)  # what is installed counts, not what the engine pins
    found = []
    for problem in KNOWN_PROBLEMS:
        used = {each.library: have.get(each.library, "") for each in problem.releases}
        commits = (version.partition("+")[2] for version in used.values())
        fixed = any(commit.startswith(problem.fixed_commits) for commit in commits)
        if not fixed and all(each.holds(used[each.library]) for each in problem.releases):
            found.append(VersionFinding(problem, used))
    return found


def library_name(distribution: str) -> str:
    """The name without its vendor or CUDA release: `nvshmem` for `nvidia_nvshmem_cu12`."""
    return re.sub(r"^nvidia-|-cu\d+$", "", re.sub(r"[-_.]+", "-", distribution.lower()))


def _numbers(version: str) -> tuple[int, ...]:
    leading = re.match(r"\d{1,9}(?:\.\d{1,9}){0,3}", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()
