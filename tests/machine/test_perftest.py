"""Forms of perftest's output that tests/rdma does not meet, laid out as its source prints them."""

import pytest

from stress.machine.perftest import Check, Order, Output, command, read_output
from stress.machine.rdma_endpoints import Endpoint

END = Endpoint(port="mlx5_2:1", rate_gbps=400, gid_index=3, traffic_class=106, service_level=0)
HEADING = " #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]\n"


def order(check):
    return Order(check=check, local=END, remote=END, tcp_port=4000, server="10.0.0.2")


def test_the_users_settings_reach_the_command():
    assert " ".join(command(order(Check.TRANSFER))) == (
        "ib_write_bw --noPeak --CPU-freq --ib-dev=mlx5_2 --ib-port=1 --port=4000 --size=65536 "
        "--iters=7629 --qp-timeout=16 --gid-index=3 --tclass=106 --sl=0 10.0.0.2"
    )


@pytest.mark.parametrize(
    ("text", "cut_off_after_s", "expected"),
    [
        (
            " 65536      3052             0.00               46000.00\t\t     0.736000\n",
            None,
            (True, True, 46000 * 2**20),
        ),
        (
            " 65536      3052             0.00               inf    \t\t     inf\n",
            None,
            (True, True, None),
        ),
        (
            " Failed status-transport retry counter exceeded (12): wr_id 0 syndrom 0x81\n",
            None,
            (False, False, None),
        ),
        (
            " Failed status-local protection error (4): wr_id 12 syndrom 0x51\n",
            None,
            (None, False, None),
        ),
        ("", 5.0, (True, False, 7629 * 65536 / 5)),
        ("", 0.5, (None, False, None)),
    ],
)
def test_only_the_fabrics_silence_counts_against_it(text, cut_off_after_s, expected):
    probe = read_output(order(Check.TRANSFER), Output(HEADING + text, cut_off_after_s))
    assert (probe.answered, probe.finished, probe.bytes_per_s) == expected
