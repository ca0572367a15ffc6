"""`deadlines.step: auto`: its rules on made-up reports, and then on real ranks."""

import pytest

from stress.errors import BadInput
from stress.markers import position as at
from stress.markers.gaps import StepGap
from stress.markers.load import Load
from stress.markers.position import Point, Stage
from stress.markers.status import RankStatus
from stress.runner.auto_deadline import AutoDeadline
from stress.scenario.loading import parse_scenario
from stress.targets.reports import NodeReport, NodeTiming
from tests.gpu import on_gpu
from tests.running import scenario

AUTO = {"step": "auto"}
DECODE = Load(tokens=7, decode_keys=999)


def prefill(keys):
    return Load(tokens=1023, prefills=1, prefill_pairs=1024 * keys - 1, prefill_keys=keys - 1)


class Run:
    """Two nodes of one rank each, which have seen these steps."""

    def __init__(self, *gaps, hosts=1, **changes):
        under_test = scenario(topology={"ranks_per_node": 1}, deadlines=AUTO, **changes)
        self._auto, self._gaps = AutoDeadline(under_test, hosts), tuple(StepGap(*g) for g in gaps)

    def still(
        self, nodes=((10, 1, 1),) * 2, load=DECODE, step=5, point=Point.ATTENTION_ENTER, **more
    ):
        """Each of `nodes` is when it reported, how long it had been idle, and how much counted."""
        for node, (time_s, idle_s, counted_s) in enumerate(nodes):
            timing = NodeTiming(
                progress_s=round(time_s - idle_s, 6),
                idle_s=idle_s,
                counted_s=counted_s,
                gaps=self._gaps,
                has_a_new_shape=more.get("new_shape", False),
            )
            # A busy agent stamps its report some time before or after it has read the markers.
            self._auto.take(NodeReport(node=node, time_s=1.01 * time_s, ranks=[], timing=timing))
        statuses = [
            RankStatus(0, position=at.pack(Stage.STEPS, step, 0, point), load=load),
            RankStatus(1, position=at.pack(Stage.STEPS, step, 0, Point.COMBINE_ENTER)),
        ]
        return self._auto.measure(statuses, min(n[1] for n in nodes), more.get("undone", ()))


def test_a_long_prompt_is_allowed_more_than_a_decode_step_and_does_not_slow_the_next():
    assert [Run().still(load=load).deadline_s for load in (DECODE, prefill(1024))] == [30, 300]
    assert Run((DECODE, 0.002)).still(load=prefill(1024)).deadline_s == 300
    run = Run((DECODE, 0.002), (prefill(1024), 0.2))
    loads = (prefill(512), prefill(1024), prefill(8192), DECODE)
    assert [run.still(load=load).deadline_s for load in loads] == pytest.approx([2, 2, 16, 0.5])
    # Once attention is over, only the number of tokens matters.
    assert run.still(load=prefill(8192), point=Point.EXPERTS_ENTER).deadline_s == pytest.approx(2)


@pytest.mark.parametrize(
    ("nodes", "stalls"),
    [
        ([(10, 0.7, 0.6), (10, 0.7, 0.6)], True),
        # One node's ranks had no core.
        ([(10, 20, 20), (10, 20, 0.4)], False),
        ([(40, 31, 31), (40, 31, 0)], True),
        # Each stood still for long enough, but not at the same time.
        ([(10, 0.7, 0.7), (10.4, 0.7, 0.7)], False),
    ],
)
def test_only_time_that_counts_on_every_node_makes_a_stall(nodes, stalls):
    assert (Run((DECODE, 0.002)).still(nodes).share >= 1) == stalls


def test_a_pause_raises_the_deadline_only_once_it_has_ended():
    run = Run((DECODE, 0.002))
    assert run.still([(9.9, 0.302, 0.302)] * 2).deadline_s == 0.5
    assert run.still([(10, 0.402, 0.402)] * 2).deadline_s == 0.5
    assert run.still([(11, 0, 0)] * 2).deadline_s == pytest.approx(1.6)


def test_what_may_take_long_in_a_sound_run_is_waited_for():
    step = (DECODE, 0.002)
    assert Run(step).still(new_shape=True).deadline_s == 30
    assert Run(step).still(point=Point.REBALANCE_ENTER).deadline_s == 30
    in_a_call = [Run(step, hosts=n).still(point=Point.COMBINE_ENTER).deadline_s for n in (1, 2)]
    assert (in_a_call, Run(step, hosts=2).still().deadline_s) == ([0.5, 10], 0.5)


def test_a_fault_that_ends_is_waited_out_and_then_forgotten():
    run = Run((DECODE, 0.002), faults=[{"kind": "freeze", "rank": 0, "step": 3, "duration": 5}])
    seen = [(1, ()), (2, ()), (3, ()), (4, [0]), (5, [0]), (6, [0])]
    deadlines = [run.still(step=step, undone=undone).deadline_s for step, undone in seen]
    assert deadlines == [0.5, 30, 30, 30, 30, 0.5]


def test_auto_is_stored_as_written_and_a_server_refuses_it():
    assert scenario(deadlines={"step": " Auto"}).as_data()["deadlines"]["step"] == "auto"
    with pytest.raises(BadInput, match=r"deadlines\.step: expected a time .* or auto, got 'fast'"):
        scenario(deadlines={"step": "fast"})
    with pytest.raises(BadInput, match=r"deadlines\.step: auto follows the synthetic ranks"):
        parse_scenario("server: {engine: vllm, command: x}\ndeadlines: {step: auto}", "s.yaml")


def test_real_ranks_sit_out_a_pause_and_a_hang_is_named_under_a_short_deadline(run):
    faults = [
        {"kind": "freeze", "rank": 1, "step": 2, "duration": "1s"},
        {"kind": "freeze", "rank": 2, "step": 35},
    ]
    # However fast the steps are, the driver hears of the first fault's end before the second.
    workload = {"steps": 36, "idle": {"every": 10, "duration": "0.4s"}}
    result = run(faults=faults, workload=workload, model={"layers": 1}, deadlines=AUTO)
    assert (result.finding, result["failure"]["step"]) == (("stall", [2]), 35)
    deadline = result["deadline"]
    assert (deadline["key"], deadline["auto"]) == ("step", True)
    assert (
        deadline["seconds"] + deadline["excused_s"] <= result["failure"]["detected_after_s"] + 0.3
    )
    assert deadline["seconds"] < 30


def test_neither_an_idle_gap_nor_a_librarys_own_compiler_is_a_stall(run):
    workload = {"steps": 20, "idle": {"every": 12, "duration": "1.2s"}}
    backend = "tests.runner.compiling:RunsACompiler"
    result = run(backend=backend, workload=workload, model={"layers": 1}, deadlines=AUTO)
    result.assert_clean()
    assert max(row["duration_s"] or 0 for row in result.rows("phases", phase="dispatch")) > 1.2


@pytest.mark.gpu
def test_on_a_gpu_a_compile_is_borne_and_a_spinning_kernel_is_named(run):
    faults = [
        {"kind": "compile", "rank": 0, "step": 2, "duration": "1s"},
        {"kind": "hang", "rank": 1, "step": 300},
    ]
    changes = {"workload": {"steps": 301, "cuda_graph": True}, "topology": {"ranks_per_node": 2}}
    result = run(**on_gpu("deepep-ll", faults=faults, **changes), deadlines=AUTO)
    assert (result.finding, result["failure"]["step"]) == (("stall", [1]), 300)
    assert [fault["fired"] for fault in result["faults"]] == [True, True]
    assert result["deadline"]["seconds"] < 30, result["deadline"]
