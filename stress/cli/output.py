"""What every command that gives a result shares: `--json` owns stdout."""

import json
from typing import TYPE_CHECKING, Any

import click

from stress.kinds import ExitCode

if TYPE_CHECKING:
    from stress.history.results.base import CommandResult

json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print one JSON document on stdout, and all else on stderr.",
)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def conclude(result: "CommandResult", as_json: bool) -> ExitCode:
    """Print a command's result, and return the exit code of its verdict."""
    from rich.console import Console

    from stress.report.terminal.printing import print_result

    print_result(result, Console(stderr=as_json))
    if as_json:
        print_json(result.as_json())
    return result.verdict.exit_code
