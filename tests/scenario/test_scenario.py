import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stress.errors import BadInput
from stress.scenario.loading import builtin_scenarios, dump_scenario, load_scenario, parse_scenario

DEMO = builtin_scenarios()["frozen-rank"].read_text()


def problem(text, *overrides):
    with pytest.raises(BadInput) as caught:
        parse_scenario(text, "s.yaml", overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "where", "words"),
    [
        ("seed: 1\nbakend: gloo", "s.yaml:2: bakend", "'backend'"),
        ("backend: depep", "s.yaml:1: backend", "'deepep'"),
        ("model:\n  preset: deepsek-v3", "s.yaml:2: model.preset", "'deepseek-v3'"),
        (
            "faults:\n- {kind: kill, rank: 0}\n- kind: frezee",
            "s.yaml:3: faults[1].kind",
            "'freeze'",
        ),
        ("faults:\n- kind: kill\n  rank: 2", "s.yaml:3: faults[0].rank", "0 to 1"),
        (
            "faults:\n- {kind: kill, rank: 0, phase: dispach}",
            "s.yaml:2: faults[0].phase",
            "'dispatch'",
        ),
        ("faults: [{kind: trap, rank: 0}]", "s.yaml:1: faults[0].kind", "needs a GPU"),
        ("faults: [{kind: corrupt, rank: 0, side: received, bit: 1e6}]", "faults[0].bit", "114687"),
        ("expect:\n  failure: stal", "s.yaml:2: expect.failure", "'stall'"),
        (
            "workload:\n  routing: {kind: zipf, alhpa: 2}",
            "s.yaml:2: workload.routing.alhpa",
            "'alpha'",
        ),
        (
            "workload:\n  tokens_per_rank: [1, 2, 3]",
            "s.yaml:2: workload.tokens_per_rank",
            "3 entries",
        ),
        ("deadlines: {step: soon}", "s.yaml:1: deadlines.step", "500ms"),
        (
            "backend: deepep\nbackend_options:\n  num_sm: 2",
            "s.yaml:3: backend_options",
            "'num_sms'",
        ),
        ("faults:\n" + "- {kind: corrupt, rank: 0}\n" * 2, "s.yaml:3: faults[1]", "twice"),
        ("seed: 1\nseed: 2", "s.yaml:2", "seed"),
        ("a: [1", "s.yaml:1", ""),
        ("", "s.yaml:1", "empty"),
    ],
)
def test_a_problem_names_the_line_the_field_and_the_nearest_valid_name(text, where, words):
    message = problem(text)
    assert where in message and words in message, message


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("deepseek-v3", (7168, 256, 8, 58)),
        ("DeepSeek-R1", (7168, 256, 8, 58)),
        ("kimi-k2", (7168, 384, 8, 60)),
        ("glm-5", (6144, 256, 8, 75)),
        ("qwen3-235b", (4096, 128, 8, 94)),
    ],
)
def test_presets(preset, shape):
    model = parse_scenario(f"model: {{preset: {preset}}}", "s.yaml").model
    assert (model.hidden, model.num_experts, model.num_topk, model.layers) == shape


def test_set_reaches_into_sections_and_lists():
    changes = [
        "faults.0.rank=0",
        "workload.steps=1k",
        "deadlines.step=500ms",
        "env.NCCL_DEBUG=INFO",
    ]
    scenario = parse_scenario(DEMO, "s.yaml", changes)
    seen = (scenario.faults[0].rank, scenario.workload.steps, scenario.deadlines.step, scenario.env)
    assert seen == (0, 1000, 0.5, {"NCCL_DEBUG": "INFO"})
    sglang = "workload: {requests: {}, scheduler: sglang}"
    scheduler = parse_scenario(
        sglang, "s.yaml", ["workload.scheduler.max_num_seqs=4"]
    ).workload.scheduler
    assert (scheduler.preset, scheduler.max_num_seqs) == ("sglang", 4)
    assert "--set" in problem(DEMO, "workload.step=3")


def test_sglangs_deepep_config_is_read_from_a_file_and_kept_in_the_run(tmp_path):
    (tmp_path / "tuned.json").write_text('{"normal_dispatch": {"num_sms": 24}}')
    (tmp_path / "s.yaml").write_text(
        "backend: deepep\nbackend_options: {deepep_config: tuned.json}"
    )
    replayed = parse_scenario(dump_scenario(load_scenario(tmp_path / "s.yaml")), "elsewhere.yaml")
    assert replayed.options.deepep_config.normal_dispatch.num_sms == 24


@pytest.mark.parametrize("name", builtin_scenarios())
def test_a_resolved_built_in_loads_to_the_same_scenario(name):
    resolved = dump_scenario(load_scenario(name))
    assert dump_scenario(parse_scenario(resolved, "s.yaml")) == resolved
    assert load_scenario(name).name == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_scenario(tmp_path, encoding):
    (tmp_path / "s.yaml").write_bytes(DEMO.replace("\n", "\r\n").encode(encoding))
    assert load_scenario(tmp_path / "s.yaml") == load_scenario("frozen-rank")


PIECES = [
    "",
    "-1",
    "1e999",
    "[]",
    "{}",
    "[0]",
    "null",
    "true",
    "x",
    ".nan",
    "*a",
    "'\\0'",
    ": :",
    "0",
]
KEYS = [
    *(
        "seed",
        "name",
        "topology",
        "topology.nodes",
        "backend",
        "backend_options.x",
        "env.A",
        "model",
    ),
    *("model.hidden", "model.num_experts", "workload.routing", "workload.routing.kind", "faults"),
    *("workload.tokens_per_rank", "faults.0", "faults.0.kind", "faults.3.x", "expect.culprit", "."),
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.integers(0, len(DEMO)),
    st.integers(0, 12),
    st.sampled_from(PIECES),
    st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(PIECES)), max_size=2),
    st.booleans(),
)
def test_a_damaged_scenario_loads_or_is_bad_input(start, length, piece, changes, edits):
    text = DEMO[:start] + piece + DEMO[start + length :] if edits else DEMO
    try:
        scenario = parse_scenario(text, "s.yaml", [f"{key}={value}" for key, value in changes])
    except BadInput as error:
        assert str(error).startswith(("s.yaml", "--set"))
    else:
        assert len(scenario.tokens) == scenario.topology.ranks
