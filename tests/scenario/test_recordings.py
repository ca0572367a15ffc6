"""Recorded loads keep their layers apart, and a trace's times are read in their own unit."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from stress.errors import BadInput
from stress.scenario.loading import dump_scenario, parse_scenario
from stress.scenario.loads import read_loads
from stress.scenario.traces import read_trace
from stress.traffic.routing import draw_pool
from tests.running import scenario
from tests.targets.synthetic.shapes import only_requests

FILES = Path(__file__).parent / "files"
MOONCAKE = ("timestamp", "input_length", "output_length")


def recorded(loads, layers=8):
    model = {"num_experts": 16, "num_topk": 2, "layers": layers}
    return scenario(model=model, workload={"routing": {"kind": "recorded", "loads": loads}})


def written(folder, text):
    (folder / "f").write_text(text)
    return folder / "f"


@pytest.mark.parametrize(
    ("name", "steps"),
    [("loads-per-layer.csv", 1), ("loads-per-layer-long.csv", 1), ("loads-logical-count.json", 2)],
)
def test_each_layer_keeps_its_own_hot_experts(name, steps):
    made = parse_scenario(dump_scenario(recorded(str(FILES / name))), "stored.yaml")
    due = [[steps * (400 if e // 2 == layer else 20) for e in range(16)] for layer in range(8)]
    assert made.workload.routing.loads == due
    for layer, table in enumerate(draw_pool(made).tables):
        assert np.mean(table[:, 0] // 4 == layer // 2) == pytest.approx(840 / 1080, abs=0.03)


def test_a_model_with_more_layers_takes_the_recorded_ones_in_turn():
    loads = np.eye(3, 16).tolist()
    pool = draw_pool(recorded(loads, layers=5))
    assert [pool.tables[pool.table_of(layer)][0, 0] for layer in range(5)] == [0, 1, 2, 0, 1]
    assert len(draw_pool(recorded(loads, layers=2)).tables) == 2


def test_a_stored_run_with_one_list_of_loads_draws_what_it_drew():
    pool = draw_pool(recorded(list(range(16))))
    assert (pool.tables.shape, int(pool.experts.sum())) == ((1, 4096, 2), 84296)


@pytest.mark.parametrize(
    "text",
    [
        "step,layer,a,b\n0,0,1,0\n0,1,0,2\n1,0,2,0\n1,1,0,2",
        "layer_idx,expert_id,rank,count\n10,1,0,4\n9,0,0,1\n9,0,1,2",
        "MoE layer,expert,tokens\nlayers.10.mlp,1,4\nlayers.9.mlp,0,3",
        "Unnamed: 0,0,1\n0,3,0\n1,0,4",
        "[[0, 0], [3, 0], [0, 4]]",
        "note,expert_1,layer,expert_0\nhot,4,7,0\nok,0,6,3\n,4,Total,3",
    ],
)
def test_steps_and_ranks_are_added_up_and_layers_are_not(tmp_path, text):
    assert read_loads(written(tmp_path, text)) == [[3, 0], [0, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth,expert,load\n0,0,1\n1,0,1", "f:3: expert 0 is given again, and no column says why"),
        ("layer,e0,e1\n-,tokens,tokens\n0,1,2", "f:2: expected a number"),
        ("layer,e0,e1\n0,1,\n1,1,", "f:2: has no load in e1"),
        ("e0,e2\n1,1", "one column for each expert"),
        ("0,0\n0,0", "every load is 0"),
        ("1,2\n" * 1025, "has 1,025 layers.*a column called step"),
        (json.dumps([[1] * 100] * 1000), "too much for a stored scenario"),
    ],
    ids=lambda value: value[:12],
)
def test_loads_that_are_refused(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        recorded(str(written(tmp_path, text)))


@pytest.mark.parametrize(
    ("loads", "message"),
    [
        ([[1] * 16, [1]], r"loads\[1\]: expected 16 loads"),
        ([[1, -1]], r"loads\[0\]\[1\]: expected a number"),
        ([[1] * 16, [0] * 16], "every load of a layer is 0"),
    ],
)
def test_a_bad_list_of_loads_is_named_once(loads, message):
    with pytest.raises(BadInput, match=f"^[^\n]*{message}[^\n]*$"):
        recorded(loads)


def dump(folder, pickled=None, **more):
    """As SGLang's recorder writes it: layer 0 is dense, and the last step was never filled."""
    counts = torch.zeros(3, 4, 16, dtype=torch.int32)
    for layer, hot in ((1, 3), (2, 9), (3, 14)):
        counts[:2, layer] = 10
        counts[:2, layer, hot] = 100
    torch.save({"rank": 0, "logical_count": counts, "average": None, **more}, folder / "cpu.pt")
    with zipfile.ZipFile(folder / "cpu.pt") as old, zipfile.ZipFile(folder / "d.pt", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            new.writestr(name, pickled if pickled and name.endswith(".pkl") else data)
    return folder / "d.pt"


def test_a_dump_of_sglang_from_a_gpu(tmp_path):
    due = [[200 if expert == hot else 20 for expert in range(16)] for hot in (3, 9, 14)]
    assert recorded(str(dump(tmp_path))).workload.routing.loads == due


def test_a_tensor_that_is_a_view(tmp_path):
    view = torch.arange(12.0).view(4, 3)[1:].T[:2]
    assert read_loads(dump(tmp_path, logical_count=view)) == view.tolist()


def test_no_code_of_a_dump_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert len(read_loads(dump(tmp_path, trap=Trap()))) == 3
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (pickle.dumps({"records": []}), "mode stat: it has no tensor called logical_count"),
        (b"\x80\x02})" + b"2\x86" * 64 + b"K\x01s.", "objects other than tensors"),
        (b"\x80\x02})" + b"q\x00h\x00\x86" * 64 + b"K\x01s.", "the same object twice"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "much more than a few tensors"),
        (b"\x80\x02}", "mode stat"),
    ],
    ids=["per_pass", "doubled", "fetched", "memo", "cut"],
)
def test_a_dump_that_is_refused(tmp_path, pickled, message):
    with pytest.raises(BadInput, match=message):
        read_loads(dump(tmp_path, pickled))


@pytest.mark.parametrize("name", sorted(path.name for path in FILES.glob("trace-*")))
def test_a_trace_in_seconds_spans_what_it_did_and_says_its_unit(name):
    trace = scenario(**only_requests({"trace": str(FILES / name)})).workload.requests.trace
    assert trace.source == f"{name}, with times in seconds"
    times, _, outputs = zip(*trace.requests(), strict=True)
    assert times == (0, 410, 1930, 2200, 5750, 9020, 14600, 21380, 29900, 42500)
    assert outputs[6] == (1 if name.endswith(".json") else 88)


def test_a_result_of_vllm_bench_that_was_indented(tmp_path):
    result = FILES / "trace-vllm-bench-result.json"
    indented = written(tmp_path, json.dumps(json.loads(result.read_text()), indent=2))
    assert read_trace(indented)["rows"] == read_trace(result)["rows"]


def lines(times, block=None):
    hashes = {"hash_ids": [0] * (1024 // block)} if block else {}
    rows = (dict(zip(MOONCAKE, (time, 1024, 1), strict=True)) | hashes for time in times)
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("text", "last_ms"),
    [
        (lines([0, 3], block=512), 3),
        (lines([0, 3], block=16), 3000),
        (lines([0, 300]), 300),
        ("time_us,prompt,output\n0,1,1\n7000,1,1", 7),
        ("Timestamp,Request tokens,Response tokens\n0,1,1\n300,1,1", 300_000),
        (
            json.dumps({"start_times": [9, 0, 11], "input_lens": [1] * 3, "output_lens": [1] * 3}),
            2000,
        ),
    ],
    ids=["mooncake", "vllm bench", "no hashes", "named", "burstgpt", "never sent"],
)
def test_the_format_gives_the_unit(tmp_path, text, last_ms):
    assert read_trace(written(tmp_path, text))["rows"].split()[-1].startswith(f"{last_ms},")


@pytest.mark.parametrize(
    "text",
    [lines([0, 42]), lines([0, 412.5]), "timestamp,prompt_tokens,output\n0,1,1\n900,1,1"],
    ids=["whole seconds", "fractions of milliseconds", "other keys"],
)
def test_a_unit_that_is_in_doubt_is_asked_for(tmp_path, text):
    requests = {"trace": str(written(tmp_path, text))}
    with pytest.raises(BadInput, match="give time_unit: s, ms, us or ns"):
        scenario(**only_requests(requests))
    spans = [
        scenario(**only_requests(requests | {"time_unit": unit})).workload.requests.trace.requests()
        for unit in ("S", "ms")
    ]
    assert round(spans[0][-1][0] / 1000) == spans[1][-1][0] > 0


LONG = "0,0,0,9\n0,0,1,1\n0,1,0,1\n0,1,1,9\n"


@pytest.mark.parametrize(
    "text",
    [
        f"rank,block,logical_expert_id,count\n{LONG}",
        "rank,module,e0,e1\n0,model.layers.3.mlp,9,1\n0,model.layers.4.mlp,1,9\n",
        "expert,layer_0,layer_1\n0,9,1\n1,1,9\n",
        "layer_0,9,1\nlayer_1,1,9\n",
        '{"10": [1, 9], "9": [9, 1]}',
    ],
)
def test_layers_stay_apart_however_they_are_labelled(tmp_path, text):
    assert read_loads(written(tmp_path, text)) == [[9, 1], [1, 9]]


def test_a_column_for_each_layer_is_not_read_as_experts(tmp_path):
    path = written(tmp_path, "layer_0,layer_1\n9,2\n1,8\n")
    assert read_loads(path) == [[9, 1], [2, 8]]
    with pytest.raises(BadInput, match="f:2: expected a number"):
        read_loads(written(tmp_path, "layer_0,layer_1\ntokens,tokens\n9,2\n1,8\n"))


@pytest.mark.parametrize(
    "text", [f"rank,depth,expert,count\n{LONG}", "rank,depth,e0,e1\n0,0,9,1\n0,1,1,9\n"]
)
def test_a_column_of_ranks_does_not_hide_one_of_layers(tmp_path, text):
    with pytest.raises(BadInput, match="call one layer to keep the rows apart"):
        read_loads(written(tmp_path, text))
