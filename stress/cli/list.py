"""`epstress list`."""

import inspect
import typing

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stress.backends.registry import backend_names, backend_spec
from stress.cli.output import json_option, print_json
from stress.errors import CannotStart
from stress.faults.registry import fault_kinds
from stress.scenario.campaign_loading import builtin_campaigns, parse_campaign, read_campaign
from stress.scenario.document import printable
from stress.scenario.loading import builtin_scenarios, load_scenario
from stress.scenario.presets import PRESETS
from stress.scenario.routing import Routing


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the built-in scenarios, campaigns, back ends, faults, routings and model presets."""
    scenarios = {name: load_scenario(path) for name, path in builtin_scenarios().items()}
    sections = {
        "scenarios": {name: one.description or "" for name, one in scenarios.items()},
        "campaigns": {
            name: parse_campaign(*read_campaign(str(path))).campaign.description or ""
            for name, path in builtin_campaigns().items()
        },
        "backends": {name: _backend_summary(name) for name in backend_names()},
        "faults": {kind: _summary(fault) for kind, fault in fault_kinds().items()},
        "routings": _routings(),
        "presets": {
            name: "hidden {hidden}, top-{num_topk} of {num_experts}, {layers} layers".format(
                **shape
            )
            for name, shape in PRESETS.items()
        },
    }
    if as_json:
        print_json(
            {
                title: [{"name": name, "description": text} for name, text in entries.items()]
                for title, entries in sections.items()
            }
        )
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    for title, entries in sections.items():
        table.add_row(Text(title, "bold"))
        for name, text in entries.items():
            table.add_row(Text(f"  {name}"), Text(text))
    Console().print(table)


def _backend_summary(name: str) -> str:
    try:
        return backend_spec(name).summary
    except CannotStart as error:
        return printable(str(error))


def _routings() -> dict[str, str]:
    return {
        typing.get_args(routing.model_fields["kind"].annotation)[0]: _summary(routing)
        for routing in typing.get_args(typing.get_args(Routing)[0])
    }


def _summary(kind: type) -> str:
    """The first paragraph of its docstring."""
    return " ".join((inspect.getdoc(kind) or "").partition("\n\n")[0].split())
