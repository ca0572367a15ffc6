"""A plug-in's name and options are its own, however much they look like a built-in's."""

from stress.limits import predict
from tests.running import scenario

BORROWED = {"timeout": "when it likes", "deepep_config": "no-such-file.json", "num_sms": -1}


def test_a_plugin_called_deepep_is_like_any_other():
    faults = [{"kind": "partition", "link": [0, 1], "step": 5, "duration": "1s"}]
    case = scenario(backend="deepep_like:Gather", backend_options=BORROWED, faults=faults)
    assert case.options.model_dump() == BORROWED
    assert (case.library_timeout_s, case.backend_info.packages) == (None, ())
    assert not predict(case)


def test_a_plugins_options_change_nothing_in_how_it_is_run(run):
    run(backend="examples.gather_backend:Gather", backend_options=BORROWED).assert_clean()
