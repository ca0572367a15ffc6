"""A known crash does not hide a new one."""

import traceback
from pathlib import Path

import pytest

from stress.analysis.exception_origin import origin_in, split_message
from stress.analysis.signature import signature_of
from stress.campaign.compare.campaign import Rules, compare
from stress.history.reader import Folder
from tests.campaign.made_up import STALL, write_run

KNOWN = "ValueError: slot 7 is taken [in pack of buffer.py: take(slot)]"


def judged(base, new):
    return compare(Folder.at(str(base)), Folder.at(str(new)), Rules(failures_only=True)).as_json()


@pytest.mark.parametrize(
    ("kind", "before", "after", "verdict"),
    [
        ("unknown", KNOWN, KNOWN.replace("7", "12"), "pass"),
        ("unknown", KNOWN, KNOWN.replace("Value", "Index"), "fail"),
        ("unknown", KNOWN, KNOWN.replace("pack", "unpack"), "fail"),
        ("unknown", KNOWN, KNOWN.replace("buffer", "queue"), "fail"),
        ("unknown", KNOWN, KNOWN.replace("taken", "torn"), "inconclusive"),
        ("unknown", KNOWN, KNOWN.replace("take(", "free("), "inconclusive"),
        # A base that an earlier release stored has no place.
        ("unknown", "ValueError: slot 3 is taken", KNOWN, "pass"),
        ("unknown", "ValueError: no room", KNOWN, "inconclusive"),
        ("unknown", "KeyError: slot 3 is taken", KNOWN, "fail"),
        ("process_died", "rank 0 exited with code 1", "rank 1 exited with code 1", "pass"),
        ("process_died", "rank 0 exited with code 1", "rank 0 got SIGSEGV", "inconclusive"),
        ("ep_assertion", "/a/ep.cpp:9 'x.dim()'", "/b/ep.cpp:12 'x.dim()'", "pass"),
        ("ep_assertion", "/a/ep.cpp:9 'x.dim()'", "/a/ep.cpp:9 'rank < n'", "inconclusive"),
    ],
)
def test_failures_of_one_kind_are_told_apart(tmp_path, kind, before, after, verdict):
    for side, message in (("base", before), ("new", after)):
        write_run(tmp_path / side)
        write_run(tmp_path / side, failure={**STALL, "kind": kind, "message": message})
    result = judged(tmp_path / "base", tmp_path / "new")
    assert (result["verdict"], result["failures"][0]["message"]) == (verdict, after)


def crash(run, bug):
    return run(
        backend="tests.campaign.crashing:Crashing",
        backend_options={"bug": bug},
        topology={"nodes": 1, "ranks_per_node": 1},
    )


def test_one_exception_in_another_function_is_a_new_failure(run):
    base, new = crash(run, "pack"), crash(run, "unpack")
    assert str(signature_of(new)) == "unknown (IndexError at crashing.py:unpack) in dispatch"
    result = judged(base["path"], new["path"])
    assert [failure["change"] for failure in result["failures"]] == ["new", "fixed"]


def test_a_bare_assertion_on_the_queue_depth_is_named_with_its_source(run):
    failure = crash(run, "too_shallow")["failure"]
    assert failure["kind"] == "ep_assertion"
    assert "assert self.nvshmem_qp_depth >= (len(rows) + 1) * 2" in failure["message"]


def test_the_place_is_the_first_of_a_chain_and_outside_the_standard_library():
    def read():
        return Path("/no/such/file").read_text()

    try:
        try:
            read()
        except OSError as error:
            raise RuntimeError("it could not start") from error
    except RuntimeError:
        origin = origin_in(traceback.format_exc())
    assert origin.place == "test_crashes.py:read"
    text, stored = split_message(f"OSError: [Errno 2] {origin}")
    assert (text, stored.place) == ("OSError: [Errno 2]", origin.place)
    assert stored.statement == 'return Path("/no/such/file").read_text()'
