import os
import subprocess
import sys

import psutil
import pytest

from stress.machine.rank_processes import find_rank_processes, global_ranks, parse_title


def ranks_of(*titles):
    return global_ranks([parse_title(title) for title in titles])


@pytest.mark.parametrize(
    ("titles", "ranks"),
    [
        ("VLLM::EngineCore_DP0 VLLM::EngineCore_DP1", [(0,), (1,)]),
        ("VLLM::EngineCore_1", [(1,)]),
        ("VLLM::EngineCore", [(0,)]),
        ("VLLM::EngineCore VLLM::Worker_TP0 VLLM::Worker_TP1", [(0, 1), (0,), (1,)]),
        (
            "VLLM::EngineCore_DP1 VLLM::Worker_DP1_TP0_EP2 VLLM::Worker_DP1_TP1_EP3",
            [(2, 3), (2,), (3,)],
        ),
        ("prefill::Worker_DP1_TP0 prefill::Worker_DP1_TP1", [(2,), (3,)]),
        ("VLLM::Worker_DP1_PP0_TP1_EP3 VLLM::Worker_DP0_PP1_TP0_EP0", [(5,), (2,)]),
        ("VLLM::Worker VLLM::Worker", [(), ()]),
        ("ray::RayWorkerWrapper.execute_method ray::RayWorkerWrapper", [(), ()]),
        ("sglang::scheduler_DP1_TP2_EP2 sglang::scheduler_DP1_TP3_EP3", [(2,), (3,)]),
        ("sglang::scheduler_DP0_TP1 sglang::scheduler_DP1_TP1", [(1,), (3,)]),
        ("sglang::scheduler_DP0 sglang::scheduler_DP1", [(0,), (1,)]),
        ("sglang::scheduler_PP1_TP0 sglang::scheduler_PP1_TP1", [(2,), (3,)]),
        ("sglang::scheduler_DP1_ATTN_CP1_MOE_DP0_TP3_EP1", [(3,)]),
    ],
)
def test_titles_give_global_ranks(titles, ranks):
    assert ranks_of(*titles.split()) == ranks


@pytest.mark.parametrize(
    "title",
    [
        "VLLM::APIServer_DP0",
        "VLLM::DPCoordinator",
        "sglang::detokenizer",
        "sglang::data_parallel_controller",
        "ray::Worker",
        "ray::IDLE",
        "grep VLLM::Worker_DP0",
        "",
    ],
)
def test_other_processes_are_no_ranks(title):
    assert parse_title(title) is None


LAUNCHER = """
import os, subprocess, sys
helper = "import sys; print(flush=True); sys.stdin.read()"
rank = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {helper!r}])"
envs = [os.environ | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in (0, 1)]
for child in [subprocess.Popen([sys.executable, "-c", rank], env=env) for env in envs]:
    child.wait()
"""


def test_neither_a_launcher_nor_a_helper_with_rank_is_a_rank():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | {"RANK": "0"}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], env=env, **pipes) as launcher:
        launcher.stdout.read(2)
        found = {process.pid: process.name.rank for process in find_rank_processes([launcher.pid])}
        children = psutil.Process(launcher.pid).children()
        assert found == {child.pid: int(child.environ()["RANK"]) for child in children}
        assert sorted(found.values()) == [0, 1]
