import pytest

from stress.campaign.isolate.backend import choose_workload
from stress.campaign.isolate.search import GroupTrial

V1, V2 = ("deepep", "deepep-ll"), ("deepep-v2",)


def choose(gpus, image, *overrides, passed=True):
    def try_alone(scenario):
        started = GroupTrial(("b",), passed if scenario.backend in image else None)
        return [GroupTrial(("a",), None, reason="it is not here"), started]

    scenario, reason = choose_workload(gpus, overrides, try_alone)
    return scenario.backend, reason


@pytest.mark.parametrize(
    ("gpus", "image", "overrides", "backend", "said"),
    [
        (8, V1 + V2, [], "deepep", "it is the image's DeepEP"),
        (8, V2, [], "deepep-v2", "deepep did not start: it is not here"),
        (4, V1 + V2, [], "deepep-v2", "deepep does not fit: each 8 consecutive ranks"),
        (4, V1, [], "deepep-ll", "deepep-v2 did not start"),
        (8, (), [], "nccl", "no DeepEP could run"),
        (8, V1, ["backend=nccl"], "nccl", "it was asked for"),
        (8, V1, ["route=rail"], "nccl", "deepep does not take the values of --set"),
        (0, V1, [], "gloo", "the hosts have no GPU"),
    ],
)
def test_the_images_deepep_comes_first(gpus, image, overrides, backend, said):
    chosen, reason = choose(gpus, image, *overrides)
    assert (chosen, said in reason) == (backend, True), reason


def test_a_deepep_that_starts_and_fails_is_not_swapped_for_one_that_passes():
    assert choose(8, V1, passed=False)[0] == "deepep"
