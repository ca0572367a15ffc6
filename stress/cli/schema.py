"""`epstress schema`."""

import click

from stress.cli.output import json_option, print_json


@click.command("schema")
@click.argument(
    "kind", type=click.Choice(["scenario", "campaign"], case_sensitive=False), default="scenario"
)
@json_option
def command(kind: str, as_json: bool) -> None:
    """Print the JSON Schema of a scenario or a campaign, for an editor."""
    from stress.scenario.campaign import Campaign
    from stress.scenario.json_schema import json_schema
    from stress.scenario.schema import Scenario

    print_json(json_schema(Campaign if kind == "campaign" else Scenario))
