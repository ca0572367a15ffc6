"""What an agent tells its ranks. It imports no torch, so the agent can make it."""

import signal
from dataclasses import dataclass

from stress.scenario.schema import Scenario

# A rank prints its stacks when its agent sends it this.
DUMP_STACKS = signal.SIGUSR1


@dataclass(frozen=True, kw_only=True)
class Job:
    """One node's part of a run."""

    scenario: Scenario
    node: int
    num_hosts: int
    # Of the ranks on this node's host: how many belong to earlier nodes, and how many there are.
    ranks_before: int
    ranks_on_host: int
    # Where rank 0 listens for the rendezvous.
    master: tuple[str, int]
    # The name of the soft NIC's socket, if there is one.
    nic_socket: str | None = None
