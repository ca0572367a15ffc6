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


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        if not torch.cuda.is_available():
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch finds none"))
