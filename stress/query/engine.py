"""Runs SQL in a DuckDB that sees the runs and nothing else."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from stress.errors import BadInput, CannotStart
from stress.history.reader import SCHEMAS as HISTORY
from stress.query.finding import Found, leave_out_damaged
from stress.query.tables import SCHEMAS, tables_of
from stress.query.values import plain_values
from stress.scenario.document import printable

_BATCH_ROWS = 10_000
# An answer of up to this many rows is read whole before any of it is handed out.
_HELD_ROWS = 20_000
_NO_DOWNLOADS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# pyarrow reads the parts, so DuckDB needs no file, address or extension, even for `INSTALL`.
_CLOSED = "SET enable_external_access = false; SET lock_configuration = true"


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    # Read as they are asked for. The values are those of JSON, and numbers that are not finite.
    rows: Iterator[list[Any]]


class _ScanFailed(BadInput):
    """A query was understood and then failed, perhaps on a damaged part."""


@contextlib.contextmanager
def answer(sql: str, found: Found) -> Iterator[Answer]:
    """The result of the last statement. Raises `BadInput`, also while its rows are read.

    Damaged parts are left out, and named in `found.skipped`. Looking for them reads whole tables,
    so that is done only if the query fails, or has too many rows to be tried to its end first.
    """
    tables = [name for name in HISTORY if re.search(rf"(?i)\b{name}\b", sql)]
    with contextlib.ExitStack() as stack:
        try:
            result = stack.enter_context(_answer(sql, found))
            held = list(itertools.islice(result.rows, _HELD_ROWS))
        except _ScanFailed:
            if not leave_out_damaged(found, tables):
                raise
        else:
            if len(held) < _HELD_ROWS or not leave_out_damaged(found, tables):
                yield Answer(result.columns, itertools.chain(held, result.rows))
                return
    with _answer(sql, found) as result:
        yield result


@contextlib.contextmanager
def _answer(sql: str, found: Found) -> Iterator[Answer]:
    try:
        import duckdb
    except ImportError:
        raise CannotStart("query needs DuckDB: pip install duckdb") from None
    # DuckDB would spill a large sort into the current folder.
    with (
        tempfile.TemporaryDirectory(prefix="epstress-query-") as spill,
        duckdb.connect(config={**_NO_DOWNLOADS, "temp_directory": spill}) as connection,
    ):
        for name, table in tables_of(found).items():
            connection.register(name, table)
        with contextlib.suppress(duckdb.Error):
            # A build with no time zones has only UTC.
            connection.execute("SET TimeZone = 'UTC'")
        connection.execute(f"SET enable_progress_bar = false; {_CLOSED}")
        with _explained():
            result = connection.sql(sql) if connection.extract_statements(sql) else None
            if result is None:
                raise BadInput("the query is empty, or does not end in a select")
            # The second is the name in older releases.
            read = getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader
            reader = read(_BATCH_ROWS)
        yield Answer(_distinct(reader.schema.names), _rows(reader))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.PermissionException:
        raise BadInput(
            "a query reads the runs alone: no other file, and no extension. "
            "To save its result, redirect --format csv"
        ) from None
    except (duckdb.Error, pa.ArrowException, OSError, OverflowError, ValueError) as error:
        lines = [printable(line)[:400] for line in str(error).strip().splitlines()[:12]]
        is_unknown_name = isinstance(error, duckdb.BinderException | duckdb.CatalogException)
        if is_unknown_name:
            lines.append(f"The tables are {', '.join(SCHEMAS)}: see epstress query --columns")
        is_bad_sql = is_unknown_name or isinstance(error, duckdb.ParserException)
        raise (BadInput if is_bad_sql else _ScanFailed)("\n".join(lines)) from None
    except RuntimeError as error:
        # DuckDB turns a Ctrl-C into this.
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise


def _rows(reader: pa.RecordBatchReader) -> Iterator[list[Any]]:
    with _explained():
        for batch in reader:
            yield from map(list, zip(*map(plain_values, batch.columns), strict=True))


def _distinct(names: list[str]) -> list[str]:
    """A join gives two columns of one name, and a JSON object would keep only the last."""
    given: list[str] = []
    for name in names:
        others = (f"{name}_{number}" for number in range(2, 2 * len(names) + 2))
        free = (other for other in others if other not in given and other not in names)
        given.append(next(free) if name in given else name)
    return given
