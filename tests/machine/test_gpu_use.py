import pytest

from stress.machine.gpu_use import GpuUse, is_gpu_busy


@pytest.mark.parametrize(
    ("pid", "percents", "busy"),
    [
        (10, [100, 0], True),
        (11, [100, 0], False),
        # NVML knows a container's process by another id.
        (7, [100, 0], None),
        (7, [100, 99], True),
        (7, [100, None], None),
        (7, [], None),
    ],
)
def test_a_gpu_is_called_busy_only_if_it_must_be(pid, percents, busy):
    gpus = [GpuUse(n, percent, None, None, (10 + n,)) for n, percent in enumerate(percents)]
    assert is_gpu_busy(pid, gpus) is busy
