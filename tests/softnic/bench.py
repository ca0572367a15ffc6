"""The soft NIC's fabric and engine over host memory, with requests that the test writes."""

import ctypes
import struct

import numpy as np

from stress.markers import position as at
from stress.markers.position import Point, Stage
from stress.softnic.fabric import Fabric
from stress.softnic.queues import QUEUE, QueueLayout, Queues
from tests.running import merged, scenario

HEAP_BYTES, DEPTH, PER_PEER = 2**16, 64, 4
# What NVSHMEM's requests call the first byte of their own heap.
ORIGIN = 0x7F00_0000_0000
PASS_S = 0.04
SOFT = {
    "backend": "deepep-ll",
    "topology": {"nodes": 2, "ranks_per_node": 2, "rdma": "soft"},
    "model": {"hidden": 2048},
}


def soft(**changes):
    return scenario(**merged(SOFT, changes))


def write(local, remote, size):
    return {"opcode": 0x08, "size": 3, "remote": remote, "body": _buffer(size, ORIGIN + local)}


def inline(remote, data):
    body = struct.pack(">I", len(data) | 2**31) + data
    return {"opcode": 0x08, "size": 2 + -(-len(body) // 16), "remote": remote, "body": body}


def add32(remote, value):
    body = struct.pack(">iI8x", value, 0) + _buffer(4, 0)
    return {"opcode": 0x15, "modifier": 8, "size": 4, "remote": remote, "body": body}


def add64(remote, value):
    body = struct.pack(">Q8x", value) + _buffer(8, 0)
    return {"opcode": 0x12, "size": 4, "remote": remote, "body": body}


def store64(remote, value):
    body = struct.pack(">4Q", value, 0, 2**64 - 1, 0) + _buffer(8, 0)
    return {"opcode": 0x14, "modifier": 9, "size": 5, "remote": remote, "body": body}


def nop():
    return {"opcode": 0x00, "size": 2, "remote": 0, "body": b""}


def _buffer(size, address):
    return struct.pack(">IIQ", size, 0, address)


def in_call(call, layers=2):
    """The marker of a rank that has entered this dispatch or combine of the steps."""
    step, layer = divmod(call // 2, layers)
    return at.pack(Stage.STEPS, step, layer, (Point.DISPATCH_ENTER, Point.COMBINE_ENTER)[call % 2])


class Bench:
    def __init__(self, engine, completion_ring=False, **changes):
        self.scenario = soft(**changes)
        ranks = self.ranks = self.scenario.topology.ranks
        self.layout = layout = QueueLayout(
            peers=list(range(ranks)),
            per_peer=PER_PEER,
            depth=DEPTH,
            has_completion_ring=completion_ring,
            local_origin=ORIGIN,
        )
        self.memory = np.zeros((ranks, layout.size_bytes), np.uint8)
        self.memory[:, layout.completions_at :] = 0xFF
        self.heaps = np.zeros((ranks, HEAP_BYTES), np.uint8)
        self.records = records = np.zeros(ranks * layout.count, QUEUE)
        starts = [row.ctypes.data for row in self.memory]
        self.queues = queues = Queues(records, [layout] * ranks, starts, 0)
        records["local_heap"] = self.heaps.ctypes.data + queues.source * HEAP_BYTES
        records["remote_heap"] = self.heaps.ctypes.data + queues.target * HEAP_BYTES
        queues.set_heap_sizes([HEAP_BYTES] * ranks)
        self.posted = np.zeros((ranks, layout.count), np.int64)
        self.positions, self.now_s = [in_call(0)] * ranks, 0.0

        def serve(records):
            engine.serve_queues(ctypes.c_void_p(records.ctypes.data), ctypes.c_int64(len(records)))

        self.fabric = Fabric(self.scenario, queues, serve, self.now_s)
        for index in range(len(self.scenario.faults)):
            self.fabric.arm(index)

    def post(self, source, target, qp, *requests, **wrong):
        """`wrong` replaces fields of each request's header."""
        number = target * PER_PEER + qp
        ring, doorbell = (self._at(part, number) for part in ("ring", "doorbell"))
        for request in requests:
            posted = int(self.posted[source, number])
            one = {"modifier": 0, "index": posted % 2**16, "number": number, "key": target + 1}
            one |= request | wrong
            first = one["modifier"] << 24 | one["index"] << 8 | one["opcode"]
            header = (first, one["number"] << 8 | one["size"], one["remote"], one["key"])
            data = struct.pack(">II8xQI4x", *header) + one["body"]
            for slot in range(-(-request["size"] // 4)):
                start = ring + (posted + slot) % DEPTH * 64
                self.memory[source, start : start + 64] = list(
                    data[slot * 64 :][:64].ljust(64, b"\0")
                )
                self.posted[source, number] += 1
        rung = struct.pack(">I", self.posted[source, number] % 2**16)
        self.memory[source, doorbell : doorbell + 4] = list(rung)

    def run(self, passes=1):
        for _ in range(passes):
            self.now_s += PASS_S
            self.fabric.run_pass(list(self.positions), self.now_s)

    def word(self, rank, offset, kind=np.int32):
        return int(self.heaps[rank, offset : offset + np.dtype(kind).itemsize].view(kind)[0])

    def completion(self, source, target, qp, entry=0):
        """The index that it has, and its last byte."""
        start = self._at("completions", target * PER_PEER + qp) + 64 * entry
        return struct.unpack(">HxB", self.memory[source, start + 60 : start + 64].tobytes())

    def counters(self, source, target, qp):
        queues = self.fabric.counters(self.now_s).queues
        (found,) = [
            one for one in queues if (one.source, one.target, one.qp) == (source, target, qp)
        ]
        return found

    def _at(self, part, number):
        return int(self.layout.addresses(0)[part][number])
