"""Pages in a real browser. Each must draw all its figures with no message and no request."""

import dataclasses

import pytest

from stress.history.records import RankRow
from tests.campaign.soak.soaking import campaign, run_soak
from tests.report.histories import History
from tests.report.html.browser import chromium, find_chromium, visit

pytestmark = pytest.mark.skipif(find_chromium() is None, reason="needs chromium on PATH")

RED = "rgb(209, 36, 47)"
# Every element that is drawn in a colour, as text, a fill or a line.
_DRAWN_IN = """color => [...document.querySelectorAll("main section *")].filter(element => {
    const style = getComputedStyle(element);
    return [style.color, style.backgroundColor, style.fill, style.stroke].includes(color);
}).length"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, report, tmp_path):
    pages = []

    def open_page(folder):
        code, _, err = report(folder, "--html", tmp_path / "page.html")
        assert code in (0, 1, 3), err
        pages.append(visit(browser, tmp_path / "page.html"))
        return pages[-1][0]

    yield open_page
    for page, troubles in pages:
        page.close()
        assert troubles == []


def drawn(page):
    return page.eval_on_selector_all(
        "[data-chart]:has(.main-svg .trace, .main-svg .hm image)",
        "all => all.map(s => s.dataset.chart)",
    )


def text(page, chart):
    return page.text_content(f"[data-chart={chart}] .plot")


def test_a_real_stall_has_every_section_and_its_culprit_on_the_first_screen(show, run):
    freeze = {"kind": "freeze", "rank": 2, "step": 4, "phase": "dispatch"}
    page = show(run(faults=[freeze], deadlines={"step": "2s"})["path"])
    assert page.inner_text("h1") == "Rank 2 on node 1"
    assert "injected stall in dispatch of step 4" in page.inner_text(".cause")
    assert drawn(page) == [
        "timeline",
        "waits",
        "traffic",
        "arrivals",
        "load",
        "lateness",
        "latency",
    ]
    assert "injected freeze" in text(page, "timeline")
    said = page.locator("[data-chart=timeline] .annotation-text", has_text="culprit")
    assert said.text_content() == "culprit: never entered dispatch"
    assert said.bounding_box()["y"] < page.viewport_size["height"]
    assert "rank 2 is stopped by a signal" in page.inner_text("#evidence")
    assert "torch" in page.inner_text("#environment")
    assert page.evaluate(_DRAWN_IN, RED) > 0
    assert page.locator(".tag", has_text="shared GPU").count() == 0


def test_a_link_among_many_nodes_is_drawn_as_a_link(show, tmp_path):
    history = History(tmp_path / "run", nodes=40, per_node=8).last_rounds(1)
    history.waiting(history.ranks).failed("stall", "link", [*range(24, 32), *range(296, 304)])
    history.verdict["shared_gpus"] = True
    page = show(history.traffic(1, 0, 1, 5, dispatch_wait_cycles=9).write())
    assert page.inner_text("h1") == "Link: node 3 ↔ node 37"
    assert page.locator(".map em").all_inner_texts() == ["node 3", "node 37"]
    assert page.locator("[data-state=culprit]").count() == 0
    assert "culprit: this link" in text(page, "waits")
    assert "38 nodes" in text(page, "waits")
    assert "16 of 320 ranks" in page.inner_text("[data-chart=timeline] .note")
    tagged = page.eval_on_selector_all("section:has(h2 .tag)", "s => s.map(s => s.dataset.chart)")
    assert tagged == ["timeline", "arrivals", "cycles"]


def test_a_suspect_is_never_red_and_text_stays_text(show, tmp_path):
    markup = '</script><img src="x.png"><a href="y">{{ 7*7 }}</a>'
    history = History(tmp_path / "run").last_rounds().waiting(range(4))
    history.observed(markup, f"{markup}\x1b[31m", rank=0, awaited=[3])
    history.failed("ep_timeout", "unknown", [3], evidence=[markup], message=markup, rank=0)
    history.verdict |= {"name": markup, "reason": markup, "warnings": [markup]}
    history.verdict |= {"placement": [{"host": "<b>x</b>&amp;"}] * 2, "labels": {markup: markup}}
    history.rows = [
        dataclasses.replace(row, env={"NCCL_X": markup, "HOME": "/private"})
        if isinstance(row, RankRow) and row.rank == 1
        else row
        for row in history.rows
    ]
    folder = history.write()
    (folder / "logs").mkdir()
    for name in ("logs/rank-3.log", "scenario.yaml"):
        (folder / name).write_bytes(markup.encode() + b"\xff")
    page = show(folder)
    assert page.inner_text("h1") == "Unknown"
    assert "rank 3: suspect" in text(page, "waits")
    assert page.evaluate(_DRAWN_IN, RED) == 0
    assert page.locator("main img, main a[href]").count() == 0
    assert page.inner_text("#reason") == markup
    assert page.locator("pre").all_text_contents() == [f"{markup}\ufffd"] * 2
    assert f"{markup}\\x1b[31m" in page.inner_text("#evidence")
    assert "<b>x</b>&amp;" in text(page, "waits")
    assert f"{markup} on rank 1" in page.inner_text("#environment")
    assert "/private" not in page.text_content("main")


def test_a_real_soak_that_was_moved_draws_its_finding(show, cluster, tmp_path):
    base = {"topology": {"ranks_per_node": 1}, "workload": {"steps": 2, "max_tokens_per_rank": 32}}
    base["backend"] = "tests.campaign.planted:AltersAtCapacity"
    result = run_soak(cluster, tmp_path, campaign(base=base, batches={"full": 1}), trials=2)
    (finding,) = result["findings"]
    moved = (tmp_path / "s").rename(tmp_path / "moved")
    page = show(moved)
    assert page.locator("h1").first.inner_text() == "1 finding in 2 trials"
    assert f"epstress run {moved}/trials/{finding['first_trial']}" in page.inner_text("#finding-1")
    assert "First cause: wrong_result" in page.inner_text("#finding-1")
    assert drawn(page)[:3] == ["trials", "timeline", "drift"]
    assert page.locator("#coverage .chip.failed", has_text="full").count() == 1
