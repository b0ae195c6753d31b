"""A model as a list of named nodes. reference.py defines each op."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Bytes
from .weights import Weight


@dataclass(frozen=True, eq=False)
class Node:
    """Its value is float32 [tokens, width]."""

    name: str
    op: str
    width: int
    inputs: tuple[Node, ...] = field(default=(), repr=False)
    weight: Weight | None = field(default=None, repr=False)
    bias: Weight | None = field(default=None, repr=False)
    attributes: dict[str, Any] = field(default_factory=dict)


class Graph:
    """Nodes run in the order in which they are added, and the last gives the logits."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def embed(self, name: str, table: Weight) -> Node:
        return self._add(Node(name, "embed", table.shape[-1], weight=table))

    def norm(self, name: str, x: Node, gains: Weight, *, epsilon: float = 1e-5) -> Node:
        return self._add(Node(name, "norm", x.width, (x,), gains, attributes={"epsilon": epsilon}))

    def linear(self, name: str, x: Node, matrix: Weight, bias: Weight | None = None) -> Node:
        return self._add(Node(name, "linear", matrix.shape[0], (x,), matrix, bias))

    def rope(self, name: str, x: Node, frequencies: Weight, *, head_dim: int, split_halves: bool = False) -> Node:
        attributes = {"head_dim": head_dim, "split_halves": split_halves}
        return self._add(Node(name, "rope", x.width, (x,), frequencies, attributes=attributes))

    def attention(self, name: str, q: Node, k: Node, v: Node, *, head_dim: int, scale: float | None = None) -> Node:
        attributes = {"head_dim": head_dim, "scale": head_dim**-0.5 if scale is None else scale}
        return self._add(Node(name, "attention", q.width, (q, k, v), attributes=attributes))

    def glu(self, name: str, gate: Node, up: Node) -> Node:
        return self._add(Node(name, "glu", gate.width, (gate, up)))

    def add(self, name: str, a: Node, b: Node) -> Node:
        return self._add(Node(name, "add", a.width, (a, b)))

    def scale(self, name: str, x: Node, *, scale: float = 1.0) -> Node:
        return self._add(Node(name, "scale", x.width, (x,), attributes={"scale": scale}))

    @property
    def vocabulary(self) -> int:
        return min(node.weight.shape[0] for node in self.nodes if node.op == "embed" and node.weight)

    def for_engine(self) -> tuple[tuple[dict[str, Any], ...], tuple[tuple[str, Bytes], ...]]:
        """The nodes and the distinct tensors, referring to each other by index."""
        places = {node: index for index, node in enumerate(self.nodes)}
        tensors: dict[Weight, int] = {}
        nodes = []
        for node in self.nodes:
            fields = {"name": node.name, "op": node.op, "width": node.width, **node.attributes}
            fields["inputs"] = tuple(places[source] for source in node.inputs)
            for role, weight in (("weight", node.weight), ("bias", node.bias)):
                if weight:
                    fields[role] = tensors.setdefault(weight, len(tensors))
            nodes.append(fields)
        return tuple(nodes), tuple(
            (weight.type, weight.blocks.reshape(-1, weight.blocks.shape[-1])) for weight in tensors
        )

    def table(self, device: str) -> NDArray[np.void]:
        """A structured array with a row for each node. `inputs` is a tuple of names; `shape` leaves out the tokens."""
        columns = [
            ("name", "U64"),
            ("op", "U16"),
            ("inputs", "O"),
            ("shape", "O"),
            ("weight_type", "U8"),
            ("device", "U16"),
        ]
        rows = [
            (
                node.name,
                node.op,
                tuple(x.name for x in node.inputs),
                (node.width,),
                node.weight.type if node.weight else "",
                device,
            )
            for node in self.nodes
        ]
        return np.array(rows, columns)
