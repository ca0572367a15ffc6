"""A real SGLang with DP attention and EP. Tests that leave it sound pass it on to the next."""

from pathlib import Path

import pytest

from tests.running import merged
from tests.serving import run_server

pytestmark = pytest.mark.engines

SERVE = 'sglang serve "$MODEL" --tp-size 2 --attn-dp-size 2 --ep-size 2 --port 18741'
BASE = {
    "server": {"engine": "sglang", "command": SERVE, "canary_every": "0.5s"},
    "workload": {"duration": "3s", "requests": {"rate": 3, "prompt": 48, "output": 12}},
    "deadlines": {"step": "60s"},
}


@pytest.fixture
def serve(cluster, tmp_path):
    return lambda **changes: run_server(cluster, tmp_path, keep=True, **merged(BASE, changes))


def fault(kind, rank, **keys):
    return [{"kind": kind, "rank": rank, "at": "0.5s", **keys}]


def test_bursts_cancelled_streams_and_a_long_prompt_are_clean(serve):
    requests = {"burst": {"size": 12}, "cancel": 0.3, "quiet": {"every": "3s", "duration": "1.5s"}}
    result = serve(workload={"requests": requests}, faults=fault("long_context", 1, tokens=2000))
    result.assert_clean()
    assert set(result["server"]["requests"]) == {"completed", "cancelled"}
    assert result["server"]["dp_size"] == 2 and result["server"]["canaries"]["noise"] < 1e-4
    assert [dict(row["versions"]) for row in result.rows("ranks")] == [{"sglang": "1.0.1"}] * 2
    prefills = [line for line in server_log(result).splitlines() if "#new-token: 512," in line]
    assert prefills and all(" DP1 " in line for line in prefills), "the long prompt was not pinned"


@pytest.mark.parametrize("rank", [0, 1], ids=["busy", "idle"])
def test_a_frozen_rank_is_named_and_the_server_recovers(serve, rank):
    result = serve(
        workload={"requests": {"dp_ranks": [0]}},
        faults=fault("freeze", rank),
        deadlines={"step": "8s"},
        expect={"failure": "stall", "culprit": {"rank": rank}, "server": {"recovery": "1m"}},
    )
    assert result["verdict"] == "pass" and result["injected"], result["reason"]
    assert result["server"]["coping"]["hung_requests"] > 0


def test_a_killed_rank_is_named_and_nothing_is_left(serve):
    result = serve(faults=fault("kill", 1))
    assert result.finding == ("process_died", [1]) and result["injected"]
    assert result["server"]["coping"]["exit_codes"] not in ([0], [None])
    assert not any(Path(f"/proc/{row['pid']}").exists() for row in result.rows("ranks"))


def server_log(result):
    return "".join(log.read_text() for log in Path(result["path"], "logs").iterdir())
