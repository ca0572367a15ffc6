"""Record what a release of epstress does, so that the tests hold every later version to it.

To record a release, unpack it and run this from the root of the repository:

    mkdir /tmp/release && git archive COMMIT | tar -x -C /tmp/release
    python -m tests.release.record /tmp/release

It takes a few minutes, and needs a machine on which `epstress lab` works. It writes
`recorded/VERSION/`, which the tests find by themselves. Commit that, and keep the older versions.

An archive that is already there is kept, since it is what users have on their disks. So after you
add a case to `probe.py`, run this again on each release, and only the JSON files change.
"""

import argparse
import io
import json
import re
import shlex
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.release.matching import pattern_of
from tests.release.probe import EXACT, LIVE, SURFACE, refusing_address
from tests.release.workspace import ARCHIVE, HERE, TIMEOUT_S, Workspace

# Each folder's name, the exit code that shows that it is the kind we want, and its command.
FOLDERS = [
    ("clean", 0, "run inputs/clean.yaml --label image=base"),
    ("killed", 1, "run inputs/killed.yaml"),
    ("stalled", 0, "run inputs/stalled.yaml"),
    ("corrupted", 1, "run inputs/corrupted.yaml"),
    ("requests", 0, "run inputs/requests.yaml"),
    ("own-backend", 0, "run inputs/clean.yaml --set backend=gather_backend:Gather"),
    ("not-started", 3, "run inputs/clean.yaml --address {refusing}"),
    ("repeat", 0, "run inputs/clean.yaml --repeat 5"),
    ("repeat-again", 0, "run inputs/clean.yaml --repeat 5"),
    ("failed-repeat", 1, "run inputs/killed.yaml --repeat 2"),
    ("sweep", 0, "sweep inputs/clean.yaml --vary model.dtype=bf16,fp8 --repeat 2"),
    ("shrink", 0, "shrink stored/killed --max-runs 6"),
    ("soak", 0, "soak inputs/campaign.yaml --trials 4"),
    ("failed-soak", 1, "soak inputs/failing-campaign.yaml --trials 3"),
    ("isolate", 0, "lab --nodes 2 -- {epstress} isolate inputs/clean.yaml --slow-factor 1000"),
    ("triage", 0, "triage inputs/timeout.log --scenario inputs/scenarios/from-triage.yaml"),
]
# These lose their driver to the signal, once the file is there.
CUT_SHORT = [
    ("interrupted", signal.SIGTERM, "phases/part-000003.*", "run inputs/clean.yaml {slowly}"),
    ("driver-killed", signal.SIGKILL, "phases/part-000003.*", "run inputs/clean.yaml {slowly}"),
    ("stopped-soak", signal.SIGTERM, "ledger/part-*", "soak inputs/campaign.yaml --trials 50"),
]
SLOWLY = "--set workload.steps=1M"


def main():
    parser = argparse.ArgumentParser(description="Record a release of epstress.")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("groups", nargs="*", help="Record only these groups of probe.py.")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder).resolve(), checkout)
        version = workspace.python("-m", "stress", "--version").stdout.split()[-1]
        release = HERE / "recorded" / version
        release.mkdir(parents=True, exist_ok=True)
        if not (release / ARCHIVE).exists():
            copy_inputs(workspace)
            store_folders(workspace)
            pack(workspace, release / ARCHIVE)
    for group in options.groups or (*SURFACE, *EXACT, *LIVE):
        print(f"Recording {group}.", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            seen = Workspace(Path(folder).resolve(), checkout).unpack(release).observe(group)
        write(release / f"{group}.json", group, seen)


def write(path, group, seen):
    """One line for each case or key, so that a diff shows which of them changed."""
    if group not in SURFACE:
        # What the release refused is no promise, unless refusing was the point.
        seen = {
            case: pattern_of(one, exact=group in EXACT)
            for case, one in seen.items()
            if one.get("exit") != 2 or group == "bad_input"
        }
        if bugs := [case for case, one in seen.items() if one.get("exit") == 4]:
            sys.exit(f"The release has a bug in: {', '.join(bugs)}")
    lines = (f"{json.dumps(case)}: {json.dumps(one)}" for case, one in seen.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def copy_inputs(workspace):
    inputs, checkout = workspace.folder / "inputs", workspace.checkout
    shutil.copytree(HERE / "inputs", inputs)
    shutil.copytree(checkout / "scenarios", inputs / "scenarios")
    for name in ("gather_backend.py", "timeout.log"):
        shutil.copy(checkout / "examples" / name, inputs)


def store_folders(workspace):
    with refusing_address() as refusing:
        words = {"epstress": f"{sys.executable} -m stress", "refusing": refusing, "slowly": SLOWLY}

        def arguments(name, line):
            print(f"Storing {name}.", flush=True)
            return shlex.split(f"-m stress {line.format(**words)} --out stored --run-id {name}")

        for name, code, line in FOLDERS:
            done = workspace.python(*arguments(name, line))
            if done.returncode != code:
                sys.exit(f"{name} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    for name, number, sign, line in CUT_SHORT:
        with workspace.start(*arguments(name, line)) as driver:
            deadline = time.monotonic() + TIMEOUT_S
            while not any((workspace.folder / "stored" / name).glob(sign)):
                if driver.poll() is not None or time.monotonic() > deadline:
                    driver.kill()
                    sys.exit(f"{name} never wrote {sign}.")
                time.sleep(0.05)
            driver.send_signal(number)
            driver.communicate(timeout=TIMEOUT_S)


def pack(workspace, destination):
    """Archive the inputs and the stored folders, with nothing of this machine in them."""
    places = {
        str(workspace.folder): "/srv/runs",
        str(workspace.checkout): "/srv/epstress",
        sys.prefix: "/opt/venv",
        f"{sys.base_prefix}/lib": "/opt/python/lib",
    }
    host = re.compile(rf"\b{re.escape(socket.gethostname())}\b")

    def scrub(value):
        if isinstance(value, dict):
            return {key: scrub(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(scrub, value))
        if not isinstance(value, str):
            return value
        for real, made_up in places.items():
            value = value.replace(real, made_up)
        return host.sub("node-a", value)

    with tarfile.open(destination, "w:xz") as archive:
        for path in sorted(workspace.folder.rglob("*")):
            if path.is_dir() or "__pycache__" in path.parts:
                continue
            if path.suffix == ".parquet":
                content = scrubbed_part(path, scrub)
            else:
                content = scrub(path.read_bytes().decode("latin-1")).encode("latin-1")
            member = tarfile.TarInfo(str(path.relative_to(workspace.folder)))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def scrubbed_part(path, scrub):
    """A part that needs no change keeps its bytes, and any other keeps its schema."""
    schema, rows = pq.read_schema(path), pq.ParquetFile(path).read().to_pylist()
    scrubbed = scrub(rows)
    for row in scrubbed:
        if row.get("env"):
            row["env"] = [pair for pair in row["env"] if pair[0] in ("RANK", "GLOO_SOCKET_IFNAME")]
    if scrubbed == rows:
        return path.read_bytes()
    sink = io.BytesIO()
    table = pa.Table.from_pylist(scrubbed, schema)
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return sink.getvalue()


if __name__ == "__main__":
    main()
