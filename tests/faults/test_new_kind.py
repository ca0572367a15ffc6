"""The fault in docs/extending.md, added to a copy of the package as one module and nothing else."""

import re
import shutil

import pytest
import yaml

from tests.extended import Extended
from tests.running import ROOT

FAULT = {"kind": "exit", "rank": 1, "step": 2, "code": 3}


@pytest.fixture(scope="module")
def epstress(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("stress", "scenarios"):
        shutil.copytree(ROOT / name, folder / name)
    page = (ROOT / "docs/extending.md").read_text()
    (module,) = re.findall(r"```python\n(# stress/faults/exit\.py\n.*?)```", page, re.DOTALL)
    (folder / "stress/faults/exit.py").write_text(module)
    return Extended(folder)


def test_list_shows_it(epstress):
    assert epstress.listed("faults")["exit"] == "Ends the rank's process with exit `code`."


def test_check_knows_its_keys(epstress):
    assert epstress.json("check", epstress.file(faults=[FAULT]))["violations"] == []
    refused = epstress("check", epstress.file(faults=[{**FAULT, "cod": 3}]))
    assert refused.returncode == 2 and "Did you mean 'code'?" in refused.stderr


def test_the_schema_has_it(epstress):
    editor = epstress.editor()
    assert editor.is_valid({"faults": [FAULT]})
    assert not editor.is_valid({"faults": [{**FAULT, "code": "three"}]})


def test_a_soak_places_it_and_expects_what_it_declares(epstress):
    campaign = epstress.file(soak={"faults": {"exit": 1}})
    soak = epstress.json("soak", campaign, "--trials", 2)
    # A soak passes only if its fault was drawn, fired and ended as expected.
    assert (soak["verdict"], soak["findings"]) == ("pass", [])


def test_shrink_keeps_it_and_moves_it(epstress):
    harmless = {"kind": "delay", "rank": 0, "step": 1, "duration": "1ms"}
    run = epstress.json("run", epstress.file(faults=[harmless, FAULT]), code=1)
    assert (run["failure"]["kind"], run["injected"]) == ("process_died", True)
    smallest = epstress.json("shrink", run["path"], "--max-runs", 12)["scenario"]
    (fault,) = yaml.safe_load((epstress.folder / smallest).read_text())["faults"]
    assert (fault["kind"], fault["code"], fault["step"]) == ("exit", 3, 0)
