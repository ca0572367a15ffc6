"""`epstress lab`: run a command on the head of a multi-node cluster on this machine."""

import os
from typing import TYPE_CHECKING

import click
from pydantic import ValidationError

from stress.errors import BadInput
from stress.faults.actions.lab import LabRequest
from stress.faults.link import NetworkFault
from stress.faults.registry import fault_kinds, one_of
from stress.fields.problems import FieldError
from stress.fields.units import Section
from stress.lab.entry import run_in_lab
from stress.lab.wiring import MAX_NODES
from stress.scenario.document import dotted, parse, printable
from stress.scenario.explain import explain
from stress.scenario.schema import Scenario
from stress.scenario.topology import Topology


@click.command("lab", context_settings={"allow_interspersed_args": False})
@click.option(
    "--nodes",
    type=click.IntRange(1, MAX_NODES),
    default=2,
    show_default=True,
    help="Nodes in the cluster, the head included.",
)
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="YAML",
    help="A network fault that stands from the start: '{kind: loss, node: 1, fraction: 5%}'.",
)
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
def command(nodes: int, faults: tuple[str, ...], words: tuple[str, ...]) -> int:
    """Run a command in a multi-node Ray cluster on this machine.

    Each node has its own network namespace and raylet, and nothing can reach outside. COMMAND (a
    shell by default) runs on the head, in this folder, where `epstress run` and `ray job submit`
    work as typed. The exit code is COMMAND's, and nothing is left afterwards.
    """
    standing = [_standing_fault(text, nodes) for text in faults]
    return run_in_lab(nodes, standing, list(words) or [os.environ.get("SHELL") or "/bin/sh"])


if TYPE_CHECKING:
    AnyNetworkFault = NetworkFault
else:
    AnyNetworkFault = one_of(
        fault for fault in fault_kinds().values() if issubclass(fault, NetworkFault)
    )


class _Standing(Section):
    fault: AnyNetworkFault


def _standing_fault(text: str, nodes: int) -> LabRequest:
    source = f"--fault {printable(text)[:80]}"
    try:
        fault = _Standing(fault=parse(text, source, numbered=False).root).fault
        fault.check_against(Scenario(topology=Topology(nodes=nodes)))
    except ValidationError as error:
        path, message = next(explain(_Standing, error))
        raise BadInput(f"{source}: {dotted(path[1:] or path)}: {message}") from None
    except FieldError as error:
        raise BadInput(f"{source}: {dotted(error.path)}: {error}") from None
    if fault.model_fields_set & {"step", "layer", "phase"}:
        raise BadInput(f"{source}: it stands from the start, so it has no step, layer or phase.")
    request = fault.lab_request({node: node for node in range(nodes)})
    if request is None:
        raise BadInput(f"{source}: a lab cannot apply {fault.kind}.")
    return request
