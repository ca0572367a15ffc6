from pathlib import Path

import pytest
from stress.limits import predict
from stress.scenario.loading import parse_scenario
from stress.triage.decode.matching import SIGNATURES
from stress.triage.reproduce.scenario import scenario_text

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
ONE_OF_EACH_KIND = {s.kind: s for s in SIGNATURES if not s.needs and s.role.name != "HINT"}.values()


@pytest.fixture
def aim(case_of):
    def aimed(*lines, drill=True):
        case = case_of("\n".join(lines))
        text = scenario_text(case, case.diagnosis.failure, drill)
        return parse_scenario(text, "aimed.yaml"), text

    return aimed


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("NCCL EP timeout for dispatch receive, rank 3, local_expert_idx 0, src_rank 9", "nccl-ep"),
        ("dispatch: rank 3 timed out waiting for rank 9 flag=4 expected=5", "flashinfer-one-sided"),
    ],
)
def test_a_librarys_timeout_is_hunted_on_that_library(aim, line, backend):
    hunt, text = aim(line, drill=False)
    assert (hunt.backend, hunt.topology.ranks, predict(hunt)) == (backend, 16, [])
    assert "backend" not in guesses(text)


def guesses(text):
    return {line.split(":")[0].strip(" -") for line in text.splitlines() if "# assumed" in line}


@pytest.mark.parametrize("signature", [s for s in SIGNATURES if not s.needs], ids=lambda s: s.name)
@pytest.mark.parametrize("context", ["", "Capture cuda graph begin."])
def test_every_failure_gives_a_scenario_of_its_kind(case_of, aim, signature, context):
    line = f"[rank3]: {signature.cues[0]}"
    if signature.role.name == "HINT":
        assert case_of(line).diagnosis.failure is None
        return
    scenario, _ = aim(context, line)
    assert scenario.name == f"triage-{signature.kind}".replace("_", "-")
    assert scenario.expect.failure in (None, signature.kind)
    modelled = scenario.scheduler.dummy_requests == "padded"
    assert bool(scenario.faults or modelled) == scenario.expect.a_failure


@pytest.mark.parametrize("signature", ONE_OF_EACH_KIND, ids=lambda s: s.name)
@pytest.mark.parametrize("flags", ["", "--moe-a2a-backend deepep", "--moe-a2a-backend deepep_v2"])
@pytest.mark.parametrize("context", ["", "Capture cuda graph begin."])
def test_a_hunt_injects_nothing(aim, signature, flags, context):
    lines = (f"sglang serve a/b --tp 4 {flags}", context, f"[rank3]: {signature.cues[0]}")
    hunt, _ = aim(*lines, drill=False)
    assert (hunt.faults, hunt.expect.a_failure, hunt.hunt[0]) == ([], False, signature.kind)


@pytest.mark.parametrize(
    "command",
    [
        'command: ["vllm", "serve", "org/Kimi-K2", "--data-parallel-size", "32"]',
        'command: ["vllm", "serve"]\nargs:\n  - org/Kimi-K2\n  - -dp\n  - "32"',
        "command:\n  - vllm\n  - serve\n  - org/Kimi-K2\n  - -dp=32",
        'command:\n- python3\n- -m\n- sglang.launch_server\n- --model\n- org/Kimi-K2\n- --tp\n- "32"',
        'export TP=32\nM="org/Kimi-K2"\npython -m sglang.launch_server --model "$M" --tp ${TP}',
        "sglang serve org/Kimi-K2 --tp ${TP:-32} --dp $UNSET",
    ],
)
def test_commands_in_manifests_and_scripts(aim, command):
    scenario, text = aim(command, ILLEGAL)
    assert (scenario.topology.nodes, scenario.model.physical_experts) == (4, 384)
    assert "preset" not in guesses(text)


def test_a_model_config_among_the_logs(aim):
    config = Path(__file__).parents[2] / "scenario/files/config.json"
    scenario, _ = aim(config.read_text(), "sglang serve a/b --tp 32", ILLEGAL, drill=False)
    assert (scenario.model.hidden, scenario.model.num_experts) == (5120, 160)
    assert scenario.scheduler.attention_tp == 32


def test_experts_are_made_to_divide_among_the_ranks(aim):
    scenario, text = aim("sglang serve org/DeepSeek-V3 --tp 24", ILLEGAL)
    assert scenario.model.physical_experts == 264
    assert "redundant_experts" in guesses(text)


def test_a_cross_node_timeout_needs_two_nodes(aim):
    assert aim("RuntimeError: DeepEP error: timeout (dispatch CPU)")[0].topology.nodes == 2
    assert aim("RuntimeError: DeepEP error: CPU recv timeout")[0].topology.nodes == 1


def test_an_sglang_command(aim):
    scenario, text = aim(
        "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=256 python3 -m sglang.launch_server \\",
        "  --model-path=/models/Kimi-K2-Instruct --tp-size 16 --dp 16 --nnodes 4 \\",
        "  --moe-a2a-backend deepep --deepep-mode low_latency --cuda-graph-max-bs 192 \\",
        "  --ep-num-redundant-experts 32 --enable-two-batch-overlap --api-key hunter2",
        ILLEGAL,
    )
    assert (scenario.topology.nodes, scenario.topology.ranks_per_node) == (4, 4)
    assert (scenario.backend, scenario.model.physical_experts) == ("deepep-ll", 416)
    assert (scenario.tokens[0], scenario.capacity) == (192, 256)
    assert scenario.workload.overlap == "two_batch"
    assert guesses(text) == {"layers", "dtype", "steps", "routing", "rank", "step", "phase"}
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("line", "ranks", "tokens"),
    [
        ("vllm serve Qwen/Qwen3-235B-A22B -tp 2 -dp 8 --max-num-batched-tokens 2K", 16, 2048),
        ("non-default args: {'model': 'Qwen/Qwen3-235B-A22B', 'data_parallel_size': 4}", 4, 8192),
        ("python -m sglang.launch_server --model qwen3-235b --tp 8 --dp 8 --enable-dp-attention --chunked-prefill-size 4096", 8, 512),
        ("server_args=ServerArgs(model_path='Qwen3-235B', " + "x=None, " * 900 + "chunked_prefill_size=512, tp_size=8, dp_size=8, enable_dp_attention=True)", 8, 512),
    ],
)  # fmt: skip
def test_sizes_as_each_engine_means_them(aim, line, ranks, tokens):
    scenario, _ = aim(line, ILLEGAL)
    assert (scenario.model.preset, scenario.topology.ranks) == ("qwen3-235b", ranks)
    assert scenario.tokens[0] == tokens


def test_what_the_log_lacks_is_marked_as_assumed(aim):
    _, text = aim("python -m sglang.launch_server --model $MODEL --tp $TP", ILLEGAL)
    assert {"nodes", "ranks_per_node", "backend", "preset", "tokens_per_rank"} <= guesses(text)


def test_a_timeout_is_aimed_at_the_suspect_and_not_the_reporter(aim):
    scenario, _ = aim("DeepEP combine RDMA receiver timeout, channel: 0, RDMA: 0, nvl: 2, src RDMA: 1, tail: 0")  # fmt: skip
    fault = scenario.faults[0]
    assert (scenario.backend, scenario.topology.ranks) == ("deepep", 16)
    assert (fault.kind, fault.rank, fault.phase) == ("hang", 10, "combine")
    assert scenario.deadlines.step > 1000


def test_a_dummy_batch_has_one_busy_rank(aim):
    scenario, _ = aim("vllm serve a/b -dp 4", "AssertionError: Do not capture num_reqs > max_num_reqs")  # fmt: skip
    assert (scenario.workload.requests.burst.size, scenario.workload.requests.poisson_rate) == (1, 0)  # fmt: skip
    assert scenario.scheduler.dummy_requests == "padded"
    assert scenario.expect.failure == "dp_batch_mismatch"


def test_a_dummy_batch_that_would_fit_is_not_expected_to_fail(aim):
    command = "vllm serve a/b -dp 4 --max-num-seqs 512 --max-num-batched-tokens 512"
    scenario, _ = aim(command, "AssertionError: Do not capture num_reqs > max_num_reqs")
    assert scenario.expect.failure is None


def test_a_long_context_is_served_to_its_end(aim):
    scenario, text = aim(
        "sglang serve a/b --tp 8 --dp 4 --enable-dp-attention --chunked-prefill-size 1024"
        " --max-running-requests 64",
        "python -m sglang.bench_serving --random-input-len 500000",
        ILLEGAL,
    )
    scheduler = scenario.scheduler
    assert (scheduler.preset, scheduler.attention_tp, scheduler.max_num_seqs) == ("sglang", 2, 16)
    assert scenario.workload.steps * scheduler.prefill_chunk >= 500_000
    assert scheduler.kv_tokens > scenario.workload.requests.prompt.tokens == 500_000
    assert "prompt" not in guesses(text)


def test_a_hang_under_dp_attention_gets_mixed_requests(aim):
    hang = "Watchdog timeout (self.watchdog_timeout=300)"
    assert aim("sglang serve a/b --tp 8 --dp 8 --enable-dp-attention", hang)[0].workload.requests
    assert aim("sglang serve a/b --tp 8", hang)[0].workload.requests is None


@pytest.mark.parametrize("tp", [1, 3, 16])
@pytest.mark.parametrize("mode", ["low_latency", "normal"])
def test_requests_fit_the_buffer_and_the_ranks(aim, tp, mode):
    scenario, _ = aim(
        f"sglang serve a/b --tp {tp} --moe-a2a-backend deepep --deepep-mode {mode}"
        " --max-running-requests 4000000 --chunked-prefill-size 4000000",
        "RuntimeError: Detected mismatch between collectives on ranks",
    )
    assert scenario.workload.requests
    assert max(scenario.tokens) <= scenario.capacity


def test_a_capacity_assertion_goes_over_capacity(aim):
    scenario, _ = aim("Failed: Assertion error a.cpp:9 'x.size(0) <= num_max_dispatch_tokens_per_rank'")  # fmt: skip
    assert (scenario.backend, scenario.faults[0].kind) == ("deepep-ll", "over_capacity")
