"""`--out` as a URI, against an S3 server on loopback that can be made slow or absent."""

import json
import logging
import threading
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from moto.server import create_backend_app
from pyarrow import fs
from werkzeug.serving import make_server

from stress.errors import BadInput
from stress.history.durability import why_it_vanishes
from stress.history.records import FaultRow
from stress.history.store import Store
from stress.history.writer import HistoryWriter
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import load_scenario
from stress.scenario.remote import Uri
from tests.running import scenario


class S3:
    def __init__(self):
        self._application = create_backend_app("s3")
        self.answering = threading.Event()
        self.answering.set()
        self.port = 0
        self.start()
        self.query = f"scheme=http&endpoint_override=127.0.0.1:{self.port}&region=us-east-1"
        self.files = fs.FileSystem.from_uri(self.uri("bucket") + "&allow_bucket_creation=true")[0]
        self.files.create_dir("bucket")

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def uri(self, path):
        return f"s3://name:hunter2@{path}?{self.query}"

    def read(self, path):
        with self.files.open_input_stream(path) as file:
            return file.read()

    def _answer(self, environment, respond):
        self.answering.wait()
        return self._application(environment, respond)


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = S3()
    yield server
    server.stop()


def fault(index):
    return FaultRow(fault=index, kind="kill", event="armed", time_s=0.0)


def test_ranks_finish_while_the_store_hangs_and_the_run_is_whole_and_replays(
    s3, cluster, monkeypatch
):
    wanted, steps_while_hung = scenario(workload={"steps": 30}), []

    def on_progress(progress):
        if not s3.answering.is_set():
            steps_while_hung.append(progress.steps)
        elif not steps_while_hung:
            s3.answering.clear()

    # The store comes back only once the ranks are gone.
    close = HistoryWriter.close
    monkeypatch.setattr(HistoryWriter, "close", lambda *a: s3.answering.set() or close(*a))
    options = Options(out=s3.uri("bucket/runs"), run_id="hung")
    result = run_scenario(wanted, options, cluster, Interrupt(), on_progress)
    assert (result["verdict"], result["steps_completed"]) == ("pass", 30)
    assert steps_while_hung[0] == 0
    assert result["path"] == f"s3://bucket/runs/hung?{s3.query}"
    stored = s3.read("bucket/runs/hung/verdict.json")
    assert json.loads(stored) == result and b"hunter2" not in stored
    traffic = pq.read_table("bucket/runs/hung/traffic", filesystem=s3.files)
    assert sum(traffic["rows"].to_pylist()) == result["checks"]["rows"] > 0
    assert load_scenario(s3.uri("bucket/runs/hung")) == wanted
    assert load_scenario(s3.uri("bucket/runs/hung/scenario.yaml")) == wanted
    with pytest.raises(BadInput, match="exists already"):
        run_scenario(wanted, options, cluster, Interrupt())


def test_a_store_that_is_away_when_the_run_ends_loses_nothing(s3):
    history = HistoryWriter(Store(s3.uri("bucket"), "away"), "away")
    history.start()
    s3.stop()
    for index in range(3):
        history.append([fault(index)])
        assert not history.flush()
    history.put_verdict({"verdict": "pass"})
    threading.Timer(1.5, s3.start).start()
    assert history.close(), history.error
    faults = pq.read_table("bucket/away/faults", filesystem=s3.files)
    assert sorted(faults["fault"].to_pylist()) == [0, 1, 2]
    assert json.loads(s3.read("bucket/away/verdict.json")) == {"verdict": "pass"}


def test_what_a_store_never_takes_is_kept_on_disk(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    history = HistoryWriter(Store(s3.uri("bucket"), "gone"), "gone")
    history.start()
    s3.stop()
    history.append([fault(7)])
    history.put_verdict({"verdict": "pass"})
    try:
        assert not history.close(0.5)
    finally:
        s3.start()
    (rescued,) = tmp_path.glob("*/gone")
    assert f"The rest is in {rescued}" in history.error
    assert pq.read_table(rescued / "faults")["fault"].to_pylist() == [7]
    assert s3.files.get_file_info("bucket/gone/verdict.json").type == fs.FileType.NotFound


def test_a_destination_that_cannot_be_written_is_refused_before_ray_starts(s3):
    class NoCluster:
        address, embedded = None, True

    for out in (s3.uri("no-such-bucket/runs"), "nosuch://name:hunter2@x/y", "file://host/x"):
        with pytest.raises(BadInput, match=r"cannot be written|three slashes") as refusal:
            run_scenario(scenario(), Options(out=out), NoCluster(), Interrupt())
        assert "hunter2" not in str(refusal.value)
    s3.stop()
    began_s = time.monotonic()
    try:
        with pytest.raises(BadInput, match="cannot be written"):
            Store(s3.uri("bucket"), "unreachable")
    finally:
        s3.start()
    assert time.monotonic() - began_s < 25


def test_a_missing_run_is_bad_input(s3):
    with pytest.raises(BadInput, match=r"^s3://bucket/none\?.*no such file or run"):
        load_scenario(s3.uri("bucket/none"))


def test_a_file_uri_is_a_folder(tmp_path):
    Store((tmp_path / "a b").as_uri(), "run").put("logs/x", b"1")
    assert (tmp_path / "a b/run/logs/x").read_bytes() == b"1"


def test_on_a_filesystem_with_folders_a_file_is_moved_into_place():
    store = Store("mock:///runs", "run")
    for data in (b"1", b"22"):
        store.put("logs/x", data)
    files = store._folder._system.get_file_info(fs.FileSelector("runs", recursive=True))
    assert [(one.path, one.size) for one in files if one.is_file] == [("runs/run/logs/x", 2)]


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://key:se/cr@et@bucket/a", "s3://bucket/a"),
        ("abfs://container@account.example/a?sv=1&sig=x", "abfs://container@account.example/a"),
        ("hdfs://name-node:8020/a", "hdfs://name-node:8020/a"),
    ],
)
def test_credentials_are_not_shown(uri, shown):
    assert str(Uri.parse(uri)) == shown


MOUNTS = """\
1 0 0:1 / / rw - overlay overlay rw
2 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/logs /scratch rw - ext4 /dev/sda1 rw
3 1 0:5 / /shared\\040runs rw shared:1 - nfs4 filer:/runs rw
"""


@pytest.mark.parametrize(
    ("location", "in_pod", "said"),
    [
        ("/tmp/ray/session_1/runtime_resources/working_dir_files/p/results", False, "the job"),
        ("/home/me/results", True, "the container's own disk"),
        ("/scratch/results", True, "an emptyDir"),
        ("/shared runs/results", True, None),
        ("/home/me/results", False, None),
        ("s3://bucket/results", True, None),
    ],
)
def test_a_vanishing_destination_is_called_out(location, in_pod, said, tmp_path, monkeypatch):
    mounts = Path(tmp_path, "mountinfo")
    mounts.write_text(MOUNTS)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    warning = why_it_vanishes(location, mounts)
    assert warning is None if said is None else said in warning
