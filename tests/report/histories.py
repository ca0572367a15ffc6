"""Made-up run folders of any number of ranks, written with the product's own schema."""

import json

import numpy as np

from stress.analysis.wording import numbered
from stress.history.parquet import encode
from stress.history.records import TABLES, FailureRow, FaultRow, PhaseRow, RankRow, TrafficRow

ROUND = (("dispatch", 190e-6), ("experts", 140e-6), ("combine", 170e-6))
ROUND_S, LAYERS, DEADLINE_S = 560e-6, 2, 3.0


class History:
    """A clean run, until a method says otherwise. Its steps end at `end_s`, before `step`."""

    def __init__(self, path, nodes=2, per_node=2, step=20, end_s=10.0):
        self.path, self.per_node, self.step, self.end_s = path, per_node, step, end_s
        self.ranks = range(nodes * per_node)
        self.rows = [
            RankRow(rank=rank, node=rank // per_node, local_rank=rank % per_node, **facts)
            for rank in self.ranks
            for facts in [{"versions": {"torch": "2.9.1"}, "env": {"NCCL_DEBUG": "WARN"}}]
        ]
        self.verdict = {
            "format": 1,
            "run_id": path.name,
            "path": str(path),
            "name": "made-up",
            "verdict": "pass",
            "reason": f"{step} clean steps",
            "outcome": "clean",
            "backend": "deepep-ll",
            "transport": "rdma",
            "nodes": nodes,
            "hosts": nodes,
            "ranks": len(self.ranks),
            "gpus": len(self.ranks),
            "shared_gpus": False,
            "steps_completed": step,
            "failure": None,
            "culprit": None,
            "first_step_s": 1.0,
            "checks": {"every": 1, "batches": 1, "rows": step * 2048 * len(self.ranks)},
            "placement": [{"node": node, "host": f"gpu-{node:03d}"} for node in range(nodes)],
            "replay": f"epstress run {path}",
            "seed": 1,
            "epstress_version": "0.1.0",
            "started_at": "2026-01-01T00:00:00.000+00:00",
        }

    def call(self, rank, phase, enter_s, exit_s=None, detail="last", **more):
        more = {"step": self.step, "layer": 0, "microbatch": 0, "clock": "device", **more}
        took_s = None if exit_s is None else exit_s - enter_s
        times = {"enter_s": enter_s, "exit_s": exit_s, "duration_s": took_s}
        self.rows.append(PhaseRow(rank=rank, detail=detail, phase=phase, **times, **more))
        return self

    def summary(self, rank, phase, enter_s, exit_s, mean_s, **more):
        times = {"duration_s": mean_s, "p50_s": mean_s, "p99_s": 2 * mean_s, "max_s": 3 * mean_s}
        times |= {"enter_s": enter_s, "exit_s": exit_s, "count": 10, **more}
        self.rows.append(PhaseRow(rank=rank, detail="summary", phase=phase, clock="host", **times))
        return self

    def last_rounds(self, count=4):
        jitter = np.random.default_rng(0).uniform(0, 30e-6, (len(self.ranks), count, 3)).tolist()
        for rank in self.ranks:
            for back in range(count):
                step, layer = divmod(self.step * LAYERS - back - 1, LAYERS)
                time_s = self.end_s - (back + 1) * ROUND_S
                for (phase, length_s), late_s in zip(ROUND, jitter[rank][back], strict=True):
                    self.call(
                        rank, phase, time_s + late_s, time_s + length_s, step=step, layer=layer
                    )
                    time_s += length_s
        return self

    def waiting(self, ranks, phase="dispatch"):
        for rank in ranks:
            self.call(rank, phase, self.end_s + rank % 7 * 4e-6)
        return self

    def traffic(self, time_s, src, dst, rows, **more):
        sizes = {"rows": rows, "dispatch_bytes": rows, "combine_bytes": rows}
        self.rows.append(TrafficRow(time_s=time_s, src_rank=src, dst_rank=dst, **sizes, **more))
        return self

    def observed(self, kind, message="", **more):
        more = {"source": "output", "time_s": self.end_s + DEADLINE_S, **more}
        self.rows.append(FailureRow(kind=kind, message=message, **more))
        return self

    def failed(self, kind, culprit, ranks=(), nodes=None, evidence=(), **more):
        """With `culprit` unknown, `ranks` are suspects."""
        failure = {"kind": kind, "step": self.step, "layer": 0, "phase": "dispatch"}
        failure |= {"message": "no rank made progress for 3.0 s", "source": "watchdog", **more}
        self.observed(**failure, first=True)
        blamed = [] if culprit == "unknown" else list(ranks)
        nodes = nodes or sorted({rank // self.per_node for rank in blamed})
        devices = {"kubernetes_node": None, "gpu_uuids": [], "nics": []}
        self.verdict |= {
            "verdict": "fail",
            "outcome": "failed",
            "reason": f"unexpected {kind}",
            "failure": failure | {"detected_after_s": DEADLINE_S},
            "culprit": {
                "kind": culprit,
                "ranks": blamed,
                "nodes": nodes,
                "evidence": list(evidence),
                "suspects": list(ranks) if culprit == "unknown" else [],
                "machines": [{"node": n, "host": f"gpu-{n:03d}", **devices} for n in nodes],
            },
        }
        return self

    def frozen(self, rank):
        others = [other for other in self.ranks if other != rank]
        place = f"dispatch of step {self.step}, layer 0"
        evidence = [
            f"rank {rank} is stopped by a signal, just before {place}",
            f"waiting in {place}: {numbered('rank', others)}",
        ]
        fired = {"fault": 0, "kind": "freeze", "event": "fired", "time_s": self.end_s}
        self.rows.append(FaultRow(rank=rank, nodes=[rank // self.per_node], **fired))
        return self.waiting(others).failed("stall", "rank", [rank], evidence=evidence)

    def write(self, part=0):
        tables = {record: [] for record in TABLES if not (self.path / record.table).exists()}
        for row in self.rows:
            tables.setdefault(type(row), []).append(row)
        self.path.mkdir(parents=True, exist_ok=True)
        for record, rows in tables.items():
            file = self.path / record.table / f"part-{part:06d}.parquet"
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(encode(record, self.path.name, rows))
        (self.path / "verdict.json").write_text(json.dumps(self.verdict))
        self.rows = []
        return self.path
