import re

import pytest

from stress.errors import BadInput
from stress.runner.fault_scheduler import refuse_faults
from stress.runner.folder import stored_scenario
from stress.scenario.loading import dump_scenario, parse_scenario
from tests.running import merged, scenario
from tests.serving import server_scenario

STARTED = {"server": {"command": "vllm serve m"}}
URL = {"command": None, "url": "http://127.0.0.1:8000"}


def fault(kind, **keys):
    return {"faults": [{"kind": kind, "rank": 0, "at": 0, **keys}]}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"backend": "nccl"}, "backend: describes the synthetic ranks"),
        ({"workload": {"steps": 5}}, "give workload.duration"),
        ({"server": {"url": "http://h"}}, "either the command that starts it, or its url"),
        ({"server": URL | {"url": "http://user:word@h"}}, "EPSTRESS_API_KEY"),
        ({"server": URL | {"plugin": True}}, "needs a command"),
        ({"server": {"engine": "sglang", "plugin": True}}, "for vllm only"),
        ({"server": {"command": ["a", "b"]}, "topology": {"nodes": 3}}, "one for each of 3"),
        (fault("hang"), "set server.plugin: true"),
        (fault("kill") | {"server": URL}, "needs a server that epstress starts"),
        (fault("kill", at=None), "give a time within the load's 0.5 s"),
        (fault("kill", at="1s"), "give a time within"),
        (fault("kill", step=3), "takes no step on a server"),
        (fault("freeze", phase="combine"), "takes no phase on a server"),
        (fault("skip", phase="experts") | {"server": {"plugin": True}}, "sync, dispatch, combine"),
        (fault("kill", rank=4) | {"topology": {"ranks_per_node": 4}}, "there is no rank 4"),
        (fault("trap"), "acts only on the synthetic ranks"),
        ({"faults": [{"kind": "partition", "node": 0, "at": 0}]}, "there is only one"),
    ],
)
def test_what_cannot_work_on_a_server_is_refused(changes, said):
    with pytest.raises(BadInput, match=re.escape(said)):
        server_scenario(**merged(STARTED, changes))


@pytest.mark.parametrize(
    "changes",
    [
        fault("kill"),
        {"faults": [{"kind": "corrupt", "rank": 0, "duration": "1s"}]},
        {"expect": {"server": {"hung_requests": 0}}},
        {"workload": {"tokens_per_rank": 128, "requests": {"cancel": 0.5}}},
    ],
)
def test_the_keys_of_a_server_are_refused_without_one(changes):
    with pytest.raises(BadInput, match="server"):
        scenario(**changes)


@pytest.mark.parametrize("topology", [{}, {"ranks_per_node": 8}])
def test_a_stored_scenario_loads_again_and_still_leaves_the_ranks_open(topology):
    changes = fault("hang", rank=7, phase="dummy_batch") | {"topology": topology}
    server = {"command": ["a", "b"], "plugin": True}
    burst = {"requests": {"burst": {"size": 4, "every": "1m"}}}
    first = server_scenario(server=server, workload=burst, **changes)
    again = parse_scenario(dump_scenario(first), "again.yaml")
    assert again == first and again.knows_ranks == bool(topology)
    assert (again.topology.nodes, again.workload.requests.burst.every) == (2, 60)


def test_a_command_needs_permission_and_is_stored_without_its_secrets():
    words = "HF_TOKEN=hunter2 MODE=x vllm serve m --api-key 'a b' --max-tokens=5 --hf-token $T"
    loaded = server_scenario(server={"command": words})
    with pytest.raises(BadInput, match="--allow-commands"):
        refuse_faults(loaded, allow_commands=False, embedded=True)
    assert parse_scenario(stored_scenario(loaded)[0], "stored.yaml").server.command == [
        'HF_TOKEN="$HF_TOKEN" MODE=x vllm serve m --api-key "$EPSTRESS_API_KEY" '
        "--max-tokens=5 --hf-token $T"
    ]
