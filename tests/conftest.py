import os

import pytest

from stress.launch.cluster import Cluster
from stress.launch.embedded import NO_REPORTS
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # `make test` runs two lanes side by side: one lab at a time, and all the rest.
        in_a_lab = item.path.parent.name == "lab" or item.path.name == "test_in_the_lab.py"
        item.add_marker(pytest.mark.xdist_group("lab" if in_a_lab else "rest"))
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        if not torch.cuda.is_available():
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch finds none"))
