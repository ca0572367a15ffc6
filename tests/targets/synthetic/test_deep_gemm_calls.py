"""Which DeepGEMM is loaded, and what it is given. The stand-ins here only record their calls."""

import sys
import types

import pytest
import torch

from stress.targets.synthetic.rank.compute import libraries
from stress.targets.synthetic.rank.compute.metadata import Metadata


@pytest.mark.parametrize(
    ("packages", "due"),
    [
        (["vllm"], "vllm.third_party.deep_gemm"),
        (["vllm", "deep_gemm"], "deep_gemm"),
        ([], "deep_gemm"),
    ],
)
def test_vllms_own_copy_serves_only_if_none_is_installed(monkeypatch, tmp_path, packages, due):
    for name in ("vllm", "deep_gemm"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    for name in packages:
        (tmp_path / f"{name}.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert libraries.module_of("deep_gemm") == due


def calls_of(monkeypatch, function, capability):
    """The arguments of the schedule's call, and those of the logits' own."""
    calls = []
    library = types.SimpleNamespace(get_num_sms=lambda: 132, __spec__=True)
    for name in ("get_paged_mqa_logits_metadata", function):
        setattr(library, name, lambda *values, **named: calls.append((values, named)))
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    metadata = Metadata(torch.device("cpu"))
    libraries.Indexer(metadata, 128, 4).logits([70, 5], metadata.ints("lengths", [70, 5]))
    return calls


def scales_of(cache, dtype):
    return set(cache.flatten(1)[:, 64 * 128 :].contiguous().view(dtype).flatten().tolist())


def test_the_older_call_gets_bare_queries_and_clean_logits_off(monkeypatch):
    _, (values, named) = calls_of(monkeypatch, "fp8_paged_mqa_logits", (9, 0))
    assert (values[0].shape, values[6:], named) == ((2, 1, 32, 128), (128, False), {})


def test_the_unified_call_gets_a_pair_and_no_eighth_argument(monkeypatch):
    (_, of_schedule), (values, named) = calls_of(monkeypatch, "fp8_fp4_paged_mqa_logits", (9, 0))
    queries, scales = values[0]
    assert (queries.shape, scales, values[6:]) == ((2, 1, 32, 128), None, (128,))
    assert (of_schedule, named, scales_of(values[1], torch.float32)) == ({}, {}, {1.0})


def test_on_sm100_it_also_gets_indices_and_mx_scales(monkeypatch):
    (_, of_schedule), (values, named) = calls_of(monkeypatch, "fp8_fp4_paged_mqa_logits", (10, 3))
    assert of_schedule["indices"].tolist() == named["indices"].tolist() == [0, 1]
    _, scales = values[0]
    assert (scales.shape, scales.dtype) == ((2, 1, 32), torch.int32)
    assert set(scales.view(torch.uint8).flatten().tolist()) == {127}
    assert scales_of(values[1], torch.uint8) == {127}


def test_a_gemms_scales_are_powers_of_two_that_lose_no_value(monkeypatch):
    calls = []
    library = types.SimpleNamespace(fp8_gemm_nt=lambda *given: calls.append(given), __spec__=True)
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    torch.manual_seed(0)
    x = torch.randn(128, 128) * torch.logspace(-2, 3, 128)[:, None]
    libraries.Fp8Linear(torch.randn(128, 128))(x)
    (((values, scales), (_, weight_scales), _),) = calls
    assert set(torch.cat([scales, weight_scales]).frexp().mantissa.flatten().tolist()) == {0.5}
    assert float(((values.float() * scales - x).norm(dim=1) / x.norm(dim=1)).max()) < 0.04
