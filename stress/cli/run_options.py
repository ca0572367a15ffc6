"""The options of `run`, which the commands that run many scenarios take too."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from stress.errors import BadInput

Command = TypeVar("Command", bound=Callable[..., Any])

set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="A.B=V",
    help="Change a key of the scenario, such as workload.steps=10 or faults.0.rank=3.",
)
_OPTIONS = (
    set_option,
    click.option(
        "--out",
        default="results",
        show_default=True,
        metavar="DIR_OR_URI",
        help="Where the run's folder is made.",
    ),
    click.option(
        "--address",
        metavar="ADDRESS",
        help="The Ray cluster to use. Default: RAY_ADDRESS, or else a Ray of its own on this host.",
    ),
    click.option("--run-id", metavar="ID", help="The folder's name. Default: time and scenario."),
    click.option("--label", "labels", multiple=True, metavar="K=V", help="Stored with the run."),
)


def run_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def parse_labels(labels: Iterable[str]) -> dict[str, str]:
    parsed = {}
    for label in labels:
        key, equals, value = label.partition("=")
        if not key or not equals:
            raise BadInput(f"--label {label!r:.60}: expected KEY=VALUE")
        parsed[key] = value
    return parsed
