"""A campaign around a launch's scenario: its shapes stay, and load and faults are drawn."""

from dataclasses import replace
from typing import Any

from stress.deployment.draft import Draft
from stress.deployment.scenario_values import ScenarioValue

_LAYERS = 4
_ROUTINGS: tuple[dict[str, Any], ...] = (
    {"kind": "uniform"},
    {"kind": "hot_experts", "experts": 4},
    {"kind": "hot_rank"},
    {"kind": "moving_hotspot"},
)
_BATCHES = {"full": 3, "ragged": 3, "one_empty": 2, "one_full": 1, "single": 1}
_FAULTS = {
    "none": 12,
    "delay": {"weight": 3, "duration": {"min": "1ms", "max": "1s"}},
    "pause": {"kind": "freeze", "weight": 2, "duration": {"min": "100ms", "max": "5s"}},
    "sm_contention": {"weight": 2, "duration": {"min": "1ms", "max": "500ms"}},
    "compile": {"weight": 2, "duration": {"min": "100ms", "max": "8s"}},
    "kill": 2,
    "freeze": 1,
    "hang": 1,
    "skip": 1,
    "corrupt": 1,
}
_SERVER_FAULTS = {"none": 12, "pause": _FAULTS["pause"], "kill": 1, "freeze": 1}


def campaign_draft(scenario: Draft) -> Draft:
    is_a_server = "server.engine" in scenario.values
    drawn = _of_a_server() if is_a_server else _of_synthetic_ranks(scenario.values)
    return replace(scenario, values=scenario.values | drawn)


def _of_a_server() -> dict[str, ScenarioValue[Any]]:
    return {
        "workload.duration": ScenarioValue("2m", "of one trial"),
        "soak.duration": ScenarioValue("1h"),
        "soak.vary.workload.requests.rate": ScenarioValue([0.5, 4, 32], "in requests a second"),
        "soak.faults": ScenarioValue(_SERVER_FAULTS, "by weight. After a lethal one, it restarts"),
    }


def _of_synthetic_ranks(base: dict[str, ScenarioValue[Any]]) -> dict[str, ScenarioValue[Any]]:
    values: dict[str, ScenarioValue[Any]] = {}
    routing = base["workload.routing"].value
    groups = {key: value for key, value in routing.items() if key == "group_limited"}
    values["model.layers"] = ScenarioValue(_LAYERS, "enough to reuse each buffer, for more trials")
    values["soak.duration"] = ScenarioValue("1h")
    why = "for a planned hang. Under auto, one in a first long prompt would take minutes"
    values["soak.stall_deadline"] = ScenarioValue("30s", why)
    values["soak.vary.workload.steps"] = ScenarioValue({"min": 50, "max": 2000})
    values["soak.vary.workload.routing"] = ScenarioValue(
        [routing, *(r | groups for r in _ROUTINGS)]
    )
    if rate := base.get("workload.requests.rate"):
        rates = [float(f"{rate.value * share:.2g}") for share in (0.02, 0.25, 1)]
        why = "from mostly idle ranks to full batches"
        values["soak.vary.workload.requests.rate"] = ScenarioValue(rates, why)
    else:
        values["soak.batches"] = ScenarioValue(_BATCHES, "by weight, against the capacity")
    faults = _FAULTS | ({"late_switch": 1} if "workload.rebalance.every" in base else {})
    values["soak.faults"] = ScenarioValue(faults, "by weight. A lethal one must be contained")
    return values
