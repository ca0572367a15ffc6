"""Snapshots on a CPU of vLLM 0.32.0 (DP2, DP2 on two lab nodes, DP2 x TP2) and SGLang 1.0.1.

`hooks.py` in them is the plugin that made the hangs and skips.
"""

import lzma
import re
from pathlib import Path

import pytest

from stress.analysis.stacks import diagnose_stacks
from stress.analysis.stacks_text import parse_stacks


@pytest.mark.parametrize(
    ("name", "motion", "culprits", "reason"),
    [
        ("dp2-idle", "idle", [], None),
        ("tp2-idle", "idle", [], None),
        ("sglang-idle", "idle", [], None),
        ("sglang-long-prompt", "moving", [], None),
        ("dp2-long-prompt", "moving", [], None),
        ("nodes-long-prompt", "moving", [], None),
        ("tp2-sparse-load", "moving", [], None),
        ("tp2-frozen-core", "stalled", [2, 3], "stopped"),
        ("dp2-hung-dummy-batch", "stalled", [1], "own_code"),
        ("tp2-hung-dummy-batch", "stalled", [1], "own_code"),
        ("nodes-hung-combine", "stalled", [0], "own_code"),
        ("tp2-hung-sync", "stalled", [2], "own_code"),
        ("nodes-skipped", "stalled", [1], "skipped_forward"),
        ("tp2-skipped", "stalled", [2, 3], "skipped_forward"),
    ],
)
def test_a_real_server_is_judged_rightly(name, motion, culprits, reason):
    stored = Path(__file__).with_name("engine_stacks") / f"{name}.txt.xz"
    text = lzma.decompress(stored.read_bytes()).decode()
    # A real hang has no plugin's frame to give it away.
    disguised = re.sub(r"\S+ \(hooks.py:25\)", "Lock.acquire (vllm/utils/cache.py:7)", text)
    for version in {text, re.sub(r".*\(hooks.py:\d+\)\n", "", disguised)}:
        finding = diagnose_stacks(parse_stacks(version))
        assert (finding.motion, finding.reason) == (motion, reason)
        assert finding.culprits == finding.awaited == culprits
