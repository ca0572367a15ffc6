"""`traffic` as rank-by-rank matrices."""

from dataclasses import dataclass

import numpy as np
from pyarrow.fs import FileSelector

from stress.history.reader import Folder
from stress.report.view.scan import chunks
from stress.report.view.windows import Floats

# The table grows with the square of the ranks. Of a larger one, only the latest share is read.
WHOLE_BYTES, SHARE = 16 * 2**20, 1 / 32
_WAITS = ["dispatch_wait_cycles", "combine_wait_cycles"]


@dataclass(frozen=True)
class Pairs:
    # [receiver, sender]
    rows: Floats
    # Only DeepEP's low-latency kernels count these.
    wait_cycles: Floats | None
    # If only the end of the run was read: when its first window ended.
    since_s: float | None


def read_pairs(folder: Folder, ranks: int) -> Pairs:
    written = folder.parts("traffic")
    parts = _latest(folder, written)
    rows, cycles = np.zeros(ranks**2), np.zeros(ranks**2)
    windows: set[tuple[int, float]] = set()
    for chunk in chunks(folder, parts, ["time_s", "src_rank", "dst_rank", "rows", *_WAITS]):
        src, dst = (chunk[name].fill_null(-1).to_numpy() for name in ("src_rank", "dst_rank"))
        known = np.flatnonzero((np.minimum(src, dst) >= 0) & (np.maximum(src, dst) < ranks))
        dst, time_s = dst[known], chunk["time_s"].to_numpy()[known]
        cells = dst * ranks + src[known]
        for name in ("rows", *_WAITS):
            if chunk[name].null_count < len(chunk):
                counts = chunk[name].fill_null(0).to_numpy()[known].astype(np.float64)
                np.add.at(rows if name == "rows" else cycles, cells, counts)
        new = (np.diff(dst, prepend=-1) != 0) | (np.diff(time_s, prepend=-1) != 0)
        windows.update(zip(dst[new].tolist(), time_s[new].tolist(), strict=True))
    scale, since_s = np.ones((ranks, 1)), None
    if len(parts) < len(written) and windows:
        # The cut takes one window more from some receivers than from others.
        seen = np.bincount([dst for dst, _ in windows], minlength=ranks)
        scale = (np.median(seen[seen > 0]) / np.maximum(seen, 1))[:, None]
        since_s = min(time_s for _, time_s in windows)
    waits = cycles.reshape(ranks, ranks) * scale if cycles.any() else None
    return Pairs(rows.reshape(ranks, ranks) * scale, waits, since_s)


def _latest(folder: Folder, parts: list[str]) -> list[str]:
    with folder.reading("traffic"):
        listed = folder.system.get_file_info(FileSelector(folder.child("traffic").root, True))
    size_of = {f"traffic/{info.base_name}": info.size for info in listed}
    sizes = np.array([size_of.get(part, 0) for part in parts])
    later = sizes.sum() - sizes.cumsum()
    return parts[np.count_nonzero(later >= max(WHOLE_BYTES, SHARE * sizes.sum())) :]
