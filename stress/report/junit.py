"""A soak's verdict as JUnit XML. Whatever keeps the soak from passing is a failure or an error."""

from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from stress.history.results.soak import SoakResult
from stress.kinds import Verdict
from stress.report.terminal.soak import drift_in_words, finding_lines
from stress.scenario.document import printable

JUNIT_NAME = "junit.xml"
# A test's group and name, then its `failure`, `error` or `skipped`, if any, and the lines of that.
_Test = tuple[str, str, str | None, list[str]]
_MARKS = {Verdict.FAIL: "failure", Verdict.INCONCLUSIVE: "error"}


def junit(result: SoakResult) -> bytes:
    tests = list(_tests(result))
    marks, name = Counter(mark for _, _, mark, _ in tests), printable(result.name)
    totals = {
        "tests": str(len(tests)),
        "failures": str(marks["failure"]),
        "errors": str(marks["error"]),
        "time": f"{result.duration_s:.3f}",
    }
    root = ElementTree.Element("testsuites", {"name": "epstress", **totals})
    about = {
        "name": name,
        "skipped": str(marks["skipped"]),
        "timestamp": result.started_at[:19],
    }
    suite = ElementTree.SubElement(root, "testsuite", {**about, **totals})
    properties = ElementTree.SubElement(suite, "properties")
    facts = {key: getattr(result, key) for key in ("run_id", "path", "verdict", "trials", "seed")}
    for key, value in (facts | {f"label.{k}": v for k, v in result.labels.items()}).items():
        ElementTree.SubElement(
            properties, "property", name=printable(key), value=printable(str(value))
        )
    for group, title, mark, lines in tests:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"{name}.{group}", name=printable(title)
        )
        # A library's message may hold characters that XML cannot.
        said = [printable(line) for line in lines]
        detail = ElementTree.SubElement(
            case, mark or "system-out", {"message": said[0]} if mark else {}
        )
        detail.text = "\n".join(said)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _tests(result: SoakResult) -> Iterator[_Test]:
    coverage, baseline = result.coverage, result.baseline
    yield "soak", "verdict", _MARKS.get(result.verdict), [result.reason]
    for finding in result.findings:
        yield "findings", finding.signature, "failure", finding_lines(finding)
    tried = f"{coverage.values_tried} of {coverage.values_possible} values tried"
    yield (
        "soak",
        "minimum coverage",
        None if coverage.met else "error",
        [*coverage.missed, tried],
    )
    if baseline is not None:
        yield "soak", "baseline", _MARKS.get(baseline.verdict), [baseline.reason]
    # What has drifted is among the findings.
    for row in (row for row in result.drift if row.state != "drifted"):
        title = " of ".join(filter(None, (row.metric, row.of)))
        yield "drift", title, "skipped" if row.why else None, [drift_in_words(row)]
