"""The page of one run."""

from typing import Any

from stress.errors import BadInput
from stress.history.reader import Folder
from stress.report.html import facts, heat
from stress.report.html.graph import graph
from stress.report.html.headline import cluster_map, headline
from stress.report.html.latency import latency
from stress.report.html.server import service_chart
from stress.report.html.style import Chart, lasting
from stress.report.html.timeline import timeline
from stress.report.results import result_in
from stress.report.terminal.run import sections_of
from stress.report.terminal.server import coping_lines
from stress.report.view.pairs import read_pairs
from stress.report.view.run import RunView
from stress.report.view.waiting import Waiting

# How many of a campaign's findings are drawn.
MAX_DRAWN = 3
# The sections of the summary that the headline already covers.
_SAID = ("failure", "culprit", "slow", "load", "coping", "warning")


def incident(run: RunView, waiting: Waiting) -> dict[str, Any]:
    """The top of a run's page: the culprit and the timeline. Campaigns show it too."""
    has_server, coping = (
        run.result.server is not None,
        run.result.server and run.result.server.coping,
    )
    return {
        "headline": headline(run),
        "map": cluster_map(run, waiting),
        "timeline": service_chart(run) if has_server else timeline(run, waiting),
        "graph": graph(run, waiting) if run.failure and not has_server else None,
        "coping": coping_lines(coping) if coping else [],
        "shared_gpus": run.result.shared_gpus,
    }


def trial_incident(campaign: Folder, run_id: str, kind: str) -> dict[str, Any]:
    """The `incident` of a trial whose first cause is of this kind, or why it is `unread`."""
    try:
        run = RunView(result_in(campaign.child("trials", run_id)))
        # Otherwise the trial's culprit is the fault that it was given, and not what was found.
        if run.failure is None or run.failure.kind != kind:
            return {}
        return {"run_id": run_id, "incident": incident(run, Waiting(run))}
    except BadInput as error:
        return {"unread": str(error)}


def _charts_of_calls(
    run: RunView, waiting: Waiting, timeline: Chart, ranks: list[dict[str, Any]]
) -> dict[str, Any]:
    pairs = read_pairs(run.folder, run.ranks)
    waits = heat.wait_maps(run, waiting, pairs)
    if error_s := facts.clock_error_s(ranks):
        for chart in (timeline, waits[0]):
            chart.notes.append(f"Two hosts' clocks agree to within {lasting(error_s)}.")
    return {
        "by_rank": [heat.traffic_map(run, pairs), *waits],
        "by_time": [heat.load_map(run), heat.lateness_map(run)],
        "latency": latency(run),
    }


def run_content(run: RunView) -> dict[str, Any]:
    waiting, ranks, sections = Waiting(run), run.rows("ranks"), sections_of(run.result)
    top = incident(run, waiting)
    return {
        **({} if run.result.server else _charts_of_calls(run, waiting, top["timeline"], ranks)),
        "incident": top,
        "gaps": facts.gaps(run, ranks),
        "summary": [(name, lines) for name, lines in sections if lines and name not in _SAID],
        "observations": facts.observations(run),
        "faults": run.faults[:100],
        "unfired": [fault for fault in run.result.faults if not fault.fired],
        "logs": facts.logs(run),
        "environment": facts.environment(ranks),
        "scenario": facts.scenario_text(run.folder),
    }
