"""Reads library versions from banners, package lists, paths, image tags and prose."""

import re

MAX_PER_LIBRARY = 4

CUES = (
    *("NVSHMEM v", "NVSHMEM 3.", "NVSHMEM: 3.", "nvidia-nvshmem-cu", "nvidia_nvshmem_cu"),
    *("NCCL version", "NCCL: 2.", "nccl==", "nvidia-nccl-cu"),
    *("deep_ep-1", "deep_ep-2", "deep_ep==", "deep-ep==", "deep_ep 1.", "deep_ep 2."),
    *("deep-ep 1.", "deep-ep 2.", "DeepEP version", "sgl-deep-", "sgl_deep_"),
    *("sglang: 0.", "sglang:v0", "sglang v0", "sglang 0.", "sglang==", "sglang version"),
    *("flashinfer-python", "flashinfer_python"),
)
_VERSION = r"""(?<![a-z_-]) (
        (?:nvidia[-_])? (?:nvshmem|nccl) (?:[-_]cu\d\d)? | deep[-_]?ep | sglang
        | sgl[-_]deep[-_] (?:gemm|ep[-_]v25) | flashinfer[-_]python )
    (?:\ version)? [\s:=>`-]{1,60} v? (\d{1,3} (?:\.\d{1,3}){2} (?:\+[0-9a-f]{7})?) (?![\d]|\.\d)
    """


def note(line: str, versions: dict[str, list[str]]) -> None:
    """Adds the versions that the line gives to `versions`, which is by distribution."""
    for name, version in re.findall(_VERSION, line.lower(), re.VERBOSE) if "." in line else ():
        known = versions.setdefault(name.replace("deepep", "deep-ep"), [])
        if version not in known and len(known) < MAX_PER_LIBRARY:
            known.append(version)
