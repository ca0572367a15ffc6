"""The options of `run`, which the commands that run many scenarios take too."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from stress.errors import BadInput

if TYPE_CHECKING:
    from stress.runner.run import Options

Command = TypeVar("Command", bound=Callable[..., Any])
_ALLOW_COMMANDS = "epstress.allow_commands"

set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="A.B=V",
    help="Change a key of the scenario, such as workload.steps=10 or faults.0.rank=3.",
)
address_option = click.option(
    "--address",
    metavar="ADDRESS",
    help="The Ray cluster to use. Default: RAY_ADDRESS, or else this host alone.",
)


def _split_hosts(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    hosts = None if text is None else text.replace(",", " ").split()
    if hosts == []:
        raise click.BadParameter("names no host")
    return hosts


hosts_option = click.option(
    "--hosts",
    metavar="A,B,...",
    callback=_split_hosts,
    help="Only these hosts, by name or address. Default: all that can run ranks.",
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
    address_option,
    click.option("--run-id", metavar="ID", help="The folder's name. Default: time and scenario."),
    click.option("--label", "labels", multiple=True, metavar="K=V", help="Stored with the run."),
    click.option(
        "--allow-commands",
        is_flag=True,
        expose_value=False,
        callback=lambda context, _, value: context.meta.update({_ALLOW_COMMANDS: value}),
        help="Let the scenario run its server's command, and those of its `command` faults.",
    ),
)


def run_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def options_from(out: str, run_id: str | None, labels: Iterable[str]) -> "Options":
    """What the current command's `run_options` ask of the runner."""
    from stress.runner.run import Options

    allowed = click.get_current_context().meta[_ALLOW_COMMANDS]
    return Options(out=out, run_id=run_id, labels=parse_labels(labels), allow_commands=allowed)


def parse_labels(labels: Iterable[str]) -> dict[str, str]:
    parsed = {}
    for label in labels:
        key, equals, value = label.partition("=")
        if not key or not equals:
            raise BadInput(f"--label {label!r:.60}: expected KEY=VALUE")
        parsed[key] = value
    return parsed
