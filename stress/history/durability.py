"""Whether a run's folder will still be there when its job is over."""

import os
import re
from pathlib import Path

from stress.scenario.remote import is_uri

_ADVICE = "Give --out a shared volume or a URI such as s3://bucket/runs."
_RAY_FOLDER = re.compile(r"/session_[^/]+/runtime_resources/")


def why_it_vanishes(location: str, mounts: Path = Path("/proc/self/mountinfo")) -> str | None:
    """A warning, if the folder goes with the job or with the pod."""
    if is_uri(location):
        return None
    path = Path(location).resolve()
    if _RAY_FOLDER.search(str(path)):
        return (
            "the results will vanish with the job: they are in Ray's copy of its working "
            f"directory, which Ray deletes. {_ADVICE}"
        )
    if "KUBERNETES_SERVICE_HOST" in os.environ and (kind := _scratch_volume(path, mounts)):
        return f"the results will vanish with this pod: they are on {kind}. {_ADVICE}"
    return None


def _scratch_volume(path: Path, mounts: Path) -> str | None:
    try:
        lines = mounts.read_text(errors="replace").splitlines()
    except OSError:
        return None
    kind, depth = None, -1
    for line in lines:
        mount, _, system = line.partition(" - ")
        source, point = mount.split()[3:5]
        folder = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))
        # Of two mounts on one folder, the later hides the earlier.
        if path.is_relative_to(folder) and len(folder.parts) >= depth:
            depth = len(folder.parts)
            kinds = {"overlay": "the container's own disk", "tmpfs": "a disk in memory"}
            kind = "an emptyDir" if "~empty-dir/" in source else kinds.get(system.split()[0])
    return kind
