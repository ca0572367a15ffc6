import socket
import time

from stress.machine import probe


def test_a_handshake_that_takes_the_whole_budget_still_leaves_time_to_measure(monkeypatch):
    connected_s, ends_s = [], []

    class Queued(socket.socket):
        def connect(self, address):
            time.sleep(probe.BUDGET_S)
            super().connect(address)
            connected_s.append(time.monotonic())

    def transfer(connection, end_s):
        ends_s.append(end_s)
        return probe.Probe(reachable=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(probe.socket, "socket", Queued)
        monkeypatch.setattr(probe, "transfer", transfer)
        probe.probe_all([("127.0.0.1", listener.getsockname())])
    assert ends_s[0] - connected_s[0] > probe.BUDGET_S / 2
