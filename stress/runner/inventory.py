"""Takes the inventory of a cluster's hosts, for `doctor`."""

from collections.abc import Sequence

from stress.analysis.health import Checkup, check_up
from stress.errors import BadInput
from stress.launch.cluster import Cluster
from stress.machine.inventory import take_inventory
from stress.runner.interrupt import Interrupt


def examine(
    cluster: Cluster, names: Sequence[str] | None, timeout_s: float, interrupt: Interrupt
) -> Checkup:
    if cluster.embedded:
        if names:
            raise BadInput("--hosts needs a cluster, and there is no --address or RAY_ADDRESS")
        inventory = take_inventory()
        return check_up({inventory.host: inventory}, {})
    with interrupt.at_once():
        cluster.connect()
    from stress.launch.hosts import ask_each, dead_hosts, live_hosts, named, workers

    hosts = named(names, live_hosts()) if names else workers(live_hosts())
    answers, silent = ask_each(hosts, take_inventory, timeout_s, interrupt.check)
    return check_up(answers, silent if names else silent | dead_hosts({}))
