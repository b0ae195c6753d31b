"""Faults that are planted in one node of every model on a device, as a bad kernel or bad memory would make them.

A fault in a kernel changes what the kernel stores, before the next one starts. A fault in data changes the copy of the
weights that the device gets, and leaves the file and the graph as they are.
"""

import numpy as np

from pyinfer.graph import Graph
from pyinfer.runtime import Runtime, Watch
from pyinfer.weights import TYPES

LATE = 30


def wrong_tile(value, rows):
    value[:, 32:64] = value[:, :32]


def five_percent(value, rows):
    value *= 1.05


def nan(value, rows):
    value[-1, 5] = np.nan


def only_batched(value, rows):
    if len(rows) > 1:
        value[1::2, :32] = 0


def only_alone(value, rows):
    if len(rows) == 1:
        value[:, -32:] *= -1


def only_late(value, rows):
    value[rows[:, 1] >= LATE] *= 0.95


def swapped_nibbles(blocks, type):
    """One byte of codes in each block."""
    codes = blocks[..., 17 :: TYPES[type].block_bytes]
    codes[...] = codes << 4 | codes >> 4


def corrupt_weight(blocks, type):
    """One row of each matrix loses its first block."""
    blocks[..., 7, : TYPES[type].block_bytes] = 0


KERNEL_FAULTS = [wrong_tile, five_percent, nan, only_batched, only_alone, only_late]
DATA_FAULTS = [swapped_nibbles, corrupt_weight]


def plant(monkeypatch, backend, name, fault):
    start, describe = Runtime.__init__, Graph.for_engine

    def corrupted(graph, *arguments):
        nodes, tensors = describe(graph, *arguments)
        own = [node["weight"] for node in nodes if node["name"] == name and node["op"] != "embed"]
        tensors = [
            (type, blocks.copy() if t in own else blocks, count) for t, (type, blocks, count) in enumerate(tensors)
        ]
        for t in own:
            fault(tensors[t][1], tensors[t][0])
        return nodes, tuple(tensors)

    def start_faulty(runtime, graph, device, *arguments, **options):
        with monkeypatch.context() as during:
            if device.backend == backend and fault in DATA_FAULTS:
                during.setattr(Graph, "for_engine", corrupted)
            start(runtime, graph, device, *arguments, **options)
        if device.backend == backend and fault in KERNEL_FAULTS:
            own = [index for index, node in enumerate(graph.nodes) if node.name == name and node.op != "embed"]
            runtime._set_watch(Watch(patches=dict.fromkeys(own, (fault,))))

    monkeypatch.setattr(Runtime, "__init__", start_faulty)
