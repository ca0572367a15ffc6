"""A process's environment and libraries, in a form that is safe to store."""

import ctypes
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

# A word of a name. `TOKENS`, as in `MAX_DISPATCH_TOKENS_PER_RANK`, is not one.
_SECRET_WORD = re.compile(
    r"\w*(TOKEN|SECRETS?|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|APIKEY|ACCESSKEY|PRIVATEKEY)\d*"
    r"|(KEYS?|PASS|PWD?|PAT|AUTH|AUTHORIZATION|BEARER|CREDS|COOKIES?|DSN|JWT|SAS|WEBHOOK)\d*"
)
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")
_SECRET_VALUE = re.compile(
    r"://[^/\s@]+@"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|\bbearer\s"
    r"|(token|secret|passw(or)?d|signature|\bsig|[_?&-]key|apikey|accountkey)\\?[\"']?\s*[=:]"
    r"|\b(hf_|gh[pousr]_|github_pat_|sk-|xox[bap]-)[\w-]{20}",
    re.IGNORECASE,
)
_LIBRARIES = re.compile(
    r"nccl|nvshmem|deep_ep|libcuda|libcublas|ibverbs|mlx5|gdrapi|fabric|libuc[pt]"
)


def is_secret(name: str, value: str) -> bool:
    words = [word.upper() for word in _WORD.findall(name)]
    named = name != "PWD" and any(_SECRET_WORD.fullmatch(word) for word in words)
    return named or _SECRET_VALUE.search(value) is not None


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in sorted(environment.items()) if not is_secret(name, value)
    }


def effective_environment() -> dict[str, str]:
    """C's own, since `os.environ` misses what a library sets with `setenv`."""
    block = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    entries = itertools.takewhile(bool, (block[index] for index in itertools.count()))
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def loaded_libraries() -> list[str]:
    """The files of the communication and GPU libraries that this process has mapped."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in lines if ".so" in line}
    return sorted(path for path in paths if _LIBRARIES.search(path))
