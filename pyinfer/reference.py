"""The definition of every op, in NumPy float64. It is the `reference` device, and the judge of every kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ids
from .graph import Graph, Node
from .weights import Weight, dequantize

Values = NDArray[np.float64]
WEIGHTS_AT_ONCE = 1 << 20  # a matrix is never whole in floats


@dataclass
class Step:
    """Adjacent tokens of one sequence."""

    tokens: Ids
    positions: Ids
    cache: dict[Node, Any]


def floats(weight: Weight | None, rows: Any = ...) -> Values:
    assert weight is not None
    return dequantize(weight.blocks[rows], weight.type).astype(np.float64)


def embed(node: Node, step: Step) -> Values:
    return floats(node.weight, step.tokens)


def norm(node: Node, step: Step, x: Values, *, epsilon: float) -> Values:
    normalized: Values = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return normalized * floats(node.weight)


def linear(node: Node, step: Step, x: Values) -> Values:
    rows = max(1, WEIGHTS_AT_ONCE // x.shape[1])
    y = np.hstack([x @ floats(node.weight, slice(row, row + rows)).T for row in range(0, node.width, rows)])
    return y + floats(node.bias) if node.bias else y


def rope(node: Node, step: Step, x: Values, *, head_dim: int, split_halves: bool) -> Values:
    angles = step.positions[:, None, None] * floats(node.weight)
    pairs = np.arange(angles.shape[-1])
    first, second = (pairs, pairs + len(pairs)) if split_halves else (2 * pairs, 2 * pairs + 1)
    heads = x.reshape(len(x), -1, head_dim).copy()
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles)
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def attention(node: Node, step: Step, q: Values, k: Values, v: Values, *, head_dim: int, scale: float) -> Values:
    new = np.stack([k, v]).reshape(2, len(k), -1, head_dim)
    past = step.cache.get(node, new)[:, : step.positions[0]]
    keys, values = step.cache[node] = np.concatenate([past, new], axis=1)
    result = np.empty_like(q)
    for row, position in enumerate(step.positions):
        queries = q[row].reshape(keys.shape[1], -1, head_dim)  # [KV head, query head that shares it, dimension]
        scores = queries @ keys[: position + 1].transpose(1, 2, 0) * scale
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result[row] = (
            weights / weights.sum(axis=-1, keepdims=True) @ values[: position + 1].transpose(1, 0, 2)
        ).ravel()
    return result


def glu(node: Node, step: Step, gate: Values, up: Values) -> Values:
    return np.multiply(gate / (1 + np.exp(-gate)), up)


def add(node: Node, step: Step, a: Values, b: Values) -> Values:
    return a + b


def scale(node: Node, step: Step, x: Values, *, scale: float) -> Values:
    return x * scale


_DEFINITIONS: list[Callable[..., Values]] = [embed, norm, linear, rope, attention, glu, add, scale]
OPS = {definition.__name__: definition for definition in _DEFINITIONS}


class Interpreter:
    """Computes the engine's steps, and keeps a cache for each sequence."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._last_reader = {source: node for node in graph.nodes for source in node.inputs}
        self.caches: dict[int, dict[Node, Any]] = {}

    def __call__(self, row_bytes: bytes, kept_bytes: bytes, exported: bytearray) -> list[Floats | None]:
        rows = np.frombuffer(row_bytes, np.int32).reshape(-1, 4)  # token, position, sequence, and the back ends' own
        kept = np.frombuffer(kept_bytes, np.int32)
        parts = []
        with np.errstate(all="ignore"):  # the engine's guard judges the results
            for part in np.split(rows, np.flatnonzero(np.diff(rows[:, 2])) + 1):
                parts.append(
                    self._run(Step(part[:, 0], part[:, 1], self.caches.setdefault(int(part[0, 2]), {})), exported)
                )
        return [np.vstack([part[i] for part in parts])[kept] if wanted else None for i, wanted in enumerate(exported)]

    def _run(self, step: Step, exported: bytearray) -> dict[int, Floats]:
        values: dict[Node, Values] = {}
        results = {}
        for index, node in enumerate(self._nodes):
            value = OPS[node.op](node, step, *(values[source] for source in node.inputs), **node.attributes)
            narrow = value.astype(np.float32)
            values[node] = np.where(np.isinf(narrow), narrow, value)  # a node's value has the range of float32
            if exported[index]:
                results[index] = narrow
            for source in node.inputs:
                if self._last_reader[source] is node:
                    values.pop(source, None)
        return results
