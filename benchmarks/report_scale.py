"""The cost of `report --html` at 1,024 ranks and 50 million phase rows, and at a tenth of them.

python benchmarks/report_scale.py [--keep FOLDER]

The two histories take about 7 GB and a few minutes to write. With --keep they are written once.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
from report_history import CULPRIT, generate

ROWS = 50_000_000
LIMIT_S, LIMIT_BYTES, PAGE_LIMIT_BYTES = 30, 2e9, 10e6
# The cost that grows with the history, at a tenth of its length.
TENTH_LIMIT = 0.15


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_bytes: int
    page_bytes: int


def history(root, rows):
    folder = root / f"rows-{rows}"
    if not (folder / "verdict.json").exists():
        # Elsewhere, since a child's peak memory starts from its parent's.
        writer = multiprocessing.get_context("spawn").Process(target=generate, args=(folder, rows))
        writer.start()
        writer.join()
    return folder


def measure(folder):
    page, began = folder.with_suffix(".html"), time.monotonic()
    page.unlink(missing_ok=True)
    command = [sys.executable, "-m", "stress", "report", str(folder), "--html", str(page)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        said = child.stderr.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    wall_s = time.monotonic() - began
    if os.waitstatus_to_exitcode(status) != 1 or f">Rank {CULPRIT} on" not in page.read_text():
        sys.exit(f"the page does not name rank {CULPRIT}: {said}")
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(cpu_s, wall_s, usage.ru_maxrss * 1024, page.stat().st_size)


@click.command(help=__doc__)
@click.option("--keep", type=click.Path(path_type=Path))
@click.option("--tries", default=3)
def main(keep, tries):
    with tempfile.TemporaryDirectory() as scratch:
        costs = []
        # The first is what any run of 1,024 ranks costs, however short.
        for rows in (1, ROWS // 10, ROWS):
            folder = history(keep or Path(scratch), rows)
            costs.append(cost := sorted(measure(folder) for _ in range(tries))[tries // 2])
            print(
                f"{rows:>10,} rows: {cost.wall_s:.1f} s, {cost.cpu_s:.1f} s of CPU, "
                f"{cost.peak_bytes / 1e9:.2f} GB, a page of {cost.page_bytes / 1e6:.1f} MB",
                flush=True,
            )
    least, tenth, whole = costs
    share = (tenth.cpu_s - least.cpu_s) / (whole.cpu_s - least.cpu_s)
    print(f"a tenth takes {tenth.cpu_s / whole.cpu_s:.2f} of the CPU time;", end=" ")
    print(f"{share:.2f} of what is above the shortest run's (limit {TENTH_LIMIT})")
    sys.exit(
        whole.wall_s > LIMIT_S
        or whole.peak_bytes > LIMIT_BYTES
        or whole.page_bytes > PAGE_LIMIT_BYTES
        or share > TENTH_LIMIT
    )


if __name__ == "__main__":
    main()
