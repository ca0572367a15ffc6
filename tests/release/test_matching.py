"""The comparisons let additions and new wording by, and nothing else."""

import pytest

from tests.release.matching import differences, narrowings, pattern_of

OUTPUT = {
    "verdict": "fail",
    "reason": "rank 1 died",
    "ranks": 2,
    "culprit": {"ranks": [1], "evidence": ["it was killed"]},
    "placement": [{"node": 0}],
}
RULES = {"run": {}, "run/--repeat": {"accepts": ["<a value>"], "default": "1", "min": 1, "max": 9}}


def paths(now, exact):
    return [path for path, _ in differences(pattern_of(OUTPUT, exact), now)]


@pytest.mark.parametrize("exact", [True, False])
def test_additions_and_new_wording_pass(exact):
    culprit = {"ranks": [1], "evidence": ["One.", "Two."], "new": 1}
    assert paths(OUTPUT | {"reason": "Other words.", "culprit": culprit, "new": 1}, exact) == []


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"verdict": "pass"}, "/verdict"),
        ({"reason": None}, "/reason"),
        ({"ranks": 2.0}, "/ranks"),
        ({"ranks": True}, "/ranks"),
        ({"culprit": None}, "/culprit"),
        ({"culprit": {"evidence": []}}, "/culprit/ranks"),
        ({"culprit": {"ranks": [0], "evidence": []}}, "/culprit/ranks/0"),
        ({"placement": []}, "/placement"),
        ({"placement": [{"index": 0}]}, "/placement/"),
    ],
)
def test_a_lost_field_or_another_type_or_code_fails(exact, change, path):
    (found,) = paths(OUTPUT | change, exact)
    assert found.startswith(path)


def test_a_number_is_held_unless_the_run_is_live():
    assert paths(OUTPUT | {"ranks": 3}, exact=True) == ["/ranks"]
    assert paths(OUTPUT | {"ranks": 3}, exact=False) == []


def test_rows_may_come_in_any_order_but_each_must_come():
    pattern = pattern_of({"json": {"rows": [{"n": 1}, {"n": 2}]}}, exact=True)
    assert not list(differences(pattern, {"json": {"rows": [{"n": 2}, {"n": 1}]}}))
    assert list(differences(pattern, {"json": {"rows": [{"n": 1}, {"n": 1}]}}))


@pytest.mark.parametrize(
    "change", [{"accepts": []}, {"default": "2"}, {"min": 2}, {"max": 8}, {"required": True}]
)
def test_a_narrower_input_fails(change):
    now = RULES | {"run/--repeat": RULES["run/--repeat"] | change}
    assert [path for path, _ in narrowings(RULES, now)] == ["run/--repeat"]


def test_only_a_new_command_may_require_a_new_flag():
    now = RULES | {"run/--new": {"required": True}, "new": {}, "new/--new": {"required": True}}
    assert [path for path, _ in narrowings(RULES, now)] == ["run/--new"]
