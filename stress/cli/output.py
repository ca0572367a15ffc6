"""What every command that gives a result shares: `--json` owns stdout."""

import json
from typing import Any

import click

json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print one JSON document on stdout, and all else on stderr.",
)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))
