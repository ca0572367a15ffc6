"""Imports the class of a back end."""

import importlib

from stress.errors import CannotStart
from stress.exchange.protocol import PROTOCOL_VERSION, Exchange
from stress.scenario.schema import Scenario


def exchange_class(scenario: Scenario) -> type[Exchange]:
    backend = scenario.backend_info
    target = dict(backend.routes).get(scenario.route, backend.target)
    module, _, name = target.partition(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise CannotStart(f"cannot load the back end {target}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Exchange)):
        raise CannotStart(f"{target} is not a subclass of stress.api.Exchange")
    if found.protocol_version != PROTOCOL_VERSION:
        raise CannotStart(
            f"{target} speaks protocol {found.protocol_version}, and epstress {PROTOCOL_VERSION}"
        )
    return found
