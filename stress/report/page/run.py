"""The page of one run."""

from typing import Any

from stress.report.page import facts, heat
from stress.report.page.graph import graph
from stress.report.page.headline import cluster_map, headline
from stress.report.page.latency import latency
from stress.report.page.style import lasting
from stress.report.page.timeline import timeline
from stress.report.summary import sections_of
from stress.report.view.pairs import read_pairs
from stress.report.view.run import Run
from stress.report.view.waiting import Waiting

# The headline says these.
_SAID = ("failure", "culprit", "slow", "load", "warning")


def incident(run: Run, waiting: Waiting) -> dict[str, Any]:
    """Who it was and how it went, which a soak shows of its findings too."""
    return {
        "headline": headline(run),
        "map": cluster_map(run, waiting),
        "timeline": timeline(run, waiting),
        "graph": graph(run, waiting) if run.failure else None,
        "shared_gpus": run.document["shared_gpus"],
    }


def run_content(run: Run) -> dict[str, Any]:
    waiting, pairs, ranks = Waiting(run), read_pairs(run.folder, run.ranks), run.rows("ranks")
    top, waits = incident(run, waiting), heat.wait_maps(run, waiting, pairs)
    if error_s := facts.clock_error_s(ranks):
        for chart in (top["timeline"], waits[0]):
            chart.notes.append(f"Two hosts' clocks agree to within {lasting(error_s)}.")
    sections = sections_of(run.document)
    return {
        "incident": top,
        "gaps": facts.gaps(run, ranks),
        "by_rank": [heat.traffic_map(run, pairs), *waits],
        "by_time": [heat.load_map(run), heat.lateness_map(run)],
        "latency": latency(run),
        "summary": [(name, lines) for name, lines in sections if lines and name not in _SAID],
        "observations": facts.observations(run),
        "faults": run.faults[:100],
        "unfired": [fault for fault in run.document.get("faults", ()) if not fault["fired"]],
        "logs": facts.logs(run),
        "environment": facts.environment(ranks),
        "scenario": facts.scenario_text(run),
    }
