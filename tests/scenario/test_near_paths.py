import pytest

from stress.errors import BadInput
from stress.history.reader import Folder
from stress.scenario.campaign_loading import read_campaign
from stress.scenario.loading import load_scenario


@pytest.mark.parametrize(
    ("read", "typed", "ending"),
    [
        (load_scenario, "skw.yaml", "Did you mean 'skew.yaml'?"),
        (load_scenario, "skew", "Did you mean 'skew.yaml'?"),
        (load_scenario, "first", "Did you mean 'results/first'?"),
        (load_scenario, "frozen_rank", "Did you mean 'frozen-rank'?"),
        (load_scenario, "./new.yaml", "built-in scenario."),
        (load_scenario, "x" * 5000 + "/a.yaml", "built-in scenario."),
        (read_campaign, "skwe.yaml", "Did you mean 'skew.yaml'?"),
        (Folder.open, "first", "no such folder. Did you mean 'results/first'?"),
        (Folder.open, "results/frist", "no such folder. Did you mean 'results/first'?"),
        (Folder.open, "results/second", "no such folder"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else value.__name__,
)
def test_a_wrong_path_is_answered_with_a_near_one(tmp_path, monkeypatch, read, typed, ending):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "skew.yaml").touch()
    (tmp_path / "results/first").mkdir(parents=True)
    with pytest.raises(BadInput) as raised:
        read(typed)
    assert str(raised.value).endswith(ending)
