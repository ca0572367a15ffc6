"""`isolate`'s list to drain, for a terminal."""

from rich.console import Console
from rich.text import Text

from stress.history.results.isolate import IsolateFinding, IsolateResult
from stress.report.terminal.doctor import VERDICT_STYLES
from stress.scenario.document import printable


def print_isolate(result: IsolateResult, console: Console) -> None:
    def line(label: str, style: str, text: str) -> None:
        console.print(Text.assemble((f"{label:8}", style), f"  {printable(text)}"), soft_wrap=True)

    line(result.verdict.upper(), VERDICT_STYLES[result.verdict], result.reason)
    for label, finding in labelled_findings(result):
        style = "bold red" if label == "drain" else "yellow"
        line(label, style, f"{finding.kind} {hosts_in_words(finding)}: {finding.reason}")
    why = f": {result.backend_reason}" if result.backend_reason else ""
    line("back end", "dim", result.backend + why)
    if result.rdma_probe:
        line("links", "dim", result.rdma_probe)
    for warning in result.warnings:
        line("warning", "yellow", warning)
    line("results", "dim", result.path)


def labelled_findings(result: IsolateResult) -> list[tuple[str, IsolateFinding]]:
    lists = {"drain": result.drain, "suspect": result.suspects, "untested": result.untested}
    return [(label, finding) for label, findings in lists.items() for finding in findings]


def hosts_in_words(finding: IsolateFinding) -> str:
    pairs = zip(finding.hosts, finding.kubernetes_nodes, strict=True)
    return " - ".join(f"{host} (on {under})" if under else host for host, under in pairs)
