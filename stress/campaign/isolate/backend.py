"""The back end of `isolate`'s own workload: the image's DeepEP, since that is what hangs."""

from collections.abc import Callable, Sequence

from stress.campaign.isolate.search import GroupTrial
from stress.campaign.isolate.workload import on_hosts, own_workload
from stress.errors import BadInput
from stress.limits import predict
from stress.scenario.schema import Scenario

# In order of preference, each with its tokens per rank. The first moves the most data.
_DEEPEP = {"deepep": 4096, "deepep-v2": 4096, "deepep-ll": 128}


def choose_workload(
    gpus_per_host: int,
    overrides: Sequence[str],
    try_alone: Callable[[Scenario], Sequence[GroupTrial]],
) -> tuple[Scenario, str]:
    """The workload, and why it has its back end. Only a trial shows what an image can start.

    A back end that starts and then fails is taken: that failure is what `isolate` looks for.
    """
    plain = own_workload(gpus_per_host, overrides)
    if any(override.partition("=")[0].strip() == "backend" for override in overrides):
        return plain, "it was asked for"
    if not gpus_per_host:
        return plain, "the hosts have no GPU"
    obstacles = []
    for backend, tokens in _DEEPEP.items():
        defaults = (f"backend={backend}", f"workload.tokens_per_rank={tokens}")
        try:
            scenario = own_workload(gpus_per_host, (*defaults, *overrides))
            crossed = [
                one for hosts in (["a"], ["a", "b"]) for one in predict(on_hosts(scenario, hosts))
            ]
        except BadInput:
            obstacles.append(f"{backend} does not take the values of --set")
            continue
        if crossed:
            obstacles.append(f"{backend} does not fit: {crossed[0].message}")
            continue
        trials = try_alone(scenario)
        if any(trial.passed is not None for trial in trials):
            return scenario, "; ".join(["it is the image's DeepEP", *obstacles])
        obstacles.append(f"{backend} did not start: {trials[0].reason}")
    return plain, "; ".join(["no DeepEP could run", *obstacles])
