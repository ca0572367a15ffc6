"""How fast `epstress triage` reads a large log, in how much memory, and how soon it answers.

Each figure is of the whole command, start-up included, beside a Python loop that only decodes and
lower-cases each line of the same file. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MIN_MB_PER_S = 50
MAX_MEMORY_MB = 300
MAX_SMALL_S = 0.5
FAILURE = "Warning: DeepEP timeout for dispatch receive, rank 3, local_expert_idx 0, src_rank 21\n"
LINE_LOOP = "import sys\nfor line in open(sys.argv[1], errors='replace'): line.lower()"


def serving(rng: random.Random) -> str:
    clock = f"{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}"
    rank, n = rng.randrange(32), rng.randrange(10**5)
    return rng.choice(
        (
            f"[2026-03-14 {clock} DP{rank} TP{rank}] Decode batch, #running-req: {n % 128}, "
            f"#token: {n}, token usage: 0.31, cuda graph: True, gen throughput (token/s): {n}\n",
            f'[2026-03-14 {clock}] INFO:     192.0.2.7:{n} - "POST /generate HTTP/1.1" 200 OK\n',
            f"\x1b[1;36m(APIServer pid={n})\x1b[0;0m INFO 03-14 {clock} [loggers.py:127] Engine "
            f"{rank:03}: Avg prompt throughput: {n}.0 tokens/s, Running: {n % 99} reqs\n",
            f"node-a:{n}:{n + 9} [{rank % 8}] NCCL INFO Channel 02/0 : {rank}[0] -> 9[1] [send] "
            "via NET/IB/0/GDRDMA\n",
        )
    )


def with_errors(rng: random.Random) -> str:
    if rng.random() > 0.002:
        return serving(rng)
    head = f"(APIServer pid=7) ERROR 03-14 00:00:{rng.randrange(60):02} [serving_chat.py:251] "
    frame = f'{head}  File "/app/vllm/entrypoints/openai/serving_chat.py", line 9, in create\n'
    error = f"{head}ValueError: the prompt has {rng.randrange(10**6)} tokens\n"
    return f"{head}Traceback (most recent call last):\n{frame * 8}{error}"


def container(rng: random.Random) -> str:
    record = {"log": serving(rng), "stream": "stdout", "time": "2026-03-14T06:21:10.5Z"}
    return json.dumps(record, separators=(",", ":")) + "\n"


def storm(rng: random.Random) -> str:
    return (
        f"DeepEP dispatch NVL receiver timeout, channel: {rng.randrange(10)}, RDMA: "
        f"{rng.randrange(4)}, nvl: {rng.randrange(8)}, src NVL: 6, head: {rng.randrange(9999)}, "
        "tail: 88\n"
    )


def write(path: Path, line: Callable[[random.Random], str], size_mb: float) -> None:
    rng = random.Random(1)
    pool = [line(rng).encode() for _ in range(100_000)]
    with path.open("wb") as file:
        while file.tell() < size_mb * 1e6:
            file.write(b"".join(rng.choices(pool, k=100)))
        file.write(FAILURE.encode())


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float  # on a shared machine, the wall time also holds the wait for a core
    memory_mb: float


def measure(*arguments: str) -> tuple[Cost, bytes]:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, cpu_s, usage.ru_maxrss * 1024 / 1e6), output


def triage(path: Path) -> Cost:
    cost, output = measure("-m", "stress", "triage", "--json", str(path))
    assert 21 in json.loads(output)["awaited"], "the failure on the last line was missed"
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=float, default=1000)
    size_mb = parser.parse_args().size_mb
    met = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.log")
        path.write_text(FAILURE)
        small_s, cpu_s, _ = map(
            statistics.median, zip(*(triage(path) for _ in range(7)), strict=True)
        )
        bare_s = statistics.median(measure("-c", "import click")[0].cpu_s for _ in range(7))
        ratio = cpu_s / bare_s
        print(f"small log: {small_s:.2f} s; CPU {cpu_s:.2f} s, {ratio:.1f} times `import click`")
        met &= small_s <= MAX_SMALL_S
        for line, size, has_target in (
            (serving, size_mb, True),
            (with_errors, size_mb, True),
            (container, size_mb, True),
            (storm, size_mb / 50, False),
        ):
            write(path, line, size)
            loop_s = measure("-c", LINE_LOOP, str(path))[0].cpu_s
            seconds, cpu_s, memory_mb = triage(path)
            print(
                f"{line.__name__}: {size:g} MB at {size / seconds:.0f} MB/s in {memory_mb:.0f} MB; "
                f"{size / cpu_s:.0f} MB per CPU second, {cpu_s / loop_s:.1f} times the line loop"
            )
            met &= memory_mb < MAX_MEMORY_MB and (size / seconds >= MIN_MB_PER_S or not has_target)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
