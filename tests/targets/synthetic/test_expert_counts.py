"""The counts that a library reports for its experts, in whole runs."""

import dataclasses

import pytest
import torch

from stress.backends.collective.direct import GlooDirect

BACKEND = "tests.targets.synthetic.test_expert_counts:Counts"


class Counts(GlooDirect):
    """Every row is right, but one count of rank 1's fifth dispatch is off by `error`."""

    calls = 0

    def dispatch(self, batch):
        received, setup = super().dispatch(batch)(), self.setup
        chosen = received.topk_idx[received.topk_idx >= 0]
        counts = torch.bincount(chosen, minlength=setup.experts_per_rank)
        self.calls += 1
        if (setup.rank, self.calls) == (1, 5):
            counts[-1] += setup.options["error"]
        return lambda: dataclasses.replace(received, expert_totals=counts.cumsum(0))


@pytest.mark.parametrize("tokens", [8, 0])
def test_right_counts_are_clean(run, tokens):
    workload = {"tokens_per_rank": tokens}
    run(backend=BACKEND, backend_options={"error": 0}, workload=workload).assert_clean()


def test_a_wrong_count_fails_the_run_and_accuses_nobody(run):
    result = run(backend=BACKEND, backend_options={"error": 1})
    failure = result["failure"]
    assert (result["verdict"], result.finding) == ("fail", ("wrong_result", []))
    assert (failure["mismatch"], failure["rank"]) == ("miscounted", 1)
    assert (failure["step"], failure["layer"], failure["phase"]) == (1, 0, "dispatch")
    assert result["culprit"]["suspects"] == [0, 1, 2, 3]


def test_a_wrong_count_does_not_pass_for_a_flipped_bit_in_a_row(run):
    result = run(
        backend=BACKEND,
        backend_options={"error": 1},
        faults=[{"kind": "corrupt", "rank": 2, "step": 1, "phase": "combine"}],
        expect={"failure": "wrong_result"},
    )
    assert (result["verdict"], result["injected"]) == ("fail", False)
    assert result["wrong_data"]["mismatch"] == "miscounted"
