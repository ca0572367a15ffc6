"""DeepEP's Python assertions that have no words."""

import pytest

DEPTH = "assert self.nvshmem_qp_depth >= (num_max_dispatch_tokens_per_rank + 1) * 2"
FRAME = '  File "/opt/{}/buffer.py", line 9, in low_latency_dispatch'


@pytest.mark.parametrize("prefix", ["", "[rank3]: "])
@pytest.mark.parametrize(
    ("above", "statement"),
    [
        ([], DEPTH),
        (["INFO loading the weights"], "assert num_qps_per_rank > 0"),
        ([FRAME.format("vendored")], DEPTH),
        ([FRAME.format("deep_ep")], "assert config is not None"),
    ],
)
def test_it_is_named_with_its_source_line(diagnose, prefix, above, statement):
    lines = [*above, f"    {statement}", "           ^^^^^^^^", "AssertionError"]
    diagnosis = diagnose(*(prefix + line for line in lines))
    assert diagnosis.failure.kind == "ep_assertion"
    assert diagnosis.failure.message == f"AssertionError: {statement}"


def test_another_programs_assertion_is_not_deepeps(diagnose):
    failure = diagnose("    assert config is not None", "AssertionError").failure
    assert failure is None or failure.kind == "unknown"
