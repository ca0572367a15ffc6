"""Gives an agent one heap, and keeps that setting from its ranks.

Ray runs an agent on some thirty threads. glibc would give each an arena and a cache of its own,
which fill over hours and look like a leak. It takes both settings only as a process starts.
"""

import os
from collections.abc import Mapping

_NAME = "GLIBC_TUNABLES"
# Later entries win, so the user's own settings hold.
_ONE_HEAP = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:"


def one_heap_here() -> dict[str, str]:
    """For agents that inherit this process's environment."""
    return {_NAME: _ONE_HEAP + os.environ.get(_NAME, "")}


def one_heap_on_nodes(job_env: Mapping[str, str]) -> dict[str, str]:
    """For a runtime environment, in which Ray fills in each node's own value."""
    return {_NAME: _ONE_HEAP + job_env.get(_NAME, f"${{{_NAME}}}")}


def forget_one_heap() -> None:
    """In the agent, before it starts any process."""
    if (value := os.environ.get(_NAME)) == _ONE_HEAP:
        del os.environ[_NAME]
    elif value is not None:
        os.environ[_NAME] = value.removeprefix(_ONE_HEAP)
