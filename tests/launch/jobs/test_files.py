"""What is uploaded for a job must load there as it does here, and nothing else may go along."""

import pytest

from stress.errors import BadInput
from stress.launch.jobs.files import MAX_BYTES, Upload
from stress.scenario.loading import load_scenario

SCENARIO = "backend: mine.exchange:Mine\nworkload:\n  requests: {trace: ../träces/a b.csv}\n"


@pytest.fixture
def upload(tmp_path):
    files = {
        "ci/keys.txt": "private",
        "ci/.gitignore": "*",
        "ci/loads.csv": ",".join(["1"] * 256),
        "ci/mine/exchange.py": "",
        "ci/mine/weights.bin": "",
        "ci/results/old/scenario.yaml": "name: old",
        "träces/a b.csv": "time,input_length,output_length\n0,5,2\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return Upload(tmp_path / "ci", tmp_path / "upload")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_scenario_loads_from_the_upload_alone(upload, tmp_path, monkeypatch, encoding, absolute):
    path = tmp_path / "ci/gate.yaml"
    path.write_text(SCENARIO, encoding, newline="\r\n")
    setting = "workload.routing={kind: recorded, loads: loads.csv}"
    monkeypatch.chdir(tmp_path / "ci")
    here = load_scenario(path, [setting])
    word = upload.add_argument(str(path) if absolute else "gate.yaml")
    upload.add_setting(setting)
    monkeypatch.chdir(upload.folder / upload.start_in)
    for folder in ("ci", "träces"):
        (tmp_path / folder).rename(tmp_path / f"{folder}-gone")
    assert load_scenario(word, [setting]) == here
    sent = {file.name for file in upload.folder.rglob("*") if file.is_file()}
    assert sent == {"gate.yaml", "a b.csv", "loads.csv", "exchange.py"}
    assert (upload.folder / "mine/exchange.py").exists()


def test_only_a_relative_folder_is_a_local_one(upload, tmp_path):
    for word in ("frozen-rank", "s3://bucket/run", str(tmp_path / "ci/results/old"), "x" * 999):
        assert (upload.add_argument(word), upload.files) == (word, [])
    assert upload.add_argument("results/old") == "results/old"
    assert [file.name for file in upload.files] == ["scenario.yaml"]


def test_a_file_that_ray_might_refuse_is_named(upload, tmp_path):
    with (tmp_path / "ci/huge.csv").open("w") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(BadInput, match=r"huge\.csv: a job's files may have 100 MiB"):
        upload.add_setting("workload.requests.trace=loads.csv,huge.csv")
