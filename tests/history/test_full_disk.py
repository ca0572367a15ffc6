import os
import subprocess
from pathlib import Path

import pytest

from stress.history.reader import Folder
from stress.history.records import FaultRow
from stress.history.store import Store
from stress.history.writer import HistoryWriter
from tests.running import ROOT, command


def test_a_disk_that_fills_keeps_what_was_written_and_the_rest_goes_elsewhere(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    history = HistoryWriter(Store(str(tmp_path / "out"), "run"), "run")
    history.append([FaultRow(fault=0, kind="kill", event="armed", time_s=0.0)])
    history.put_verdict({"format": 1, "verdict": "inconclusive"})
    history.start()
    # Every write to this device fails as on a full disk.
    monkeypatch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
    (tmp_path / f"out/run/faults/.part-000001.parquet.{os.getpid()}.tmp").symlink_to("/dev/full")
    history.append([FaultRow(fault=0, kind="kill", event="fired", time_s=1.0)])
    history.put_verdict({"format": 1, "verdict": "pass"})
    assert not history.close()
    (rest,) = tmp_path.glob("epstress-unsent-*/run")
    assert f"No space left on device. The rest is in {rest}" in history.error
    seen = [
        (folder.verdict["verdict"], folder.table("faults")["event"].to_pylist())
        for folder in (Folder.open(history.location), Folder.open(str(rest)))
    ]
    assert seen == [("inconclusive", ["armed"]), ("pass", ["fired"])]


@pytest.mark.parametrize("arguments", [("check", "skewed", "--json"), ("query", "--list")])
def test_output_to_a_full_disk_is_a_message_and_no_bug(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command(*arguments), cwd=ROOT, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr.endswith(b"error: the output cannot be written: No space left on device\n")


def test_a_run_that_cannot_write_at_all_leaves_its_name_free(tmp_path, monkeypatch):
    history = HistoryWriter(Store(str(tmp_path), "run"), "run")
    monkeypatch.setattr(Path, "write_bytes", lambda *_: os.write(-1, b""))
    history.start()
    assert history.error and not list(tmp_path.iterdir())
