"""Files as people save them give the result of a clean one, or a message that names the cause."""

import gzip

import pytest

from stress.errors import BadInput
from stress.scenario import loads, tables
from stress.scenario.loading import dump_scenario, load_scenario, parse_scenario
from stress.scenario.traces import read_trace
from tests.running import scenario_file
from tests.targets.synthetic.shapes import only_requests

CLEAN = """\
backend: gloo
model: {preset: kimi-k2, dtype: fp8}
workload: {steps: 100000, tokens_per_rank: [130000, 130000], routing: {kind: zipf}}
deadlines: {step: 120, startup: 0.5}
faults: [{kind: freeze, rank: 1, phase: combine}]
expect: {failure: stall}
"""
AS_SAVED = """\ufeff---\r
backend: GLOO\r
\r
model: {preset: Kimi-K2, dtype: FP8}\r
workload: {steps: 1e5, tokens_per_rank: [130_000, 130k], routing: Zipf}\r
deadlines: {step: 2 min, startup: 500ms}\r
faults: [{kind: Freeze, rank: "1", phase: COMBINE}]\r
expect: {failure: Stall}\r
"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "f").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "f"

    return save


def test_a_key_in_braces_with_a_colon_and_no_value_is_left_out(saved):
    text = 'topology: {nodes:, hosts: , labels: null, "ranks_per_node":4}'
    topology = load_scenario(saved(text)).topology
    assert (topology.nodes, topology.ranks) == (1, 4)


def test_a_scenario(saved):
    assert load_scenario(saved(AS_SAVED)) == load_scenario(saved(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\nseed: 1\n```", "take out the ``` lines"),
        ("name:\xa0a\nseed: 1", "line 1 has a no-break space"),
        ("env: {A: 1, A: 2}", "env.A: is given twice"),
        ("topology: {nodes:2, ranks_per_node: 4}", "topology: 'nodes:2' needs .* 'nodes: 2'"),
        ("require: {transport=rdma}", "Write 'transport: rdma'"),
        ("faults: [{kind: kill, rank: 1, step:10}]", r"faults\[0\]: .* Write 'step: 10'"),
        ("expect: {stall}", "expect: 'stall' has no value"),
        ("env: {NCCL_IB_HCA: mlx5_0,mlx5_1}", "'mlx5_1' has no value.* quote a text"),
        ('backend: deepep\nbackend_options: {deepep_config: \'{"a": 1, "a": 2}\'}', "given twice"),
        ("#" * 2**20 + "\n", "larger than the limit"),
        ("a: " + "[" * 100_000, "nests over 16 deep"),
        ("a: [" + "0," * 400_000 + "]", "over 100000 values"),
        ("a: &a [*a]", "expands past the limit"),
        (f"name: &a {'a' * 50_000}\nhunt: [{'*a,' * 100}]", "limit of 4194304 characters"),
        ("topology: {nodes: 1e15}", "limit of 4096"),
    ],
    ids=lambda value: value[:20],
)
def test_a_scenario_that_is_refused(saved, text, message):
    with pytest.raises(BadInput, match=message):
        load_scenario(saved(text))


@pytest.mark.parametrize(
    "rows",
    [
        "0.5,130000,1000\n1200.75,100000,1",
        "500ms,130k,1K\n20.0125 min,1e5,1",
        "0.5,130_000,1000\n\n,,\n1_200.75,100_000,1",
        '0.5,"130,000","1,000"\n"1,200.75","100,000",1',
        "0,5;130.000;1.000\n1.200,75;100.000;1",
        "0,500;130\xa0000;1000\n1\xa0200,750;100 000;1",
        "0;130.000;1000\n1200,25;100000;1",
    ],
)
def test_a_trace(saved, rows):
    header = "time;prompt;output" if ";" in rows else "time,prompt,output"
    text = f"\ufeffRequests, May\r\n{header}\r\n{rows}"
    assert read_trace(saved(text))["rows"] == "0,130000,1000 1200250,100000,1"


def test_a_length_is_whole_whatever_the_times_are_written_with(saved):
    assert read_trace(saved("time;prompt;output\n0,5;1,234;2,000"))["rows"] == "0,1234,2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,prompt,output,Prompt\n0,1,2,3", "f:1: the column prompt is given twice"),
        ('{"time": 0, "prompt": 1, "prompt": 2, "output": 3}', "f: .* 'prompt' is given twice"),
        ("time;prompt;output\n1,500;1;1", "f:2: the comma in 1,500 .* give decimal_mark"),
        ("time,prompt,output\n3 parsecs,1,1", "f:2: expected a number"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n45246.76,1,1\n45246.77,1,1", "count of days"),
    ],
)
def test_a_trace_that_is_refused(saved, text, message):
    with pytest.raises(BadInput, match=message):
        read_trace(saved(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.250,0.125,3.000", [1.25, 0.125, 3]),
        ("1,250;0,125;3,000", [1.25, 0.125, 3]),
        ("1.250,2.500,0", [1.25, 2.5, 0]),
        ("1.250,45000,7", [1.25, 45000, 7]),
        ("1.250;1.000.000;7", [1250, 1e6, 7]),
        ("1.250;0,5;7", [1250, 0.5, 7]),
        ("1,250;3;7", [1250, 3, 7]),
        ("expert;load\n1;1.250\n0;0.5", [0.5, 1.25]),
        ("130k,1e5,130_000", [130_000, 100_000, 130_000]),
        ("[1.250, 7]", [1.25, 7]),
        ("\ufeffsep=;\r\nLoads of 10 May;;\r\n;;\r\n4;0;1\r\n2;5;0\r\n", [[4, 0, 1], [2, 5, 0]]),
        ("\t4,0,1\n\t2,5,0", [[4, 0, 1], [2, 5, 0]]),
        ("load\n6\n5\n1", [6, 5, 1]),
        ("0\n5\n1", [0, 5, 1]),
        ("e0,e1,e2\n6,5,1", [6, 5, 1]),
        (",0,1,2\n0,4,0,1\n1,2,5,0", [[4, 0, 1], [2, 5, 0]]),
        ("Layer,e0,e1,e2\n3,4,0,1\n4,2,5,0", [[4, 0, 1], [2, 5, 0]]),
        (",0,1,2\n,4,0,1\n,2,5,0", [[4, 0, 1], [2, 5, 0]]),
    ],
)
def test_a_table_of_loads(saved, text, expected):
    assert loads.read_loads(saved(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no load"),
        ("expert,load\n", "holds no load"),
        ("Expert\n0\n1\n2", "a column of experts, and none called load"),
        ("NaN,1,2\n1,2,3", "f:1: expected a number of 0 or more, got 'NaN'"),
        ("1,2,3\n1,2", "f:2: expected rows of one length"),
        ("1.250;7", "f:1: 1.250 may mean thousands.*decimal_mark"),
        ("1.250;0.5;0,5", "may mean thousands"),
        ('{"logical_count": [1], "logical_count": [2]}', "given twice"),
    ],
)
def test_a_table_of_loads_that_is_refused(saved, text, message):
    with pytest.raises(BadInput, match=message):
        loads.read_loads(saved(text))


def test_a_table_has_a_limit_also_when_it_is_packed(saved, monkeypatch):
    monkeypatch.setattr(loads, "MAX_TABLE_BYTES", 1000)
    monkeypatch.setattr(tables, "MAX_LINE_BYTES", 100)
    for data in (b"1\n" * 1000, gzip.compress(b"1\n" * 1000)):
        with pytest.raises(BadInput, match="larger than the limit of 1000"):
            loads.read_loads(saved(data))
    with pytest.raises(BadInput, match="f:1: is over the limit of 100"):
        read_trace(saved("1" * 101))


@pytest.mark.parametrize(
    ("mark", "first", "time_ms"), [("Point", 1.25, 1_500_000), ("comma", 1250, 1500)]
)
def test_decimal_mark_settles_what_a_file_leaves_open(saved, tmp_path, mark, first, time_ms):
    saved("1.250;" + "7;" * 15)
    routing = {"kind": "recorded", "loads": "f", "decimal_mark": mark}
    made = load_scenario(scenario_file(tmp_path, workload={"routing": routing}))
    assert parse_scenario(dump_scenario(made), "again").workload.routing.loads[0] == first
    saved("time;prompt;output\n0;1;1\n1,500;1;1")
    path = scenario_file(tmp_path, **only_requests({"trace": "f", "decimal_mark": mark}))
    assert load_scenario(path).workload.requests.trace.rows == f"0,1,1 {time_ms},1,1"
    with pytest.raises(BadInput, match="decimal_mark: expected point or comma"):
        load_scenario(path, ["workload.requests.decimal_mark=dot"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("workload: {steps: 10,000, tokens_per_rank: 8}", "workload: '10,000' is cut in two"),
        ("workload: {tokens_per_rank: 8,192}", "'8,192' is cut in two"),
        ("workload: {tokens_per_rank: [1,000]}", "'1,000' is cut in two"),
        ("deadlines: {step: 1,5s}", "'1,5s' is cut in two"),
        ("workload: {steps: 10.000}", "ambiguous: write 10 or 10000"),
    ],
)
def test_a_grouped_number_is_not_read_as_a_small_one(text, said):
    with pytest.raises(BadInput, match=f"^a.yaml:1: .*{said}"):
        parse_scenario(text, "a.yaml")


def test_tight_lists_and_three_decimals_in_a_time_still_load():
    text = "{topology: {ranks_per_node: 2}, workload: {tokens_per_rank: [8,192]}}"
    made = parse_scenario(text, "a.yaml", ["deadlines.step=2.000", "workload.routing=zipf"])
    assert (list(made.tokens), made.deadlines.step) == ([8, 192], 2)
    custom = ["backend=a.b:C", "backend_options.x=2.000"]
    assert "x: 2.0" in dump_scenario(parse_scenario(text, "a.yaml", custom))
