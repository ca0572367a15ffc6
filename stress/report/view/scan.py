"""Reads a large table a piece at a time.

Over thousands of small parts, pyarrow's dataset scanner takes over twice the CPU time of this.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stress.history.reader import SCHEMAS, Folder

# Enough to be worth a NumPy call, and few enough for its arrays to be reused and stay in cache.
ROWS_AT_ONCE = 60_000
# The most rows that one thread reads ahead.
MAX_ROWS_AHEAD = 2_000_000
# Threads, and parts for each at a time. On a disk, one part is too little to be worth handing
# over. An object store takes its time over each file, not over many.
_LOCAL, _REMOTE = (2, 16), (8, 1)


def chunks(folder: Folder, parts: Sequence[str], columns: list[str]) -> Iterator[pa.Table]:
    """In the order written and in today's schema: a column that an older run lacks is null.

    A damaged part is left out, and named in `folder.damage`.
    """
    pieces, rows = [], 0
    for piece in _pieces(folder, parts, columns):
        for start in range(0, len(piece), ROWS_AT_ONCE):
            pieces.append(piece.slice(start, ROWS_AT_ONCE))
            rows += len(pieces[-1])
            if rows >= ROWS_AT_ONCE:
                yield pa.concat_tables(pieces)
                pieces, rows = [], 0
    if rows:
        yield pa.concat_tables(pieces)


def codes(column: pa.ChunkedArray, words: Sequence[str]) -> NDArray[np.int32]:
    """Each value's index in `words`, or -1."""
    return np.asarray(pc.index_in(column, pa.array(words)).fill_null(-1))


def _pieces(folder: Folder, parts: Sequence[str], columns: list[str]) -> Iterator[pa.Table]:
    if not parts:
        return
    schema = pa.schema(map(SCHEMAS[parts[0].partition("/")[0]].field, columns))
    threads, per_task = _LOCAL if folder.system.type_name == "local" else _REMOTE

    def read(some: Sequence[str]) -> Iterable[pa.Table]:
        return chain(*[_read(folder, part, schema, MAX_ROWS_AHEAD // per_task) for part in some])

    reads: deque[Future[Iterable[pa.Table]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(parts), per_task):
            reads.append(pool.submit(read, parts[start : start + per_task]))
            if len(reads) > threads:
                yield from reads.popleft().result()
        for task in reads:
            yield from task.result()


def _read(folder: Folder, part: str, schema: pa.Schema, most_rows: int) -> Iterable[pa.Table]:
    """A part with more rows is left to be read as they are asked for."""
    with (
        folder.reading_part(part),
        folder.system.open_input_file(f"{folder.root}/{part}") as source,
    ):
        is_remote = folder.system.type_name != "local"
        file = pq.ParquetFile(source, pre_buffer=is_remote, page_checksum_verification=True)
        if file.metadata.num_rows > most_rows:
            return _in_batches(folder, part, schema)
        return [_as(schema, file.read(schema.names, use_threads=False))]
    return []


def _in_batches(folder: Folder, part: str, schema: pa.Schema) -> Iterator[pa.Table]:
    with (
        folder.reading_part(part),
        folder.system.open_input_file(f"{folder.root}/{part}") as source,
    ):
        file = pq.ParquetFile(
            source, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True
        )
        for batch in file.iter_batches(ROWS_AT_ONCE, columns=schema.names):
            yield _as(schema, pa.Table.from_batches([batch]))


def _as(schema: pa.Schema, table: pa.Table) -> pa.Table:
    table.validate(full=True)
    if table.schema.equals(schema):
        return table
    has = table.column_names
    columns = [table[f.name] if f.name in has else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, names=schema.names).cast(schema)
