"""Compiles the native parts on first use, against the installed headers, and keeps the results."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stress.errors import CannotStart

NATIVE = Path(__file__).with_name("native")
_COMPILE_S = 100


@dataclass(frozen=True)
class Library:
    """One whose host functions have a stand-in."""

    name: str
    # The variables that DeepEP's own build reads to find it.
    variables: tuple[str, ...]
    # The header with its version, and the macros there.
    version_header: str
    version_macros: tuple[str, str, str]
    # The releases whose structures the stand-in knows, as major and minor.
    known: tuple[tuple[int, int], ...]
    # A function that DeepEP calls, which must turn out to be the stand-in's.
    function: str
    # Whether it polls a ring of completions, and gives a local address as an offset into the heap.
    has_completion_ring: bool
    uses_offsets: bool


LIBRARIES = {
    "nvshmem": Library(
        name="nvshmem",
        variables=("EP_NVSHMEM_ROOT_DIR", "NVSHMEM_DIR"),
        version_header="*/nvshmem_version.h",
        version_macros=(
            "NVSHMEM_VENDOR_MAJOR_VERSION",
            "NVSHMEM_VENDOR_MINOR_VERSION",
            "NVSHMEM_VENDOR_PATCH_VERSION",
        ),
        known=((3, 4), (3, 9)),
        function="nvshmem_align",
        has_completion_ring=False,
        uses_offsets=False,
    ),
    "nccl": Library(
        name="nccl",
        variables=("EP_NCCL_ROOT_DIR", "NCCL_DIR"),
        version_header="nccl.h",
        version_macros=("NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"),
        known=((2, 30), (2, 32)),
        function="ncclCommInitRank",
        has_completion_ring=True,
        uses_offsets=True,
    ),
}


@dataclass(frozen=True)
class Headers:
    folder: Path
    version: str


def find_headers(library: Library) -> Headers:
    """Raises `CannotStart` if there are none, or if the stand-in does not know their layout."""
    title = library.name.upper()
    given = [os.environ[name] for name in library.variables if os.environ.get(name)]
    roots = [Path(given[0])] if given else [Path(one, "nvidia", library.name) for one in sys.path]
    for root in roots:
        for header in (root / "include").glob(library.version_header):
            text = header.read_text(errors="replace")
            found = [
                re.search(rf"#define {macro}\s+(\d+)", text) for macro in library.version_macros
            ]
            numbers = [int(match[1]) for match in found if match]
            version = ".".join(map(str, numbers)) or "of an unknown version"
            if tuple(numbers[:2]) not in library.known:
                known = " and ".join(f"{major}.{minor}" for major, minor in library.known)
                raise CannotStart(
                    f"the soft NIC knows the structures of {title} {known}, "
                    f"and {root} has {title} {version}"
                )
            return Headers(root / "include", version)
    where = f"in {given[0]}" if given else f"in an installed nvidia-{library.name} package"
    raise CannotStart(
        f"the soft NIC needs {title}'s headers, and there are none {where}. "
        f"Set {library.variables[-1]} to the {title} that DeepEP was built with"
    )


def stand_in(library: Library) -> Path:
    """The shared library that takes the place of this one's host functions."""
    headers = find_headers(library)
    flags = ["-shared", "-cudart=none", "-Xcompiler=-fPIC", f"-I{headers.folder}"]
    return _compiled(f"{library.name}.cpp", ".so", flags, headers.version)


def engine(architecture: str) -> Path:
    # Another process writes what the engine reads, so its loads must bypass the SM's own cache.
    return _compiled("engine.cu", ".cubin", ["-cubin", f"-arch={architecture}", "-Xptxas=-dlcm=cg"])


def _compiled(source: str, suffix: str, flags: Sequence[str], version: str = "") -> Path:
    """The ranks of a run all ask at once. One compiles, and the others wait for it."""
    digest = hashlib.sha256(repr((flags, version)).encode())
    for path in sorted(NATIVE.iterdir()):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "epstress")
    result = cache / f"softnic-{Path(source).stem}{version}-{digest.hexdigest()[:16]}{suffix}"
    if result.exists():
        return result
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with result.with_name(f"{result.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not result.exists():
                unfinished = result.with_suffix(f".part{suffix}")
                _run_nvcc([*flags, str(NATIVE / source), "-o", str(unfinished)], source)
                unfinished.rename(result)
    except OSError as error:
        raise CannotStart(
            f"the soft NIC cannot be compiled into {cache}: {error}. "
            "XDG_CACHE_HOME moves that folder"
        ) from None
    return result


def _run_nvcc(arguments: Sequence[str], source: str) -> None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin"] if home else [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        where = f"in {home}/bin" if home else "on PATH. Install the CUDA toolkit, or set CUDA_HOME"
        raise CannotStart(f"the soft NIC is compiled on first use, and there is no nvcc {where}")
    command = [nvcc, "-std=c++17", "-O2", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_S)
    except subprocess.TimeoutExpired:
        raise CannotStart(f"nvcc did not compile the soft NIC within {_COMPILE_S} s") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        said = next((line for line in lines if "error" in line), lines[0])
        hint = " (it comes with libibverbs-dev or rdma-core-devel)" * ("mlx5dv.h" in said)
        raise CannotStart(f"nvcc cannot compile the soft NIC's {source}: {said}{hint}")
