"""The `traffic` table, kept in arrays throughout since it grows with the square of the ranks."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stress.history.records import TrafficRow
from stress.history.writer import HistoryWriter
from stress.scenario.schema import Scenario
from stress.targets.reports import Arrivals


class Traffic:
    def __init__(self, scenario: Scenario, history: HistoryWriter) -> None:
        self._topology = scenario.topology
        self._row_bytes = scenario.row_bytes
        self._history = history
        # Checked rows, by source and destination rank.
        self._rows = np.zeros((self._topology.ranks,) * 2, np.int64)
        self.rows_checked = 0

    @property
    def dispatched_bytes(self) -> NDArray[np.int64]:
        return self._rows * self._row_bytes[0]

    def add(self, rank: int, arrivals: Arrivals, domains: Sequence[str]) -> None:
        """`domains` has each node's NVLink domain."""
        peers, rows = arrivals.peers, arrivals.rows
        self._rows[peers, rank] += rows
        self.rows_checked += int(rows.sum())
        unknown = pa.nulls(len(peers), pa.int64())
        dispatch_waits, combine_waits = (unknown,) * 2 if arrivals.waits is None else arrivals.waits
        columns = {
            "time_s": np.full(len(peers), arrivals.time_s),
            "src_rank": peers,
            "dst_rank": np.full(len(peers), rank),
            "link": self._links(rank, peers, domains),
            "rows": rows,
            "dispatch_bytes": rows * self._row_bytes[0],
            "combine_bytes": rows * self._row_bytes[1],
            "dispatch_wait_cycles": dispatch_waits,
            "combine_wait_cycles": combine_waits,
        }
        self._history.append_columns(TrafficRow, columns)

    def _links(self, rank: int, peers: NDArray[np.int64], domains: Sequence[str]) -> pa.Array:
        """One peer stands for all that share as much with `rank`: node, domain, local index."""
        topology = self._topology
        node, local = divmod(rank, topology.ranks_per_node)
        nodes, locals_ = np.divmod(peers, topology.ranks_per_node)
        in_domain = np.array([domain == domains[node] for domain in domains])
        shared = (nodes == node) * 4 + in_domain[nodes] * 2 + (locals_ == local)
        _, firsts, classes = np.unique(shared, return_index=True, return_inverse=True)
        kinds = [topology.link_kind(peer, rank, domains).value for peer in peers[firsts].tolist()]
        return pa.array(kinds).take(classes)
