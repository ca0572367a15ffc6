"""The Parquet parts of a table: which files they are, and how to tell that one is damaged."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

PARQUET = ds.ParquetFileFormat(
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(page_checksum_verification=True)
)
READ_ERRORS = (OSError, pa.ArrowException, UnicodeError)
_NUMBERED = re.compile(r"part-(\d{6})\.parquet")
_MAGIC = b"PAR1"


def is_part(name: str) -> bool:
    """A file that is still being written starts with a dot."""
    return name.endswith(".parquet") and not name.startswith((".", "_"))


def missing_parts(names: Iterable[str], written: int = 0) -> Iterator[str]:
    """The first name of each gap among one table's parts, which are numbered from 0.

    A gap at the end shows only if it is known how many were `written`.
    """
    due, numbers = 0, {int(found[1]) for found in map(_NUMBERED.fullmatch, names) if found}
    for number in sorted({*numbers, written}):
        if number > due:
            yield f"part-{due:06d}.parquet"
        due = number + 1


def check_end(system: Any, path: str) -> None:
    """Raise one of `READ_ERRORS` if the part was cut short. This reads only its last bytes."""
    with system.open_input_file(path) as file:
        size = file.size()
        if size < 2 * len(_MAGIC) or file.read_at(len(_MAGIC), size - len(_MAGIC)) != _MAGIC:
            raise OSError("it does not end as a Parquet file does")


def check_rows(system: Any, path: str, schema: pa.Schema) -> None:
    """Raise one of `READ_ERRORS` unless every row of the part can be read."""
    for batch in PARQUET.make_fragment(path, system).to_batches(schema, use_threads=False):
        batch.validate(full=True)
