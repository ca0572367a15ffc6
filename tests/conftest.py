import fcntl
import os

import pytest

from stress.launch.cluster import Cluster
from stress.launch.embedded import NO_REPORTS
from tests.node_tree import make_tree, tree  # noqa: F401
from tests.reblaming import assert_blame_follows_from_stored_evidence
from tests.running import Runner

# Tests make their own clusters, and no client may ask a metadata address who it is.
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(NO_REPORTS, AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture(scope="session")
def cluster():
    """One embedded Ray for all the tests that run scenarios in this process."""
    with Cluster("local") as shared:
        yield shared


@pytest.fixture
def run(cluster, tmp_path):
    return Runner(cluster, tmp_path)


@pytest.fixture(scope="session", autouse=True)
def blame_each_stored_failure_again(tmp_path_factory):
    """For every run that failed in any test, its folder must give the run's own answer."""
    yield
    assert_blame_follows_from_stored_evidence(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request, tmp_path_factory):
    """Under pytest-xdist, tests share the card unless they are marked `alone`."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    folder = tmp_path_factory.getbasetemp().parent
    with (folder / "gpu.queue").open("w") as queue, (folder / "gpu.lock").open("w") as card:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(card, fcntl.LOCK_EX if _is_alone(request.node) else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield


def _is_alone(item):
    return item.get_closest_marker("alone") is not None


def _group_of(item):
    """`make test` has three processes. Tests that share a Ray, a lab or a file stay in one."""
    if "cluster" in item.fixturenames:
        return "embedded"
    return "lab" if item.path.parent.name == "lab" else item.module.__name__


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_is_alone)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        if not torch.cuda.is_available():
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch finds none"))
