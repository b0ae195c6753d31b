"""A run of nodes as a compiled QNN graph. Models' are kept on disk."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device_cache import Entry
from ..graph import Node
from ..progress import progress
from .library import Graph, Library, Tensor
from .lowering import Lowering, Port
from .ranges import Range


@dataclass(frozen=True)
class Piece:
    """All that a graph depends on, beside the model."""

    nodes: tuple[int, ...]
    results: tuple[int, ...]
    keeps: bool
    """Whether it also gives its new keys and values."""
    rows: int = 1
    capacity: int = 0

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]


class Compiled:
    """One graph, with room for its outputs."""

    def __init__(self, library: Library, saved: bytes) -> None:
        ports, _, binary = saved.partition(b"\n")
        self._graph = Graph(library, binary)
        self.inputs, self._outputs = (
            {
                Port(*port): Tensor(id, name, role, type, bytes.fromhex(sizes))
                for port, (id, name, role, type), sizes in side
            }
            for side in json.loads(ports)
        )

    def run(self, arrays: Sequence[NDArray[Any]]) -> dict[Port, NDArray[Any]]:
        """`arrays` go with `inputs`."""
        floats = self._graph.floats
        results = {port: np.empty(tensor.shape, floats) for port, tensor in self._outputs.items()}
        given = zip(self.inputs.values(), arrays, strict=True)
        self._graph.run(
            [
                tensor._replace(data=np.ascontiguousarray(array, floats).reshape(tensor.shape))
                for tensor, array in given
            ],
            [tensor._replace(data=results[port]) for port, tensor in self._outputs.items()],
        )
        return results


def _compile(library: Library, piece: Piece, ranges: Mapping[Node, Range], takes_blocks: bool) -> bytes:
    """A line of JSON with the graph's ports, and then its binary."""
    graph, nodes = Graph(library), list(ranges)
    lowering = Lowering(graph, ranges, piece.rows, piece.capacity, takes_blocks)
    with progress("Compiling for QNN") as report:
        for done, node in enumerate(nodes[number] for number in piece.nodes):
            report(done / len(piece.nodes) / 2)
            lowering.add(node)
            if piece.keeps and node.op == "attention" and node.inputs[1:]:
                lowering.export("new keys", node)
                lowering.export("new values", node)
        for number in piece.results:
            lowering.export("value", nodes[number])
        binary = graph.compile(lambda: report(0.5))
    sides = lowering.inputs, lowering.outputs
    ports = [[(port, tensor[:4], tensor.sizes.hex()) for port, tensor in side.items()] for side in sides]
    return json.dumps(ports).encode() + b"\n" + binary


def compiled(
    library: Library, piece: Piece, ranges: Mapping[Node, Range], takes_blocks: bool, entry: Entry | None
) -> Compiled:
    saved = entry.read() if entry else b""
    if not saved:
        saved = _compile(library, piece, ranges, takes_blocks)
        if entry:
            entry.write(saved)
    return Compiled(library, saved)
