"""A release check in pytest. Run it with `pytest examples/test_release.py`."""

from stress import api


def test_a_dead_rank_is_named(tmp_path):
    result = api.run(
        "death-in-dispatch",
        {"model.hidden": 128},
        out=tmp_path,
        labels={"image": "candidate"},
    )

    # Only a pass is true. A fault that never fired, or a run that did not start, is not.
    assert result, result.reason
    assert result.failure.kind == "process_died"
    assert result.culprit.ranks == [2]

    # The same, from the folder that it left.
    again = api.load(result.path)
    assert again.culprit == result.culprit
    assert "fired" in again.table("faults")["event"].to_pylist()
