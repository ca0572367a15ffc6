"""Traces, load tables and the scenario's keys: what they mean, and what `check` predicts."""

import gzip

import numpy as np
import pytest

from stress.errors import BadInput
from stress.limits import predict
from stress.scenario.loading import builtin_scenarios, dump_scenario, load_scenario, parse_scenario
from stress.scenario.traces import read_trace
from stress.traffic.arrivals import arrivals
from stress.traffic.routing import draw_pool
from tests.running import merged, scenario, scenario_file
from tests.targets.synthetic.shapes import only_requests, planned

TRACES = {
    "mooncake": '{"timestamp": 100, "input_length": 6955, "output_length": 52, "hash_ids": [1]}\n'
    '{"timestamp": 2600, "input_length": 10, "output_length": 1, "hash_ids": []}\n',
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2023-11-16 18:15:59.6805900,6955,52\r\n2023-11-16 18:16:02.1805900,10,1\r\n",
    "azure-2024": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-05-10 00:00:00+00:00,6955,52\n2024-05-10 02:00:02.500000+02:00,10,1\n",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,6955,52,7007,Conversation log\n7.5,GPT-4,10,0,10,API log\n",
    "spreadsheet": "\ufeffMy trace;;\n;;\nTime;Input length;Output length\n2,5;10;1\n0;6 955;52\n",
}


def with_trace(folder, data, **requests):
    (folder / "trace").write_bytes(data)
    return load_scenario(scenario_file(folder, **only_requests({"trace": "trace", **requests})))


@pytest.mark.parametrize("name", TRACES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_is_read_as_it_is_and_replays_without_its_file(tmp_path, name, pack):
    made = with_trace(tmp_path, pack(TRACES[name].encode()), step_time="100ms")
    (tmp_path / "trace").unlink()
    again = parse_scenario(dump_scenario(made), "again")
    assert [request[:3] for request in arrivals(again)] == [(0, 6955, 52), (25, 10, 1)]


def test_a_long_trace_says_that_it_was_cut_and_still_replays(tmp_path):
    rows = "".join(f"{n * 1000},1048576,131072\n" for n in range(30_001))
    made = with_trace(tmp_path, f"time,input_length,output_length\n{rows}".encode())
    assert (
        made.workload.requests.trace.source
        == "trace, with times in seconds, cut after 30,000 requests"
    )
    assert len(dump_scenario(made)) < 2**20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a header that names"),
        ("time,input_length,output_length\n", "holds no request"),
        ("time,input_length,output_length\n1,2\n", "trace:2: has no output length"),
        ("time,input_length,output_length\n1,-2,3\n", "trace:2: expected a number of 0 or more"),
        ("time,input_length,output_length\n#DIV/0!,2,3\n", "trace:2: expected a number, or a"),
        ("time,input_length,output_length\n1,2.5,3\n", "trace:2: expected a whole number"),
        ("time,input_length,output_length\n1,6,955,3\n", "trace:2: has more cells"),
        ("time;input_length;output_length\n1;6.000;3\n", "trace:2: 6.000 may mean thousands"),
        ("time,input_length,output_length\n01/02/2024,2,3\n", "trace:2: expected a number, or a"),
        ('{"time": 1, "input_length": 2, "output_length": 3}\n[', "trace:2: expected one JSON"),
    ],
)
def test_a_bad_trace_is_refused_at_its_line(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        with_trace(tmp_path, text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "6,0,1,3\n",
        "0,1,2,3\n6,0,1,3\n",
        "step;a;b;c;d\n0;0,125;0;1;3\n1;5,8750;0;0;0\n",
        "6\n0\n1\n3\n",
        "0;0;0;0\n6;0;1;3\n",
        "step,expert,load\n0,3,3\n0,0,4\n1,0,2\n0,2,1\n",
        '{"logical_count": [[[4, 0, 1, 0]], [[2, 0, 0, 3]]]}',
    ],
)
def test_routing_replays_a_table_of_loads(tmp_path, text):
    (tmp_path / "loads").write_text(text)
    workload = {"routing": {"kind": "recorded", "loads": "loads"}}
    model = {"num_experts": 4, "num_topk": 1}
    made = load_scenario(scenario_file(tmp_path, model=model, workload=workload))
    chosen = draw_pool(made).experts[:, 0]
    assert made.workload.routing.loads == [6, 0, 1, 3]
    assert np.bincount(chosen) / len(chosen) == pytest.approx([0.6, 0, 0.1, 0.3], abs=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workload": {"tokens_per_rank": 5}}, "the requests decide each batch"),
        ({"workload": {"scheduler": {"attention_tp": 3}}}, "must divide the 4 ranks"),
        ({"workload": {"compute": {"gemm": "deepgemm"}}}, "deepgemm needs a GPU back end"),
        ({"workload": {"requests": {"prompt": "many"}}}, "prompt.kind: 'many' is not valid"),
        ({"workload": {"routing": {"kind": "recorded", "loads": [1]}}}, "1 loads for 16 experts"),
        ({"guard_pages": True}, "guard_pages: needs a GPU back end"),
        ({"backend": "deepep-ll", "backend_options": {"enable_shrink": True}}, "need every rank"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(BadInput, match=message):
        planned(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"workload": {"scheduler": "sglang"}},
        {"faults": [{"kind": "long_context", "rank": 0, "tokens": "130k"}]},
        {"faults": [{"kind": "kill", "rank": 0, "phase": "sync"}]},
    ],
)
def test_what_needs_requests_says_so(changes):
    with pytest.raises(BadInput, match=r"without workload\.requests"):
        scenario(**changes)


def found(made, **options):
    return {one.limit: (one.step, one.threshold) for one in predict(made, **options)}


def test_check_predicts_incident_002():
    made = load_scenario("incident-002")
    assert found(made) == {"int32_elements": (11, 87_382), "tma_stride": (16, 87_382)}
    assert "131,072 KV tokens gives the stride 2305843007066210304" in str(predict(made)[1])
    assert not found(load_scenario("incident-002", ["model.heads=16"]))


@pytest.mark.parametrize(
    ("kv_chunk", "limits"),
    [(87_381, []), (87_382, ["int32_elements", "tma_stride"])],
)
def test_the_overflow_starts_at_its_very_threshold(kv_chunk, limits):
    made = load_scenario("incident-002", [f"workload.scheduler.kv_chunk={kv_chunk}"])
    assert list(found(made)) == limits


def test_check_predicts_the_dummy_batch_the_capacity_and_the_kv_memory():
    assert found(load_scenario("incident-004")) == {"dummy_batch": (0, 512)}
    # Each of 4 groups takes 64 prompts a step, so its 257th request decodes in step 5.
    burst = {"burst": {"size": 4 * 257}, "prompt": 1, "output": 50}
    changes = only_requests(burst, preset="sglang", max_num_seqs=512, prefill_chunk=64)
    auto = {"backend": "deepep-auto", "model": {"hidden": 2048}}
    made = scenario(**merged(merged(changes, auto), {"workload": {"max_tokens_per_rank": 256}}))
    assert found(made)["capacity"] == (5, 256)
    made = planned(faults=[{"kind": "long_context", "rank": 0, "step": 9, "tokens": 2000}])
    # A token takes 2 layers x (16 + 4) elements x 2 bytes.
    assert found(made, gpu_bytes=80 * 2000)["kv_memory"][1] == 2000


def test_each_incident_is_labelled_and_has_a_control_that_crosses_no_limit():
    labels = ["injected", "injected", "injected", "real_bug", "modelled"]
    for number, label in enumerate(labels):
        incident, control = (load_scenario(f"incident-00{number}{end}") for end in ("", "-control"))
        assert incident.reproduction == control.reproduction == label
        assert incident.expect.a_failure and not control.expect.a_failure and not found(control)
    assert not load_scenario("incident-001-hunt").faults
    for name in builtin_scenarios():
        made = load_scenario(name)
        assert parse_scenario(dump_scenario(made), name).workload == made.workload


@pytest.mark.parametrize(
    "columns", ["TIMESTAMP,prompt_tokens,completion_tokens", "timestamp,input_length,output_length"]
)
@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_a_unix_time_is_read_in_its_own_unit(tmp_path, columns, per_second):
    first, second = (seconds * per_second for seconds in (1_700_158_546, 1_700_158_550))
    (tmp_path / "t.csv").write_text(f"{columns}\n{first},5,6\n{second},7,8\n")
    assert read_trace(tmp_path / "t.csv")["rows"] == "0,5,6 4000,7,8"


def test_a_json_array_is_read_as_its_items(tmp_path):
    (tmp_path / "t.json").write_text('[{"timestamp": 0, "input_length": 1, "output_length": 1}]')
    assert read_trace(tmp_path / "t.json")["rows"] == "0,1,1"
