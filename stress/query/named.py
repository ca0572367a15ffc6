"""The usual questions, as SQL."""

import re
from dataclasses import dataclass
from textwrap import dedent

from stress.errors import BadInput, suggest


@dataclass(frozen=True)
class Named:
    summary: str
    sql: str


# A rerun only repeats its run's failure, and an injected failure is not the machine's fault.
_TRIALS = """
    with trials as (
        select *, folder in (select folder from faults where event = 'fired') as injected
        from runs
        where folder not in (select if(folder = '.', '', folder || '/') || 'rerun' from runs)
    )"""
# A node's number holds within one run, so it names a machine only where nodes share a host.
_PLACES = """, places as (
        select distinct folder, node, host,
            case when count(distinct node) over (partition by folder, host) > 1
                then node end as shared_node
        from ranks where host is not null
    )"""

_RUNS = """
    select started_at, folder, verdict, backend, ranks, failure_kind, reason
    from runs order by started_at desc, folder
"""
_FAILURES = f"""{_TRIALS}
    select kind, phase, backend, count(*) as runs, count_if(not injected) as with_no_fault,
        max(started_at) as last_seen, arg_max(folder, started_at) as last_folder
    from trials join failures using (folder) where first
    group by all order by with_no_fault desc, runs desc, kind, phase, backend
"""
_TIMEOUTS = f"""{_TRIALS}{_PLACES}, seen as (
        select host, node, shared_node, injected, culprit_kind,
            coalesce(failure_kind in ('stall', 'ep_timeout', 'collective_timeout'), false)
                as timed_out,
            timed_out and list_contains(culprit_nodes, node) as named
        from trials join places using (folder)
    )
    select host, list_sort(list(distinct node)) as nodes, count(*) as runs,
        count(*) filter (timed_out) as timeouts,
        count(*) filter (named and culprit_kind in ('rank', 'node')) as blamed,
        count(*) filter (named and culprit_kind in ('rank', 'node') and not injected)
            as blamed_with_no_fault,
        count(*) filter (named and culprit_kind = 'link') as end_of_blamed_link
    from seen group by host, shared_node
    order by blamed_with_no_fault desc, blamed desc, end_of_blamed_link desc, host, shared_node
"""
_LAUNCH_FAILURES = f"""{_TRIALS}, loaded as (
        select distinct folder, entry.key as library, entry.value as version
        from (select folder, unnest(map_entries(versions)) as entry from ranks)
    ), seen as (
        select *, folder in (select folder from failures where kind = 'launch_failure') as hit
        from trials join loaded using (folder)
    )
    select library, version, count(*) as runs, count(*) filter (hit) as launch_failures,
        count(*) filter (failure_kind = 'launch_failure') as as_first_cause,
        count(*) filter (hit and not injected) as with_no_fault
    from seen group by all order by library, with_no_fault / runs desc, version
"""
# The large tables are summed before any join, since DuckDB is not told their size.
_LINKS = f"""{_TRIALS}{_PLACES}, sent as (
        select folder, src_rank, dst_rank, sum(dispatch_bytes + combine_bytes) as bytes,
            sum(dispatch_wait_cycles + combine_wait_cycles) as cycles,
            sum(if(dispatch_wait_cycles is null, 0, rows)) as timed_rows
        from traffic group by all
    ), pairs as (
        select sent.folder, least(src.node, dst.node) as a, greatest(src.node, dst.node) as b,
            sum(bytes) as bytes, sum(cycles) as cycles, sum(timed_rows) as timed_rows
        from sent
        join ranks src on src.folder = sent.folder and src.rank = src_rank
        join ranks dst on dst.folder = sent.folder and dst.rank = dst_rank
        where src.node <> dst.node group by all
    ), slow as (
        select distinct folder, list_min(pair) as a, list_max(pair) as b, true as is_slow from (
            select folder, unnest((document -> 'slow_links')::bigint[][]) as pair
            from verdicts where type = 'run'
        )
    ), seen as (
        select *, culprit_kind = 'link' and list_sort(culprit_nodes) = [a, b] as is_blamed
        from pairs full join slow using (folder, a, b) join trials using (folder)
    )
    select one.host as host_a, one.shared_node as node_a,
        other.host as host_b, other.shared_node as node_b, count(*) as runs,
        count(*) filter (is_slow) as found_slow, count(*) filter (is_blamed) as blamed,
        count(*) filter ((is_slow or is_blamed) and not injected) as with_no_fault,
        sum(cycles) / nullif(sum(timed_rows), 0) as wait_cycles_per_row, sum(bytes) as bytes
    from seen
    join places one on one.folder = seen.folder and one.node in (a, b)
    join places other on other.folder = seen.folder and other.node = a + b - one.node
    where one.host < other.host or one.host = other.host and one.node < other.node
    group by all
    order by with_no_fault desc, found_slow + blamed desc, wait_cycles_per_row desc nulls last,
        host_a, node_a, host_b, node_b
"""
_LATENCY = """
    with timed as (
        select folder, phase, sum(count) as calls,
            1e6 * sum(duration_s * count) / sum(count) as mean_us,
            1e6 * max(p99_s) as worst_p99_us, 1e6 * max(max_s) as max_us
        from phases where detail = 'summary' and phase in ('dispatch', 'combine') group by all
    )
    select folder, backend, shared_gpus, timed.* exclude (folder)
    from timed left join runs using (folder) order by folder, phase desc
"""

NAMED = {
    "runs": Named("Every run, the newest first", _RUNS),
    "failures-by-kind": Named("First causes, by kind, phase and back end", _FAILURES),
    "timeouts-by-node": Named("Stalls and timeouts, and how often each node was blamed", _TIMEOUTS),
    "launch-failures-by-version": Named(
        "CUDA launch failures for each version of each library", _LAUNCH_FAILURES
    ),
    "slowest-links": Named("Pairs of nodes: found slow, blamed, and waited for", _LINKS),
    "latency-by-run": Named("Dispatch and combine times of each run", _LATENCY),
}


def sql_of(text: str) -> str:
    """The SQL of a named query, or else the text itself."""
    name = re.sub(r"[\s_-]+", "-", text.strip().lower())
    if name in NAMED:
        return dedent(NAMED[name].sql).strip()
    if re.fullmatch(r"[\w-]+", text.strip()):
        raise BadInput(f"'{name[:60]}' is neither SQL nor a named query. {suggest(name, NAMED)}")
    if re.search("[\\ud800-\\udfff]", text):
        raise BadInput("the query is not UTF-8 text")
    return text
