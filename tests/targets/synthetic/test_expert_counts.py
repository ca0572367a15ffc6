"""The counts that a library reports for its experts, in whole runs."""

import dataclasses

import pytest
import torch

from stress.backends.collective.direct import GlooDirect

BACKEND = "tests.targets.synthetic.test_expert_counts:Counts"


class Counts(GlooDirect):
    """Every row is right. With `error`, rank 1's fifth dispatch is off in its last expert's count."""

    calls = 0

    def dispatch(self, batch):
        received, setup = super().dispatch(batch)(), self.setup
        chosen = received.topk_idx[received.topk_idx >= 0]
        counts = torch.bincount(chosen, minlength=setup.experts_per_rank + setup.options["extra"])
        self.calls += 1
        if (setup.rank, self.calls) == (1, 5):
            counts[-1] += setup.options["error"]
        return lambda: dataclasses.replace(received, expert_totals=counts.cumsum(0))


@pytest.mark.parametrize("tokens", [8, 0])
def test_right_counts_are_clean(run, tokens):
    options = {"error": 0, "extra": 0}
    run(
        backend=BACKEND, backend_options=options, workload={"tokens_per_rank": tokens}
    ).assert_clean()


def test_a_wrong_count_fails_the_run_and_accuses_nobody(run):
    result = run(backend=BACKEND, backend_options={"error": 1, "extra": 0})
    failure = result["failure"]
    assert (result["verdict"], result.finding) == ("fail", ("wrong_result", []))
    assert (failure["mismatch"], failure["rank"]) == ("miscounted", 1)
    assert (failure["step"], failure["layer"], failure["phase"]) == (1, 0, "dispatch")


def test_counts_of_the_wrong_shape_are_refused(run):
    result = run(backend=BACKEND, backend_options={"error": 0, "extra": 1})
    assert "the back end's expert_totals has shape" in result["failure"]["message"]
