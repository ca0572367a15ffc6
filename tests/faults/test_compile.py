import sys

import pytest

from stress.errors import CannotStart
from stress.faults.compile import Compile


def test_a_rank_really_compiles_in_mid_run_while_its_peer_waits(run, tmp_path):
    pytest.importorskip("triton")
    cache = tmp_path / "cache"
    result = run(
        topology={"ranks_per_node": 1},
        faults=[{"kind": "compile", "rank": 1, "step": 3, "phase": "experts"}],
        env={"TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": "0"},
    )
    result.assert_clean()
    times = {row["event"]: row["time_s"] for row in result.rows("faults")}
    (binary,) = cache.glob("*/*.cubin")
    began_at = result.rows("runs")[0]["started_at"].timestamp()
    # The cache had it since init, and yet it was made again while the fault was in force.
    assert binary.stat().st_mtime - began_at > times["fired"]
    (waited,) = result.rows("phases", rank=0, step=3, layer=0, phase="combine", detail="first")
    assert waited["exit_s"] >= times["undone"]


def test_with_no_compiler_the_run_does_not_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "stress.faults.actions.jit", None)
    with pytest.raises(CannotStart, match="fault compile needs Triton"):
        Compile(kind="compile", rank=0).prepare()
