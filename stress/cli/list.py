"""`epstress list`."""

import inspect
import typing
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stress.cli.output import json_option, print_json
from stress.scenario.backends import BACKENDS
from stress.scenario.campaign_loading import builtin_campaigns, parse_campaign, read_campaign
from stress.scenario.loading import builtin_scenarios, load_scenario
from stress.scenario.presets import PRESETS
from stress.scenario.routing import Routing
from stress.scenario.schema import Fault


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
        "backends": {name: backend.summary for name, backend in BACKENDS.items()},
        "faults": _kinds(Fault),
        "routings": _kinds(Routing),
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


def _kinds(annotated_union: Any) -> dict[str, str]:
    """Each kind's name and the first paragraph of its docstring."""
    kinds = {}
    for kind in typing.get_args(typing.get_args(annotated_union)[0]):
        (name,) = typing.get_args(kind.model_fields["kind"].annotation)
        kinds[name] = " ".join((inspect.getdoc(kind) or "").partition("\n\n")[0].split())
    return kinds
