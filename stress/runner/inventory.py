"""Takes the inventory of a cluster's hosts, for `doctor`."""

from collections.abc import Sequence

from stress.analysis.health import Checkup, check_up
from stress.errors import BadInput
from stress.launch.cluster import Cluster
from stress.machine.inventory import take_inventory
from stress.runner.interrupt import Interrupt


def examine(
    cluster: Cluster,
    names: Sequence[str] | None,
    timeout_s: float,
    interrupt: Interrupt,
    probe: bool | None = None,
) -> Checkup:
    """`probe`: whether the RDMA probe is required or left out. By default it runs if it can."""
    if cluster.embedded:
        if names:
            raise BadInput("--hosts needs a cluster, and there is no --address or RAY_ADDRESS")
        inventory = take_inventory()
        return check_up({inventory.host: inventory}, {}, must_probe=bool(probe))
    with interrupt.at_once():
        cluster.connect()
    from stress.launch.hosts import ask_each, dead_hosts, live_hosts, named, workers
    from stress.runner.rdma_hosts import probe_hosts

    hosts = named(names, live_hosts()) if names else workers(live_hosts())
    answers, silent = ask_each(hosts, take_inventory, timeout_s, interrupt.check)
    heard = [host for host in hosts if host.name in answers]
    survey = None if probe is False else probe_hosts(heard, interrupt.check)
    return check_up(answers, silent if names else silent | dead_hosts({}), survey, bool(probe))
