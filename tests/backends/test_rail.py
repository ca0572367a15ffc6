import pytest

from stress.errors import BadInput
from tests.running import scenario

RAIL = {"route": "rail", "topology": {"nodes": 3, "ranks_per_node": 2}}


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"dtype": "fp8"}, "workload": {"overlap": "two_batch"}},
        {"workload": {"tokens_per_rank": [0, 1, 0, 0, 33, 2]}},
        {"workload": {"routing": {"kind": "hot_rank", "rank": 3}}},
        {"topology": {"nodes": 1, "ranks_per_node": 3}},
        {"topology": {"nodes": 3, "ranks_per_node": 1}},
    ],
)
def test_every_row_arrives_and_returns(run, changes):
    run(**{**RAIL, **changes}).assert_clean()


@pytest.mark.parametrize(("sender", "receiver", "hop"), [(5, 1, "rail"), (2, 3, "node")])
def test_a_timeout_names_the_hop_and_only_the_peer_whose_message_vanished(
    run, sender, receiver, hop
):
    drop = {"kind": "drop", "from_rank": sender, "to_rank": receiver, "step": 3}
    result = run(**RAIL, faults=[drop], backend_options={"timeout": "4s"})
    assert result["failure"]["kind"] == "collective_timeout"
    rows = result.rows("failures", source="exception")
    assert {row["step"] for row in rows} == {3}
    said = f"epstress rail timeout: rank {receiver}, hop dispatch_{hop}, awaited rank {sender}"
    assert f"TimeoutError: {said}\n" in result.log(receiver) + "\n"


@pytest.mark.parametrize(
    ("sender", "receiver", "message"),
    [(0, 3, "only through rank 2. Drop 0 to 2, or 2 to 3"), (1, 1, "no message to itself")],
)
def test_a_drop_that_no_message_would_meet_is_refused(sender, receiver, message):
    with pytest.raises(BadInput, match=message):
        scenario(**RAIL, faults=[{"kind": "drop", "from_rank": sender, "to_rank": receiver}])
