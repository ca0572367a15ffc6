"""Back ends that another distribution installs through the entry point `epstress.backends`."""

import subprocess
import sys

import pytest
import yaml

from tests.extended import Extended

DISTRIBUTIONS = {
    "gather_ep": {
        "gather": "examples.gather_spec:GatherSpec",
        "picky": "picky_spec:PickySpec",
        "twice": "examples.gather_spec:GatherSpec",
    },
    "broken_ep": {
        "missing": "no_such_module:Spec",
        "wrong": "json:JSONDecoder",
        "twice": "picky_spec:PickySpec",
        "gloo": "no_such_module:Spec",
    },
}
PICKY = """
from examples.gather_spec import GatherSpec
from stress.api import Violation

class PickySpec(GatherSpec):
    def limits(self, scenario):
        if scenario.model.hidden < 256:
            yield Violation("hidden", "model.hidden", "is too small", "use 256")
"""


@pytest.fixture(scope="module")
def epstress(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "picky_spec.py").write_text(PICKY)
    for name, entries in DISTRIBUTIONS.items():
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        lines = "".join(f"{key} = {value}\n" for key, value in entries.items())
        (info / "entry_points.txt").write_text(f"[epstress.backends]\n{lines}")
    return Extended(site)


def test_list_shows_it_beside_the_built_in_and_the_broken(epstress):
    listed = epstress.listed("backends")
    assert listed["gather"] == "all-gather and all-reduce, on CPUs"
    assert listed["gloo"] == "torch.distributed over TCP, on CPUs"
    assert listed["missing"].startswith("cannot load the back end missing")


def test_check_knows_its_options_and_limits(epstress):
    small = epstress.file(backend="Gather", backend_options={"max_gathered_rows": 31})
    (violation,) = epstress.json("check", small, code=1)["violations"]
    assert violation["message"] == "32 gathered rows are more than 31"
    refused = epstress("check", small, "--set", "backend_options.max_gatherd_rows=1k")
    assert refused.returncode == 2 and "Did you mean 'max_gathered_rows'?" in refused.stderr


def test_the_schema_has_its_options(epstress):
    editor = epstress.editor()
    assert editor.is_valid({"backend": "gather", "backend_options": {"max_gathered_rows": "1k"}})
    assert not editor.is_valid({"backend": "gather", "backend_options": {"num_sms": 2}})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "(distribution broken_ep): ModuleNotFoundError: No module named"),
        ("wrong", "it is not a subclass of stress.api.BackendSpec"),
        ("twice", "the back end twice is installed more than once"),
        ("gathr", "Did you mean 'gather'?"),
    ],
)
def test_a_broken_entry_point_is_bad_input_when_it_is_used(epstress, name, message):
    refused = epstress("check", epstress.file(backend=name))
    assert refused.returncode == 2 and message in refused.stderr


def test_specs_and_faults_are_found_without_torch(epstress):
    program = """
import sys
from stress.backends.registry import usable_backends
print("gather" in usable_backends(), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=epstress.env, text=True)
    assert printed.split() == ["True", "False"]


def test_a_soak_runs_it_within_its_limits(epstress):
    vary = {"workload.tokens_per_rank": [16, 4096]}
    campaign = epstress.file(backend="gather", soak={"vary": vary})
    refused = epstress("soak", campaign, "--trials", 1)
    assert refused.returncode == 2 and "8192 gathered rows are more than 4096" in refused.stderr
    vary["workload.tokens_per_rank"] = [16]
    campaign = epstress.file(backend="gather", soak={"vary": vary})
    soak = epstress.json("soak", campaign, "--trials", 2)
    assert (soak["verdict"], soak["trials"]) == ("pass", 2)


def test_shrink_stays_within_its_limits(epstress):
    kill = {"kind": "kill", "rank": 1}
    workload = {"steps": 1, "tokens_per_rank": 1}
    scenario = epstress.file(
        backend="picky", model={"hidden": 512}, workload=workload, faults=[kill]
    )
    run = epstress.json("run", scenario, code=1)
    assert (run["backend"], run["failure"]["kind"]) == ("picky", "process_died")
    smallest = epstress.json("shrink", run["path"])["scenario"]
    kept = yaml.safe_load((epstress.folder / smallest).read_text())
    assert (kept["backend"], kept["model"]["hidden"]) == ("picky", 256)
