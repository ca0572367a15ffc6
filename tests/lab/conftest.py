import pytest

from tests.lab.harness import Lab


def _shared(nodes):
    lab = Lab(nodes)
    yield lab
    lab.close()


@pytest.fixture(scope="module")
def lab2():
    yield from _shared(2)


@pytest.fixture(scope="package")
def lab4():
    yield from _shared(4)
