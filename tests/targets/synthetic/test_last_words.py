"""A rank's error is sent even if its GPU never answers. `torch.cuda` is a stand-in here."""

import threading
import types

import pytest
import torch

from stress.targets.synthetic.rank.main import hear_the_gpu_out

TIMEOUT = RuntimeError("DeepEP error: CPU recv timeout")


@pytest.fixture
def sync_with(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(query=bool))
    return lambda function: monkeypatch.setattr(torch.cuda, "synchronize", function)


def test_a_kernel_that_waits_for_ever_does_not_hold_the_error_back(sync_with):
    released = threading.Event()
    sync_with(lambda device: released.wait())
    try:
        assert hear_the_gpu_out(TIMEOUT, library_timeout_s=0.1) is TIMEOUT
    finally:
        released.set()


def test_a_kernel_that_traps_gives_the_later_error(sync_with):
    def trap(device):
        raise RuntimeError(f"unspecified launch failure on {device}")

    sync_with(trap)
    assert str(hear_the_gpu_out(TIMEOUT, 100)) == "unspecified launch failure on 3"
