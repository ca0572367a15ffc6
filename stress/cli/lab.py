"""`epstress lab`: run a command on the head of a multi-node cluster on this machine."""

import os

import click

from stress.lab.entry import run_in_lab
from stress.lab.wiring import MAX_NODES


@click.command("lab", context_settings={"allow_interspersed_args": False})
@click.option(
    "--nodes",
    type=click.IntRange(1, MAX_NODES),
    default=2,
    show_default=True,
    help="Nodes in the cluster, the head included.",
)
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
def command(nodes: int, words: tuple[str, ...]) -> int:
    """Run a command in a multi-node Ray cluster on this machine.

    Each node has its own network namespace and raylet, and nothing can reach outside. COMMAND (a
    shell by default) runs on the head, in this folder, where `epstress run` and `ray job submit`
    work as typed. The exit code is COMMAND's, and nothing is left afterwards.
    """
    return run_in_lab(nodes, list(words) or [os.environ.get("SHELL") or "/bin/sh"])
