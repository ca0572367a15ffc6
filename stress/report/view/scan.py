"""Reads a large table a piece at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from numpy.typing import NDArray

_PARTS_AT_ONCE, _ROWS_AT_ONCE = 64, 200_000


def chunks(dataset: ds.Dataset, parts: Sequence[str], columns: list[str]) -> Iterator[pa.Table]:
    """A scanner reads ahead without bound, and a part is too small to be worth a NumPy call."""
    batches, rows = [], 0
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        some = ds.dataset(
            parts[start : start + _PARTS_AT_ONCE],
            dataset.schema,
            format="parquet",
            filesystem=dataset.filesystem,
        )
        for batch in some.to_batches(columns=columns, batch_readahead=2):
            batches.append(batch)
            rows += len(batch)
            if rows >= _ROWS_AT_ONCE:
                yield pa.Table.from_batches(batches)
                batches, rows = [], 0
    if rows:
        yield pa.Table.from_batches(batches)


def codes(column: pa.ChunkedArray, words: Sequence[str]) -> NDArray[np.int32]:
    """Each value's index in `words`, or -1."""
    return np.asarray(pc.index_in(column, pa.array(words)).fill_null(-1))
