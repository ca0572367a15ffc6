"""Writes the history of a long run of 1,024 ranks that ends with one of them frozen.

It has the parts that a driver would write: one of `phases` each second, with two summaries of each
rank and phase, and one of `traffic` every 16 s, with every pair of ranks.
"""

import math
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stress.history.reader import SCHEMAS

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.report.histories import LAYERS, ROUND, ROUND_S, History

NODES, PER_NODE, CULPRIT = 128, 8, 621
RANKS = NODES * PER_NODE
_ROWS_PER_PART, _TRAFFIC_EVERY_S = 2 * len(ROUND) * RANKS, 16
_STEPS_PER_S = round(1 / ROUND_S / LAYERS)


def generate(folder, phase_rows):
    seconds, rng = math.ceil(phase_rows / _ROWS_PER_PART), np.random.default_rng(0)
    load = rng.lognormal(0, 0.25, RANKS)
    _write_phases(folder, seconds, load, rng)
    _write_traffic(folder, seconds, load, rng)
    history = History(folder, NODES, PER_NODE, seconds * _STEPS_PER_S, seconds + 1.0)
    history.last_rounds(21).frozen(CULPRIT).write(part=seconds)


def _write_phases(folder, seconds, load, rng):
    half, phase, rank = np.indices((2, len(ROUND), RANKS)).reshape(3, -1)
    usual_s, rows = np.array([length_s for _, length_s in ROUND])[phase], len(rank)
    same = _constants("phases", rows, run_id=folder.name, detail="summary", clock="device")
    same |= {"rank": rank, "phase": pa.array([ROUND[index][0] for index in phase])}
    for second in range(seconds):
        enter_s = 1.0 + second + half / 2 + rng.uniform(0, 1e-3, rows)
        step = (2 * second + half) * _STEPS_PER_S // 2
        p50_s = usual_s * rng.lognormal(0, 0.03, rows)
        p99_s = p50_s * (1.1 + rng.exponential(0.1, rows))
        times = {"enter_s": enter_s, "exit_s": enter_s + 0.498, "duration_s": 1.02 * p50_s}
        times |= {"p50_s": p50_s, "p99_s": p99_s, "max_s": p99_s * (1 + rng.exponential(0.2, rows))}
        own = {name: values.round(9) for name, values in times.items()}
        own |= {"first_step": step, "step": step + _STEPS_PER_S // 2}
        own |= {"count": np.full(rows, _STEPS_PER_S * LAYERS // 2)}
        own["rows"] = pa.array(1024 * load[rank] + rng.normal(0, 1, rows), mask=phase != 1)
        _write(folder, "phases", second, same | own)


def _write_traffic(folder, seconds, load, rng):
    dst, src = np.indices((RANKS, RANKS)).reshape(2, -1)
    rows = rng.poisson(load[dst] * _TRAFFIC_EVERY_S / ROUND_S)
    same = _constants("traffic", len(dst), run_id=folder.name, link="cross_rail")
    same |= {"src_rank": src, "dst_rank": dst, "rows": rows}
    same |= {"dispatch_bytes": rows * 7392, "combine_bytes": rows * 14336}
    for part, second in enumerate(range(_TRAFFIC_EVERY_S, seconds + 1, _TRAFFIC_EVERY_S)):
        _write(folder, "traffic", part, same | {"time_s": np.full(len(dst), second + 1.0)})


def _constants(table, rows, **values):
    values["format"] = 1
    return {
        field.name: pa.repeat(pa.scalar(values.get(field.name), field.type), rows)
        for field in SCHEMAS[table]
    }


def _write(folder, table, part, columns):
    (folder / table).mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table(columns, schema=SCHEMAS[table]),
        folder / table / f"part-{part:06d}.parquet",
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
    )
