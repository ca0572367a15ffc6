"""`epstress doctor`."""

import contextlib
import sys

import click

from stress.cli.output import json_option, print_json
from stress.cli.run_options import address_option, hosts_option
from stress.kinds import ExitCode
from stress.runner.interrupt import Interrupt, Interrupted


@click.command("doctor")
@address_option
@hosts_option
@click.option("--devices", is_flag=True, help="Also list every GPU, RDMA port and interface.")
@click.option(
    "--timeout",
    "timeout_s",
    type=click.IntRange(1, 3600),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a host's answer.",
)
@click.option(
    "--probe/--no-probe",
    default=None,
    help="Require the RDMA probe between the hosts, or leave it out. Default: run it if it can.",
)
@json_option
def command(
    address: str | None,
    hosts: list[str] | None,
    devices: bool,
    timeout_s: int,
    probe: bool | None,
    as_json: bool,
) -> ExitCode:
    """List each host's GPUs, RDMA ports and libraries, and say which host differs.

    It also probes the RDMA links between the hosts, with about 10 ms of traffic on each.
    It reserves nothing and starts no CUDA context, so it can run beside a serving job. With no
    cluster, it looks at this host.
    """
    from rich.console import Console

    from stress.launch.cluster import Cluster
    from stress.report.terminal.doctor import document, show
    from stress.runner.inventory import examine

    try:
        with (
            Interrupt() as interrupt,
            contextlib.redirect_stdout(sys.stderr),
            Cluster(address) as cluster,
        ):
            checkup = examine(cluster, hosts, timeout_s, interrupt, probe)
    except Interrupted:
        raise click.Abort from None
    show(checkup, Console(stderr=as_json), devices)
    if as_json:
        print_json(document(checkup))
    return checkup.verdict.exit_code
