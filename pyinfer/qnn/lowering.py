"""Turns nodes into QNN's ops, for a fixed number of rows and of cached positions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _engine
from ..graph import Node
from ..weights import TYPES, Weight
from .library import INPUT, OUTPUT, STATIC, Graph, Tensor
from .ranges import LARGEST_HELD, Range, bands, power_of_two

OPS = ("embed", "norm", "linear", "rope", "attention", "glu", "add", "scale", "slice")
LARGEST_FACTOR = 2.0**14


class Port(NamedTuple):
    """What an input or an output of a graph holds, for the node with that number."""

    kind: str
    """"value"; "cosines" or "sines"; "mask"; the cached "keys" or "values"; or "new keys" or "new values"."""
    node: int


def key_unit(attention: Node, ranges: Mapping[Node, Range]) -> float:
    """Queries and keys are held at about the same size, and their product is the score itself."""
    queries, keys = (ranges[source].length for source in attention.attributes.get("keeper", attention).inputs[:2])
    return power_of_two(math.sqrt(keys / (queries * abs(attention.attributes["scale"]) or 1)))


class Lowering:
    def __init__(
        self, graph: Graph, ranges: Mapping[Node, Range], rows: int, capacity: int, takes_blocks: bool
    ) -> None:
        self._graph, self._ranges, self._rows, self._capacity = graph, ranges, rows, capacity
        self._takes_blocks = takes_blocks
        self._numbers = {node: number for number, node in enumerate(ranges)}
        self._values: dict[Node, Tensor] = {}
        self._fresh: dict[Node, list[Tensor]] = {}
        self._first_alike: dict[Any, Node] = {}
        self.inputs: dict[Port, Tensor] = {}
        self.outputs: dict[Port, Tensor] = {}

    def add(self, node: Node) -> None:
        self._values[node] = getattr(self, f"_{node.op}")(node, *map(self._value, node.inputs), **node.attributes)

    def export(self, kind: str, node: Node) -> None:
        x = self._value(node) if kind == "value" else self._fresh[node][kind == "new values"]
        self.outputs[Port(kind, self._numbers[node])] = self._graph.op("Reshape", [x], x.shape, OUTPUT)

    def _input(self, kind: str, node: Node, *shape: int, alike: Any = None) -> Tensor:
        """Nodes that are `alike` share it."""
        port = Port(kind, self._numbers[self._first_alike.setdefault((kind, alike or node), node)])
        if port not in self.inputs:
            self.inputs[port] = self._graph.tensor(INPUT, shape)
        return self.inputs[port]

    def _value(self, node: Node) -> Tensor:
        return self._values.get(node) or self._input("value", node, self._rows, node.width)

    def _unit(self, node: Node) -> float:
        return self._ranges[node].unit

    # Arithmetic

    def _each(self, op: str, x: Tensor, other: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else self._graph.constant(other)
        return self._graph.op(f"ElementWise{op}", [x, other], np.broadcast_shapes(x.shape, other.shape))

    def _times(self, x: Tensor, factor: float) -> Tensor:
        """A factor that no half can hold takes several steps."""
        while factor and not 1 / LARGEST_FACTOR <= abs(factor) <= LARGEST_FACTOR:
            step = LARGEST_FACTOR if abs(factor) > 1 else 1 / LARGEST_FACTOR
            x, factor = self._each("Multiply", x, step), factor / step
        return x if factor == 1 else self._each("Multiply", x, factor)

    def _clipped(self, x: Tensor, factor: float, limit: float) -> Tensor:
        """x times the factor, kept within the limit, and with no overflow on the way."""
        while abs(factor) > 1:
            step = min(power_of_two(abs(factor)), 256)
            x, factor = self._times(self._clip(x, max(limit / abs(factor), limit / 256)), step), factor / step
        return self._clip(self._times(x, factor), limit)

    def _clip(self, x: Tensor, limit: float) -> Tensor:
        return self._each("Maximum", self._each("Minimum", x, limit), -limit)

    def _apply(self, op: str, x: Tensor, **parameters: Any) -> Tensor:
        return self._graph.op(op, [x], x.shape, **parameters)

    def _reshape(self, x: Tensor, *shape: int) -> Tensor:
        shape = tuple(size if size > 0 else math.prod(x.shape) // -math.prod(shape) for size in shape)
        return x if x.shape == shape else self._graph.op("Reshape", [x], shape)

    def _columns(self, x: Tensor, first: int, count: int) -> Tensor:
        ranges = [[0, size, 1] for size in x.shape[:-1]] + [[first, first + count, 1]]
        return self._graph.op("StridedSlice", [x], (*x.shape[:-1], count), ranges=ranges)

    def _side_by_side(self, parts: Sequence[Tensor]) -> Tensor:
        *rows, _ = parts[0].shape
        width = sum(part.shape[-1] for part in parts)
        return self._graph.op("Concat", parts, (*rows, width), axis=len(rows)) if parts[1:] else parts[0]

    def _swap_first_axes(self, x: Tensor) -> Tensor:
        first, second, third = x.shape
        return self._graph.op("Transpose", [x], (second, first, third), perm=[1, 0, 2])

    def _product(self, a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
        return self._graph.op("MatMul", [a, b], (*a.shape[:-1], b.shape[-1 - transposed]), transpose_in1=transposed)

    def _project(self, x: Tensor, matrix: Any) -> Tensor:
        return self._graph.op("FullyConnected", [x, self._graph.constant(matrix)], (x.shape[0], len(matrix)))

    def _project_blocks(self, x: Tensor, matrix: Weight, factor: float) -> Tensor:
        rows, columns = matrix.shape
        codes, groups, bits = _engine.unpack(matrix.type, matrix.blocks.ravel())
        scales, shifts = (groups.reshape(-1, 2).astype(np.float64) * factor).T
        codes = codes.reshape(len(scales), -1)
        level = (scales == 0) & (shifts != 0)  # QNN's offset counts in scales, so it can't shift these
        codes[level], scales[level], shifts[level] = 1, shifts[level], 0
        pairs = np.stack([scales, shifts / np.where(scales, scales, 1)], axis=1).astype(np.float32)
        blocks = 4 if bits <= 4 else 8, np.array([1, 1, codes.shape[1], 1], np.uint32).tobytes(), pairs.tobytes()
        weights = self._graph.tensor(STATIC, (1, 1, columns, rows), codes.reshape(rows, columns).T.copy(), *blocks)
        return self._reshape(self._product(self._reshape(x, 1, 1, -1, columns), weights), -1, rows)

    # The ops, as reference.py defines them. Each gives its node's value over that node's unit.

    def _norm(self, node: Node, x: Tensor, *, epsilon: float, head_dim: int) -> Tensor:
        gains = (node.weight.floats() if node.weight else np.ones(head_dim)) / self._unit(node)
        shared = gains if len(gains) == head_dim else np.ones(head_dim)
        x, constants = self._reshape(x, -1, head_dim), map(self._graph.constant, [shared, np.zeros(head_dim)])
        epsilon = float(np.clip(epsilon / self._unit(node.inputs[0]) ** 2, 1e-30, 1e30))
        y = self._reshape(
            self._graph.op("RmsNorm", [x, *constants], x.shape, epsilon=epsilon, axes=[1]), -1, node.width
        )
        return y if shared is gains else self._each("Multiply", y, gains)

    def _linear(self, node: Node, x: Tensor, *, scale: float) -> Tensor:
        assert node.weight is not None
        factor = scale * self._unit(node.inputs[0]) / self._unit(node)
        if self._takes_blocks and TYPES[node.weight.type].block_weights > 1:
            parts = [self._project_blocks(x, band, factor) for band in bands(node.weight)]
        else:
            parts = [self._project(x, band.floats() * np.float64(factor)) for band in bands(node.weight)]
        y = self._side_by_side(parts)
        return self._each("Add", y, node.bias.floats().ravel() / np.float64(self._unit(node))) if node.bias else y

    def _rope(self, node: Node, x: Tensor, *, head_dim: int, split_halves: bool, scale: float) -> Tensor:
        first, second = pairs_of(node)
        partners = np.zeros((head_dim, head_dim))
        partners[first, second], partners[second, first] = -1, 1
        alike = node.weight, head_dim, split_halves, scale
        cosines, sines = (
            self._input(kind, node, self._rows, 1, head_dim, alike=alike) for kind in ("cosines", "sines")
        )
        turned = self._reshape(self._project(self._reshape(x, -1, head_dim), partners), self._rows, -1, head_dim)
        own = self._each("Multiply", self._reshape(x, *turned.shape), cosines)
        return self._reshape(self._each("Add", own, self._each("Multiply", turned, sines)), *x.shape)

    def _attention(
        self,
        node: Node,
        q: Tensor,
        *kv: Tensor,
        head_dim: int,
        scale: float,
        window: int,
        cap: float,
        keeper: Node | None = None,
    ) -> Tensor:
        """The cached positions and the new ones are scored apart, so that the cache is never copied."""
        keeper, rows, capacity = keeper or node, self._rows, self._capacity
        kv_heads, unit = keeper.inputs[1].width // head_dim, key_unit(node, self._ranges)

        def by_head(x: Tensor) -> Tensor:
            return self._reshape(self._swap_first_axes(self._reshape(x, rows, -1, head_dim)), kv_heads, -1, head_dim)

        if kv:
            self._fresh[node] = [by_head(self._times(kv[0], self._unit(node.inputs[1]) / unit)), by_head(kv[1])]
        fresh = self._fresh.get(keeper) or [
            self._input(f"new {kind}", keeper, kv_heads, rows, head_dim) for kind in ("keys", "values")
        ]
        cached = [self._input(kind, keeper, kv_heads, capacity, head_dim) for kind in ("keys", "values")]
        queries = by_head(self._times(q, self._unit(node.inputs[0]) * unit * scale))
        scores = self._side_by_side([self._product(queries, keys, transposed=True) for keys in (cached[0], fresh[0])])
        if cap:
            scores = self._times(self._apply("Tanh", self._times(scores, 1 / cap)), cap)
        mask = self._input("mask", node, rows, capacity + rows, alike=("window", window))
        scores = self._each("Add", self._reshape(scores, -1, rows, capacity + rows), mask)
        if node.weight:
            scores = self._side_by_side(
                [scores, self._graph.constant(np.repeat(node.weight.floats(), rows).reshape(-1, rows, 1))]
            )
        weights = self._reshape(self._apply("Softmax", scores), *queries.shape[:2], -1)
        old, new = self._columns(weights, 0, capacity), self._columns(weights, capacity, rows)
        mixed = self._each("Add", self._product(old, cached[1]), self._product(new, fresh[1]))
        y = self._reshape(self._swap_first_axes(self._reshape(mixed, -1, rows, head_dim)), rows, node.width)
        return self._times(y, self._unit(keeper.inputs[2]) / self._unit(node))

    def _glu(self, node: Node, gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
        gate_unit, up_unit = map(self._unit, node.inputs)
        near = self._clipped(gate, gate_unit, 20)  # past which each activation is straight
        if activation == "clamped_silu":
            gate, up = self._each("Minimum", near, 7), self._each("Add", self._clipped(up, up_unit, 7), 1)
            opened = self._each("Multiply", gate, self._apply("Sigmoid", self._times(gate, 1.702)))
            return self._times(self._each("Multiply", opened, up), 1 / self._unit(node))
        if activation == "gelu":
            bend = self._each("Add", self._times(self._each("Multiply", near, near), 0.0713548), 1.5957691)
            near = self._each("Multiply", near, bend)
        opened = self._apply("Sigmoid", near)
        if activation == "sigmoid":
            return self._times(self._each("Multiply", up, opened), up_unit / self._unit(node))
        factor = gate_unit * up_unit / self._unit(node)
        half = min(power_of_two(math.sqrt(factor)), LARGEST_HELD * gate_unit / (self._ranges[node.inputs[0]].peak or 1))
        opened = self._times(self._each("Multiply", gate, opened), half)
        return self._each("Multiply", opened, self._times(up, factor / half))

    def _add(self, node: Node, *terms: Tensor, scale: float) -> Tensor:
        a, b = (
            self._times(x, scale * self._unit(source) / self._unit(node))
            for x, source in zip(terms, node.inputs, strict=True)
        )
        return self._each("Add", a, b)

    def _scale(self, node: Node, x: Tensor, *, scale: float, cap: float) -> Tensor:
        factor = scale * self._unit(node.inputs[0])
        if cap and abs(scale) * self._ranges[node.inputs[0]].peak > cap / 32:  # below which tanh is straight
            x, factor = self._apply("Tanh", self._clipped(x, factor / cap, 10)), cap
        return self._times(x, factor / self._unit(node))

    def _slice(self, node: Node, x: Tensor, *, first: int) -> Tensor:
        return self._columns(x, first, node.width)


def pairs_of(rope: Node) -> tuple[Any, Any]:
    """The columns of a head that turn together."""
    assert rope.weight is not None
    pairs = np.arange(rope.weight.shape[0])
    return (pairs, pairs + len(pairs)) if rope.attributes["split_halves"] else (2 * pairs, 2 * pairs + 1)
