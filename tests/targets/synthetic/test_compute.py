"""Attention in chunks and tiles, and each provider, against attention with every score at once."""

import importlib.util

import pytest
import torch

from stress.fields.steps import Operation
from stress.targets.synthetic.rank.compute import libraries
from stress.targets.synthetic.rank.compute.attention import Gqa, Mla
from stress.targets.synthetic.rank.compute.cores import TorchCore
from stress.targets.synthetic.rank.compute.metadata import GuardedMetadata, Metadata
from stress.targets.synthetic.rank.compute.operations import Operations, operation_of
from stress.traffic.scheduler import GroupBatch
from tests.targets.synthetic.shapes import planned

REAL_DIMS = {"heads": 16, "kv_rank": 512, "nope_dim": 128, "rope_dim": 64, "v_dim": 128}
REAL_DIMS |= {"head_dim": 128, "kv_heads": 4}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy host, torch's threads spend far longer on each other than on these tiny tiles."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def needs(package):
    # Looking for vLLM's copy of DeepGEMM itself would import all of vLLM.
    missing = not importlib.util.find_spec(libraries.module_of(package).partition(".")[0])
    return pytest.mark.skipif(missing, reason=f"needs the {package} package")


def layer_of(made, like, metadata=Metadata):
    torch.manual_seed(0)
    kind = Mla if made.model.attention == "mla" else Gqa
    return kind(made, like, metadata(like.device), Operations())


def unchunked(layer, x, ends):
    """Each token attends over the cache up to its own end, with keys and values spelled out."""
    q = layer._project(x)[0].double()
    k, v = (part.double() for part in layer.expand(layer.cache))
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    scores = torch.einsum("thd,shd->ths", q, k) / q.shape[2] ** 0.5
    later = torch.arange(len(k)) >= torch.tensor(ends)[:, None]
    weights = scores.masked_fill(later[:, None].to(x.device), -torch.inf).softmax(dim=2)
    return torch.einsum("ths,shd->thd", weights, v).flatten(1) @ layer.output.double().T


def error_of(layer, like, batch):
    """The worst token's, relative to that token's output."""
    ends = sorted(batch.decodes, reverse=True)
    ends += [cached + n + 1 for cached, new in batch.prefills for n in range(new)]
    x = torch.randn(len(ends) + 3, 128).to(like)
    layer.plan(batch)
    seen = layer(x)
    due = unchunked(layer, x[:-3], ends)
    assert not seen[-3:].any()
    return float(((seen[:-3] - due).norm(dim=1) / due.norm(dim=1)).max())


BATCHES = [
    GroupBatch(prefills=((0, 37),)),
    GroupBatch(prefills=((101, 19),)),
    GroupBatch(prefills=((16, 1),)),
    GroupBatch(decodes=(1, 200, 64, 65, 7, 200)),
]


@pytest.mark.parametrize("kind", ["mla", "gqa"])
@pytest.mark.parametrize("tile", [150, 2**18])
def test_chunks_tiles_and_the_absorbed_form_change_nothing(kind, tile):
    like = torch.empty(0)
    layer = layer_of(planned(model={"attention": kind}), like)
    layer.core = TorchCore(like.device, tile)
    # Requests share the cache, so in a mixed batch each writes above what the one before it read.
    mixed = GroupBatch(decodes=(3, 9), prefills=((9, 5), (40, 11)))
    for batch in [*BATCHES, mixed]:
        assert error_of(layer, like, batch) < 1e-5


@pytest.mark.parametrize("kind", ["mla", "gqa"])
def test_memory_goes_with_the_chunk_and_not_with_the_context(kind):
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result._base is None:
                self.size = max(self.size, result.numel())
            return result

    def largest(context):
        layer = layer_of(made, torch.empty(0))
        layer.core = TorchCore(torch.device("cpu"), 2**12)
        layer.plan(GroupBatch(decodes=(context,), prefills=((context, 8),)))
        with Largest() as watched:
            layer(torch.randn(9, 128))
        return watched.size

    made = planned(model={"attention": kind}, workload={"scheduler": {"kv_chunk": 128}})
    assert largest(4096) == largest(1024) < 4096 * 8


def test_an_error_names_the_operation_that_it_came_up_in():
    ended = []
    with pytest.raises(RuntimeError) as caught, Operations(False, ended.append)(Operation.DECODE):
        raise RuntimeError
    assert (operation_of(caught.value), ended) == (Operation.DECODE, [Operation.CHECKS])
    assert operation_of(RuntimeError()) is None


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mla", "gqa"])
@pytest.mark.parametrize(
    "provider", ["torch", pytest.param("flashinfer", marks=needs("flashinfer"))]
)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_provider_agrees_with_the_reference_in_bf16(provider, kind, phase):
    workload = {"compute": {"attention": provider}}
    made = planned(backend="nccl", model={**REAL_DIMS, "attention": kind}, workload=workload)
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    layer = layer_of(made, like, GuardedMetadata if provider == "torch" else Metadata)
    for batch in BATCHES[:3] if phase == "prefill" else BATCHES[3:]:
        assert error_of(layer, like, batch) < 0.03


@pytest.mark.gpu
def test_a_guarded_tensor_ends_where_mapped_memory_ends():
    from cuda.bindings import driver

    metadata = GuardedMetadata(torch.device("cuda", 0))
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MAPPED
    for count in (1, 7, 600_000):
        tensor = metadata.ints("lengths", range(count))
        end = tensor.data_ptr() + 4 * count
        assert tensor.tolist() == list(range(count))
        answers = [driver.cuPointerGetAttribute(attribute, at) for at in (end - 1, end)]
        assert [status.value == 0 and bool(mapped) for status, mapped in answers] == [True, False]


@pytest.mark.gpu
@needs("deep_gemm")
def test_the_fp8_gemm_is_close_to_the_exact_one():
    torch.manual_seed(0)
    weight, x = (torch.randn(n, 512, device="cuda").bfloat16() for n in (256, 1024 + 5))
    seen, due = libraries.Fp8Linear(weight)(x).float(), x.float() @ weight.float().T
    assert float(((seen - due).norm(dim=1) / due.norm(dim=1)).max()) < 0.06


@pytest.mark.gpu
@needs("deep_gemm")
def test_the_paged_logits_are_the_weighted_sums_of_positive_scores():
    torch.manual_seed(0)
    metadata, contexts = Metadata(torch.device("cuda", 0)), [300, 64, 5]
    indexer = libraries.Indexer(metadata, 512, 4)
    seen = indexer.logits(contexts, metadata.ints("lengths", contexts))
    scores = indexer.queries[:3, 0].float() @ indexer.keys.float().view(512, -1).T
    due = (scores.relu() * indexer.weights[:3, :, None]).sum(dim=1)
    for row, context in enumerate(contexts):
        torch.testing.assert_close(seen[row, :context], due[row, :context], rtol=0.01, atol=0.1)
