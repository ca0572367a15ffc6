"""Programs written for a release keep working, and the folders that it stored open whole.

`probe.py` says what each case does, `matching.py` what may change, and `record.py` how the
recordings are made. Never edit a recording. If a release gave a wrong result and you have
corrected it, add the field to `CORRECTED` with the reason.
"""

import functools
import json

import pytest

from tests.release.matching import differences, narrowings
from tests.release.probe import EXACT, LIVE, SURFACE
from tests.release.workspace import HERE, Workspace

RELEASES = sorted(path.name for path in (HERE / "recorded").iterdir())
# By version and case: the paths that may differ.
CORRECTED = {
    # The built-in campaign has gained axes, for side traffic and rebalancing.
    ("0.1.0", "check smoke --set soak.faults.hang=0"): ("/json/values",),
    # These two lines do not show how ranks 1 and 2 ended, so they may have had the error too.
    ("0.1.0", "triage inputs/out-of-memory.log"): ("/json/suspects",),
    ("0.1.0", "api.triage inputs/out-of-memory.log"): ("/attributes/suspects", "/json/suspects"),
}


@functools.cache
def recorded(version, group):
    return json.loads((HERE / "recorded" / version / f"{group}.json").read_text())


def cases(groups):
    return [
        pytest.param(version, group, case, id=f"{version}-{group}-{case}")
        for version in RELEASES
        for group in groups
        for case in recorded(version, group)
    ]


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    """Each group is probed once, in its own copy of the release's files."""

    @functools.cache
    def observed(version, group):
        workspace = Workspace(tmp_path_factory.mktemp(group).resolve(), HERE.parents[1])
        return workspace.unpack(HERE / "recorded" / version).observe(group)

    return observed


def unexcused(found, version, case):
    corrected = CORRECTED.get((version, case), ())
    return [f"{path} {complaint}" for path, complaint in found if path not in corrected]


@pytest.mark.parametrize("group", SURFACE)
@pytest.mark.parametrize("version", RELEASES)
def test_what_the_release_accepted_is_accepted(observe, version, group):
    broken = unexcused(
        narrowings(recorded(version, group), observe(version, group)), version, group
    )
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(("version", "group", "case"), cases([*EXACT, *LIVE]))
def test_what_the_release_gave_is_given(observe, version, group, case):
    seen = observe(version, group)[case]
    broken = unexcused(differences(recorded(version, group)[case], seen), version, case)
    assert not broken, "\n".join([*broken, seen.get("stderr", "")])
