import contextlib

import pytest

from tests.rdma import guest
from tests.rdma.machine import Machine


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("rdma") / "console.txt")) as machine:
        machine.start()
        yield machine


@pytest.fixture
def machine(booted):
    """Its fabric is healthy at the start of each test, and no test leaves a process behind."""
    yield booted
    booted.restore()
    assert booted.run(guest.probe_processes) == []
