"""One pass over `phases`, in memory that does not grow with the length of the run."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stress.history.reader import SCHEMAS, Folder
from stress.report.view.scan import chunks, codes
from stress.report.view.windows import Windows

MAX_SLOWEST_CALLS = 100_000
_CALL_COLUMNS = ["rank", "phase", "step", "layer", "microbatch", "enter_s", "exit_s", "rows"]
_SUMMARY_COLUMNS = ["count", "duration_s", "p50_s", "p99_s", "max_s"]
_DETAILS = ("summary", "first", "last", "slowest")


@dataclass(frozen=True)
class Phases:
    windows: Windows
    # The calls that are stored one by one, grouped by why they were kept.
    first: pa.Table
    last: pa.Table
    slowest: pa.Table
    # How many more slow calls are stored than `slowest` holds.
    slowest_left_out: int


def read_phases(folder: Folder, ranks: int, origin_s: float) -> Phases:
    windows = Windows(ranks, origin_s)
    columns = ["detail", *_CALL_COLUMNS, *_SUMMARY_COLUMNS]
    none = SCHEMAS["phases"].empty_table().select([*_CALL_COLUMNS, "duration_s"])
    kept, slowest_count = dict.fromkeys(_DETAILS[1:], none), 0
    for chunk in chunks(folder, folder.parts("phases"), columns):
        detail = codes(chunk["detail"], _DETAILS)
        rank = chunk["rank"].fill_null(-1).to_numpy()
        detail = np.where((rank >= 0) & (rank < ranks), detail, -1)
        windows.add(chunk, detail == 0)
        for code, why in enumerate(_DETAILS[1:], 1):
            if len(found := np.flatnonzero(detail == code)):
                calls = chunk.select(none.column_names).take(found)
                kept[why] = pa.concat_tables([kept[why], calls])
                slowest_count += len(found) * (why == "slowest")
        if len(kept["slowest"]) > 2 * MAX_SLOWEST_CALLS:
            kept["slowest"] = _longest(kept["slowest"])
    slowest = _longest(kept["slowest"])
    return Phases(windows, kept["first"], kept["last"], slowest, slowest_count - len(slowest))


def _longest(calls: pa.Table) -> pa.Table:
    order = np.argsort(-calls["duration_s"].fill_null(0).to_numpy(), kind="stable")
    return calls.take(order[:MAX_SLOWEST_CALLS])
