"""`epstress query`."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from stress.cli.output import json_option
from stress.cli.streams import has_reader
from stress.errors import BadInput, suggest
from stress.query.named import NAMED, sql_of

_NAMES = "\n".join(f"{name:28}{query.summary}" for name, query in NAMED.items())


@click.command("query", epilog=f"\b\nNamed queries:\n{_NAMES}")
@click.argument("text", metavar="SQL", required=False)
@click.option(
    "--results",
    default="results",
    show_default=True,
    metavar="DIR_OR_URI",
    help="Every run under this, at any depth, is in the tables.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    help="How to print the rows. Default: table.",
)
@click.option("--csv", "as_csv", is_flag=True, help="The same as --format csv.")
@json_option
@click.option("--columns", is_flag=True, help="List the columns, with type, unit and meaning.")
@click.option("--list", "names", is_flag=True, help="List the named queries.")
@click.option("--show", is_flag=True, help="Print a named query's SQL, and do not run it.")
def command(
    text: str | None,
    results: str,
    form: str | None,
    as_csv: bool,
    as_json: bool,
    columns: bool,
    names: bool,
    show: bool,
) -> None:
    """Run SQL, a named query, or standard input (-) over many runs, with DuckDB."""
    forms = {form, "csv" if as_csv else None, "json" if as_json else None}
    form, *others = sorted(filter(None, forms)) or ["table"]
    if others:
        raise click.UsageError(f"give one format, not {form} and {others[0]}")
    if columns:
        _list_columns(text, form)
    elif names:
        _write(["name", "answers"], ([name, one.summary] for name, one in NAMED.items()), form)
    elif text is None:
        raise click.UsageError(f"give SQL, or one of: {', '.join(NAMED)}")
    elif show:
        _show(sql_of(text), form)
    else:
        _ask(sql_of(_standard_input() if text == "-" else text), results, form)


def _ask(sql: str, results: str, form: str) -> None:
    from stress.query.engine import answer
    from stress.query.finding import find_runs
    from stress.scenario.document import printable

    found = find_runs(results)
    with contextlib.ExitStack() as stack:
        try:
            result = stack.enter_context(answer(sql, found))
        finally:
            for problem in found.skipped:
                click.echo(f"warning: not read whole: {printable(problem)}", err=True)
        rows = itertools.takewhile(lambda _: has_reader(sys.stdout), result.rows)
        _write(result.columns, rows, form, skipped=found.skipped)


def _list_columns(table: str | None, form: str) -> None:
    from stress.query.tables import SCHEMAS, columns

    if table is not None and table.lower() not in SCHEMAS:
        raise BadInput(f"no table is called {table!r:.60}. {suggest(table, SCHEMAS)}")
    rows = [one for one in columns() if table is None or one["table"] == table.lower()]
    _write(list(rows[0]), (list(one.values()) for one in rows), form)


def _show(sql: str, form: str) -> None:
    if form == "table":
        click.echo(sql)
    else:
        _write(["sql"], [[sql]], form)


def _standard_input() -> str:
    from stress.scenario.document import MAX_FILE_BYTES, decode

    return decode(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "standard input")


def _write(columns: Sequence[str], rows: Iterable[Sequence[Any]], form: str, **about: Any) -> None:
    from stress.query import formats

    if form == "json":
        formats.write_json(columns, rows, about, sys.stdout)
    elif form == "csv":
        formats.write_csv(columns, rows, sys.stdout)
    elif not formats.write_table(columns, rows, sys.stdout):
        most = f"{formats.MAX_TABLE_ROWS:,} rows"
        click.echo(f"A table cuts long cells and ends at {most}. --csv has it all.", err=True)
    sys.stdout.flush()
