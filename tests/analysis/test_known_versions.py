import pytest

from stress.analysis.known_versions import KNOWN_PROBLEMS, known_problems


@pytest.mark.parametrize(
    ("versions", "codes"),
    [
        ({"nvidia-nvshmem-cu12": "3.5.19", "deep_ep": "1.2.1+309785a"}, ["nvshmem_qp_layout"]),
        ({"nvidia-nvshmem-cu13": "3.10.1", "deep-ep": "2.1.0+dd758ca"}, ["nvshmem_qp_layout"]),
        ({"nvidia-nvshmem-cu12": "3.5.19", "deep-ep": "1.2.1+567632d"}, []),
        ({"nvidia-nvshmem-cu12": "3.4.5", "deep-ep": "1.2.1+309785a"}, []),
        ({"nvidia-nvshmem-cu12": "3.5.19", "deep-ep": "2.5.0"}, []),
        ({"nvidia-nvshmem-cu12": "3.5.19"}, []),
        ({"nvidia-nccl-cu13": "2.28.9", "deep-ep": "2.0.0"}, ["nccl_too_old"]),
        ({"nvidia-nccl-cu13": "2.30.4", "deep-ep": "2.0.0"}, []),
        ({"nvidia-nccl-cu13": "2.30.7", "sgl-deep-ep-v25": "0.1.0rc0"}, ["nccl_too_old"]),
        ({"sglang": "0.5.12.post1"}, ["paged_logits_overread"]),
        ({"sglang": "0.5.12", "sgl-deep-gemm": "0.1.0"}, ["paged_logits_overread"]),
        ({"sglang": "0.5.12", "sgl-deep-gemm": "0.1.2"}, []),
        ({"flashinfer-python": "0.5.3"}, ["tma_stride_overflow"]),
        ({"flashinfer-python": "0.6.0rc1"}, []),
        ({"nccl": "unknown", "deep-ep": "2.0.0"}, []),
    ],
)
def test_only_the_bad_versions_are_found(versions, codes):
    assert [finding.problem.code for finding in known_problems(versions)] == codes


def test_a_finding_names_the_versions_and_its_sources():
    (finding,) = known_problems({"nvidia-nvshmem-cu12": "3.5.19", "deep-ep": "1.2.1", "ray": "2"})
    assert finding.message.startswith("nvshmem 3.5.19 with deep-ep 1.2.1: ")
    assert finding.advice.endswith("https://github.com/deepseek-ai/DeepEP/pull/564")
    assert all(problem.sources and problem.kinds for problem in KNOWN_PROBLEMS)
