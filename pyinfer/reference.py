"""The definition of every op, in NumPy float64. It is the `reference` device, and the judge of every kernel."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ids
from .graph import Graph, Node
from .turn import NEEDED, SHOWN, Turn
from .weights import Weight, dequantize

type Values = NDArray[np.float64]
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


def project(x: Values, weight: Weight) -> Values:
    rows = max(1, WEIGHTS_AT_ONCE // x.shape[1])
    runs = [Weight(weight.type, run) for run in weight.blocks.reshape(-1, *weight.blocks.shape[-2:])]
    return np.hstack(
        [x @ floats(run, np.s_[row : row + rows]).T for run in runs for row in range(0, run.shape[0], rows)]
    )


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def soft_cap(x: Values, cap: float) -> Values:
    return cap * np.tanh(x / cap) if cap else x


def embed(node: Node, step: Step, *, scale: float) -> Values:
    return floats(node.weight, step.tokens) * scale


def norm(node: Node, step: Step, x: Values, *, epsilon: float, head_dim: int) -> Values:
    """RMS norm of each `head_dim` columns. The gains repeat if they are fewer than the columns."""
    heads = x.reshape(len(x), -1, head_dim)
    squares = np.sum(heads * heads, axis=-1, keepdims=True)
    normalized: Values = (heads / np.sqrt(_in_range(squares) / head_dim + epsilon)).reshape(x.shape)
    return normalized * np.resize(floats(node.weight), node.width) if node.weight else normalized


def linear(node: Node, step: Step, x: Values, *, scale: float) -> Values:
    assert node.weight is not None
    return project(x, node.weight) * scale + (floats(node.bias) if node.bias else 0)


def rope(node: Node, step: Step, x: Values, *, head_dim: int, split_halves: bool, scale: float) -> Values:
    angles = step.positions[:, None, None] * floats(node.weight)
    pairs = np.arange(angles.shape[-1])
    first, second = (pairs, pairs + len(pairs)) if split_halves else (2 * pairs, 2 * pairs + 1)
    heads = x.reshape(len(x), -1, head_dim).copy()
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * scale
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def attention(
    node: Node, step: Step, q: Values, *kv: Values, head_dim: int, keeper: Node | None = None, **_: Any
) -> Values:
    """Causal, over the last `window` positions if that is set. A head's sink is a score with no value."""
    if kv:
        new = np.stack(kv).reshape(2, len(q), -1, head_dim).swapaxes(1, 2)
        step.cache[node] = np.concatenate([step.cache.get(node, new)[:, :, : step.positions[0]], new], axis=2)
    keys, values = step.cache[keeper or node]  # [KV head, position, dimension]
    result = np.empty_like(q)
    for row, position in enumerate(step.positions):
        seen, weights = attention_weights(node, q[row], keys, position)
        result[row] = (weights @ values[:, seen]).ravel()
    return result


def attention_weights(node: Node, query: Values, keys: Values, position: int) -> tuple[Any, Values]:
    """The positions that one token sees, and the weights that it gives them: [KV head, its query heads, position]."""
    window, scale, cap = (node.attributes[key] for key in ("window", "scale", "cap"))
    seen = np.s_[max(position + 1 - window, 0) if window else 0 : position + 1]
    sinks = floats(node.weight).reshape(len(keys), -1, 1) if node.weight else -np.inf
    scores = soft_cap(query.reshape(len(keys), -1, keys.shape[-1]) @ keys[:, seen].swapaxes(1, 2) * scale, cap)
    peaks = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    weights = np.exp(scores - peaks)
    return seen, weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peaks))


def glu(node: Node, step: Step, gate: Values, up: Values, *, activation: str) -> Values:
    """The gate may be a single column."""
    if activation == "clamped_silu":
        gate = np.minimum(gate, 7)
        return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
    if activation == "gelu":
        return gate * sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)) * up
    return (gate if activation == "silu" else 1) * sigmoid(gate) * up


def add(node: Node, step: Step, a: Values, b: Values, *, scale: float) -> Values:
    return (a + b) * scale


def scale(node: Node, step: Step, x: Values, *, scale: float, cap: float) -> Values:
    return soft_cap(x * scale, cap)


def slice(node: Node, step: Step, x: Values, *, first: int) -> Values:
    return x[:, first : first + node.width]


def route(node: Node, step: Step, logits: Values) -> Values:
    """The numbers of the best experts, then the softmax of their logits, times each one's gain."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : node.width // 2]
    weights = np.exp(np.take_along_axis(logits, chosen, axis=1) - logits.max(axis=1, keepdims=True))
    gains = floats(node.weight)[chosen] if node.weight else 1
    return np.hstack([chosen, weights / weights.sum(axis=1, keepdims=True) * gains])


def experts(node: Node, step: Step, x: Values, routes: Values) -> Values:
    """A row from each chosen expert. `x` has one row for all of them, or one for each."""
    assert node.weight is not None
    chosen = np.nan_to_num(routes[:, : routes.shape[1] // 2]).astype(int)
    _, rows, columns = node.weight.shape
    inputs, result = (
        np.broadcast_to(x.reshape(len(x), -1, columns), (*chosen.shape, columns)),
        np.empty((*chosen.shape, rows)),
    )
    for expert in np.unique(chosen):
        bias = floats(node.bias, expert) if node.bias else 0
        result[chosen == expert] = (
            project(inputs[chosen == expert], Weight(node.weight.type, node.weight.blocks[expert])) + bias
        )
    return result.reshape(len(x), -1)


def mix(node: Node, step: Step, rows: Values, routes: Values) -> Values:
    return (routes[:, None, routes.shape[1] // 2 :] @ rows.reshape(len(rows), -1, node.width))[:, 0]


def conv(node: Node, step: Step, x: Values) -> Values:
    """Each column's causal convolution, then SiLU."""
    taps = floats(node.weight).reshape(-1, node.width)
    history = np.vstack([step.cache[node] if step.positions[0] else np.zeros_like(taps[1:]), x])
    step.cache[node] = history[len(x) :]
    sums: Values = np.sum([history[age : age + len(x)] * tap for age, tap in enumerate(taps)], axis=0)
    return sums * sigmoid(sums)


def delta(
    node: Node, step: Step, qkv: Values, times: Values, rates: Values, *, head_dim: int, epsilon: float
) -> Values:
    """The gated delta rule: each head's matrix decays, then learns to give the value for the key.

    Value head h uses query and key head h modulo their number.
    """
    heads = node.width // head_dim
    state = step.cache[node] if step.positions[0] else np.zeros((heads, head_dim, head_dim))
    decays = np.exp(floats(node.weight) * np.logaddexp(0, times + floats(node.bias)))
    result = np.empty((len(qkv), heads, head_dim))
    for row, x in enumerate(qkv):
        directions = x[: -node.width].reshape(2, -1, 1, head_dim)
        directions = directions / np.sqrt(np.sum(directions**2, axis=-1, keepdims=True) + epsilon)
        query, key = directions[:, np.arange(heads) % directions.shape[1]]
        state = state * decays[row, :, None, None]
        change = (x[-node.width :].reshape(heads, 1, head_dim) - key @ state) * sigmoid(rates[row])[:, None, None]
        state = state + key.swapaxes(1, 2) @ change
        result[row] = (query @ state)[:, 0] / math.sqrt(head_dim)
    step.cache[node] = state
    return result.reshape(len(qkv), -1)


_DEFINITIONS: list[Callable[..., Values]] = [
    embed,
    norm,
    linear,
    rope,
    attention,
    glu,
    add,
    scale,
    slice,
    route,
    experts,
    mix,
    conv,
    delta,
]
OPS = {definition.__name__: definition for definition in _DEFINITIONS}


def _in_range(values: Values) -> Values:
    """What float32 can't hold becomes NaN, which no later op can turn back into a number."""
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


class Interpreter:
    """Computes the engine's steps, and keeps a cache for each sequence."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._last_reader = {source: node for node in graph.nodes for source in node.inputs}
        self.caches: dict[int, dict[Node, Any]] = {}
        self.patches: Mapping[int, Callable[[Floats, Ids], Floats]] = {}

    def forget(self, sequence: int) -> None:
        self.caches.pop(sequence, None)

    def close(self) -> None:
        self.caches.clear()

    def take(self, turn: Turn) -> dict[int, Floats]:
        parts = [self._run(turn.rows[run], turn.flags) for run in turn.runs]
        return {index: np.vstack([part.pop(index) for part in parts]) for index in list(parts[0])}

    def _run(self, rows: Ids, flags: bytes) -> dict[int, Floats]:
        step = Step(rows[:, 0], rows[:, 1], self.caches.setdefault(int(rows[0, 2]), {}))
        values: dict[Node, Values] = {}
        results = {}
        for index, node in enumerate(self._nodes):
            value = OPS[node.op](node, step, *(values[source] for source in node.inputs), **node.attributes)
            if index in self.patches:
                value = self.patches[index](value.astype(np.float32), rows).astype(np.float64)
            values[node] = _in_range(value)
            if flags[index] & (SHOWN | NEEDED):
                results[index] = value.astype(np.float32)
            for source in node.inputs:
                if self._last_reader[source] is node:
                    values.pop(source, None)
        return results
