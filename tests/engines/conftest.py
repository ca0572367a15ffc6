import os
import shutil

import pytest


@pytest.fixture(autouse=True)
def an_engine_is_set_up(request):
    engine = "sglang" if request.path.stem == "test_sglang" else "vllm"
    if not (os.environ.get("MODEL") and shutil.which(engine)):
        pytest.skip(f"needs {engine}: see examples/cpu_engines/README.md")
