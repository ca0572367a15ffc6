"""One bug has one signature, and different bugs have different ones."""

import pytest

from stress.analysis.signature import Signature, signature_of
from tests.campaign.made_up import run_result

QUICK = {"step": "1s", "warmup": "2s"}
PAIR = {"nodes": 1, "ranks_per_node": 2}
ALTERED = Signature("wrong_result", "dispatch", "altered")
HANG = Signature("stall", "dispatch")
STALE = Signature("wrong_result", "dispatch", "stale")


def serving(**scheduler):
    return {
        "tokens_per_rank": None,
        "requests": {"burst": {"size": 1}, "prompt": 40, "output": 2},
        "scheduler": {"prefill_chunk": 32, "max_num_seqs": 4, **scheduler},
        "compute": {"attention": "none", "gemm": "none"},
    }


@pytest.mark.parametrize(
    ("backend", "signature", "in_warm_up", "in_a_step"),
    [
        ("AltersAtCapacity", ALTERED, {"overlap": "two_batch"}, serving()),
        ("HangsWhenEmpty", HANG, {"tokens_per_rank": [3, 0]}, serving(preset="sglang")),
    ],
)
def test_a_bug_has_one_signature_in_warm_up_and_in_a_step(
    run, backend, signature, in_warm_up, in_a_step
):
    shared = {"backend": f"tests.campaign.planted:{backend}", "topology": PAIR, "deadlines": QUICK}
    early, late = run(**shared, workload=in_warm_up), run(**shared, workload=in_a_step)
    assert (early["failure"]["phase"], late["failure"]["phase"]) == ("warmup", "dispatch")
    assert signature_of(early) == signature_of(late) == signature


def test_a_stale_row_is_told_from_an_altered_one(run):
    result = run(
        backend="tests.campaign.planted:AllThree",
        backend_options={"one_in": 1},
        topology=PAIR,
        model={"dtype": "fp8"},
        workload={"max_tokens_per_rank": 17},
    )
    assert signature_of(result) == STALE


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ({"kind": "stall", "phase": "warmup"}, "stall in warmup"),
        ({"kind": "process_died", "phase": None}, "process_died"),
        (
            {"kind": "wrong_result", "phase": "warmup", "buffer": "combined", "mismatch": "lost"},
            "wrong_result (lost) in combine",
        ),
        (
            {"kind": "wrong_result", "phase": "dispatch", "mismatch": "garbled"},
            "wrong_result (altered) in dispatch",
        ),
    ],
)
def test_a_signature_in_words(failure, words):
    assert str(signature_of(run_result(failure=failure))) == words


def test_a_clean_run_has_none():
    assert signature_of(run_result()) is None
