import json

import pytest

from stress import cli


@pytest.fixture
def report(capsys, monkeypatch):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["epstress", "report", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def traced(report, tmp_path):
    def call(folder):
        report(folder, "--trace", tmp_path / "trace.json")
        return json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    return call
