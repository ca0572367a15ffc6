"""What the names of the installed distributions say about DeepEP. It imports no torch."""

import functools

from stress.backends.libraries import installed

# The distributions that may provide each module.
PROVIDERS = {"deep_ep": ("deep_ep", "sgl-deep-ep"), "deep_ep_v25": ("sgl-deep-ep-v25",)}
UPSTREAM_TIMEOUT_S, SGLANG_TIMEOUT_S = 100.0, 1000.0


@functools.cache
def v1_timeout_s() -> float:
    """The timeout that is compiled into V1. SGLang raises it in its wheels and its source builds.

    A driver with no DeepEP cannot tell, and takes the longer one. A wait for the library ends as
    soon as the library gives up, whereas too short a wait would take its patience for a stall.
    """
    is_upstream = installed("deep_ep") and not installed("sgl-deep-ep", "sglang")
    return UPSTREAM_TIMEOUT_S if is_upstream else SGLANG_TIMEOUT_S
