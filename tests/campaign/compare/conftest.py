"""The two sides of a comparison, and the comparison itself."""

import io
import json

import pytest
from rich.console import Console

from stress.campaign.compare.campaign import Rules, compare
from stress.history.reader import Folder
from stress.report.terminal.compare import print_comparison


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


@pytest.fixture
def judge(base, new):
    def judged(**rules):
        result = compare(Folder.at(str(base)), Folder.at(str(new)), Rules(**rules))
        screen = io.StringIO()
        print_comparison(result, Console(file=screen))
        assert screen.getvalue().startswith(f"{result.verdict.upper()}  {result.reason}")
        return json.loads(json.dumps(result.as_json(), allow_nan=False))

    return judged
