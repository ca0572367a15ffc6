"""The pages of repeat, sweep, shrink, isolate and compare, on made-up runs."""

import html
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from stress.campaign.repeat import repeat
from stress.campaign.series import Session
from stress.campaign.shrink.campaign import Budget, Failed, shrink
from stress.campaign.sweep.arms import arms_of
from stress.campaign.sweep.campaign import sweep
from stress.cli.compare import command as compare
from stress.errors import BadInput
from stress.history.results.isolate import IsolateFinding, IsolateResult, IsolateTrial
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from tests.campaign.made_up import STALL, verdict, write_run
from tests.report.histories import History
from tests.report.html.browser import chromium, find_chromium, visit
from tests.running import scenario, scenario_file

MARKUP = "</script><img src=x.png><a href=y>7*7</a>"
NOT_STARTED = {"verdict": "inconclusive", "outcome": "not_started"}


class Pages:
    """Each method makes a campaign and returns its page. A user's text in it is `MARKUP`."""

    def __init__(self, out, report, monkeypatch):
        self.out, self.report, self.file = out, report, out / "page.html"
        options = Options(out=str(out), run_id="it", labels={"image": MARKUP})
        self.session = Session(options, Cluster("local"), Interrupt())
        self.fields, self.runs = {}, 0
        monkeypatch.setattr("stress.campaign.series.run_scenario", self.run)

    def run(self, of, options, *_):
        self.runs += 1
        path = Path(options.out, options.run_id)
        fails = self.fails(of) and self.fields != NOT_STARTED
        if fails:
            History(path).last_rounds().frozen(2).write()
        fields = {"path": str(path), "warnings": [MARKUP], **self.fields}
        return verdict(of, STALL if fails else None, 100 + self.runs, **fields)

    def page_of(self, folder):
        code, _, err = self.report(folder, "--html", self.file)
        assert code in (0, 1, 3), err
        return self.file.read_text()

    def repeat(self):
        self.fails = lambda of: self.runs % 4 == 0
        return self.page_of(repeat(scenario(name=MARKUP), 12, self.session).path)

    def sweep(self):
        self.fails = lambda of: of.env["A"] == MARKUP
        arms = arms_of(str(scenario_file(self.out)), [], [f"env.A=off,{MARKUP}", "seed=1,2"])
        return self.page_of(sweep(arms, 5, self.session).path)

    def shrink(self):
        self.fails = lambda of: of.topology.ranks > 1
        found = write_run(self.out / "runs", scenario(name=MARKUP), failure=STALL)
        return self.page_of(shrink(Failed.read(str(found)), Budget(), self.session).path)

    def isolate(self):
        hosts = ["a", "b", "c", MARKUP]
        groups = [[one] for one in hosts] + [["a", "b"], ["b", "c"], ["c", MARKUP]]
        same = {"link": "network", "reason": MARKUP, "path": None, "attempt": 0}
        trials = [IsolateTrial(hosts=group, passed=True, step_s=0.01, **same) for group in groups]
        trials.append(IsolateTrial(hosts=["a", "c"], passed=False, step_s=None, **same))
        link = {"kind": "link", "nodes": [0, 2], "kubernetes_nodes": [None, "metal"]}
        result = IsolateResult(
            format=1,
            run_id="it",
            path="it",
            verdict="fail",
            finished=True,
            reason="drain 1 link",
            backend="gloo",
            hosts=hosts,
            trials=trials,
            suspects=[],
            untested=[],
            pairs_tested=4,
            pairs_possible=6,
            drain=[IsolateFinding(hosts=["a", "c"], reason="failed 3 of 3 tries", **link)],
        )
        (self.out / "isolate.json").write_text(result.model_dump_json())
        assert "link a - c (on metal): failed 3 of 3 tries" in self.report(self.out)[1]
        return self.page_of(self.out)

    def compare(self, file=None):
        for side, factor in (("base", 1.0), ("new", 1.3)):
            for us in (100, 101, 99, 102, 98):
                run = write_run(self.out / side, scenario(name=MARKUP), us=us * factor)
                env = [[("NCCL_X", side + MARKUP), ("HOME", f"/private/{side}")]]
                table = pa.table({"env": pa.array(env, pa.map_(pa.string(), pa.string()))})
                (run / "ranks").mkdir()
                pq.write_table(table, run / "ranks/part-000000.parquet")
        write_run(self.out / "new", scenario(name=MARKUP), failure={**STALL, "message": MARKUP})
        line = [
            str(one) for one in (self.out / "base", self.out / "new", "--html", file or self.file)
        ]
        done = CliRunner().invoke(compare, line, standalone_mode=False, catch_exceptions=False)
        assert done.return_value == 1
        return self.file.read_text()


@pytest.fixture
def pages(tmp_path, report, monkeypatch):
    return Pages(tmp_path, report, monkeypatch)


def main_of(page):
    return page.partition("<main>")[2].partition("</main>")[0]


def headline(page):
    return html.unescape(re.search(r"<h1[^>]*>(.*?)</h1>", page)[1])


@pytest.mark.parametrize(
    ("kind", "title", "words"),
    [
        ("repeat", "Reproduced in 3 of 12 runs", ["25.0% (5.5% to 57.2%)", "Rank 2 on node 1"]),
        ("sweep", "Failures depend on env.A", ["5 of 5", "0 of 5", "Rank 2 on node 1"]),
        ("shrink", "Down to 2 ranks, 1 step and 0 faults", ["4 → 2", "Rank 2 on node 1"]),
        ("isolate", "Drain a ↔ c", ["a - c (on metal)", "4/6"]),
        ("compare", "4 regressions", ["new failure: stall in dispatch", "+30.0%", "env NCCL_X"]),
    ],
)
def test_a_page_opens_with_its_answer_and_text_stays_text(pages, kind, title, words):
    page = getattr(pages, kind)()
    main = main_of(page)
    assert headline(page) == title
    assert [said for said in words if said not in main] == []
    assert html.escape(MARKUP) in main and "<img" not in main and "/private" not in main


@pytest.mark.parametrize("kind", ["repeat", "sweep", "shrink"])
def test_a_campaign_that_could_not_start_claims_nothing(pages, kind):
    pages.fields = NOT_STARTED
    page = getattr(pages, kind)()
    assert headline(page) in ("No run gave a result", "Nothing was compared")
    assert 'class="card hero open"' in page


@pytest.mark.parametrize("kind", ["repeat", "shrink"])
def test_an_injected_failure_is_never_called_reproduced(pages, kind):
    pages.fields = {"injected": True}
    said = main_of(getattr(pages, kind)()).lower()
    assert "injected in" in said and "reproduced" not in said


def test_a_failure_that_an_earlier_release_may_have_injected_is_only_called_seen(pages):
    pages.repeat()
    file = pages.out / "it/verdict.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "injected"})
    )
    assert headline(pages.page_of(file)) == "Seen in 3 of 12 runs"


def test_a_moved_campaign_still_draws_its_failure_and_a_lost_run_is_told(pages):
    pages.repeat()
    moved = (pages.out / "it").rename(pages.out / "moved")
    assert "Rank 2 on node 1" in pages.page_of(moved)
    (moved / "trials/it-0003/verdict.json").unlink()
    assert "Its run is not drawn" in pages.page_of(moved)


def test_only_what_isolate_drains_is_red_in_its_grid(pages):
    assert re.findall(r'<td class="drain" title="with (\d)', pages.isolate()) == ["2", "0"]


def test_a_page_never_overwrites_a_result(pages):
    with pytest.raises(BadInput, match="own history"):
        pages.compare(pages.out / "base/000/verdict.json")
    pages.isolate()
    code, _, err = pages.report(pages.out, "--html", pages.out / "isolate.json")
    assert code == 2 and "own history" in err


@pytest.mark.skipif(find_chromium() is None, reason="needs chromium on PATH")
@pytest.mark.parametrize("kind", ["repeat", "sweep", "shrink", "isolate", "compare"])
def test_a_page_draws_with_no_request_and_no_error(pages, kind):
    getattr(pages, kind)()
    with chromium() as browser:
        page, troubles = visit(browser, pages.file)
        assert MARKUP in page.inner_text("main")
        assert page.locator("main img, main a[href=y]").count() == 0
        assert page.locator(".plot").count() == page.locator(".plot.js-plotly-plot").count()
    assert troubles == []
