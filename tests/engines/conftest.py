import os
import shutil

import pytest


@pytest.fixture(autouse=True)
def an_engine_is_set_up():
    if not (os.environ.get("MODEL") and shutil.which("vllm")):
        pytest.skip("needs a real engine: run `make test-engines`")
