"""Judges each node of a trace by itself: another side computes the node from the trace's own inputs."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Floats, Ids
from ..graph import MATRIX_OPS, STATEFUL_OPS, Node
from ..progress import progress
from ..runtime import Runtime
from .tolerance import ELEMENTWISE_OPS, slack_of
from .trace import Trace


@dataclass(frozen=True)
class Finding:
    value: Floats
    expected: Floats
    error: float
    """Relative, in the worst row."""
    excess: float
    """The worst element's error over its tolerance. Above 1, the node is bad."""
    position: int
    column: int


def row_errors(value: Floats, expected: Floats) -> Any:
    """Each row's distance from the expected one, over that one's length. It is NaN where either is not finite."""
    with np.errstate(all="ignore"):
        distances, lengths = (
            np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)) for x in (value - expected, expected)
        )
        return np.where(distances == 0, 0, np.where(np.isfinite(distances), distances / lengths, np.nan))


def _recompute(trace: Trace, judge: Runtime) -> list[Floats]:
    """Each node's value on the judge, from the trace's values where it has them."""
    nodes = judge.graph.nodes
    results = [np.empty((len(trace.tokens), node.width), np.float32) for node in nodes]

    def swap(index: int, value: Floats, rows: Ids) -> Floats:
        results[index][rows[:, 1]] = value
        report((rows[0, 1] + len(rows) * index / len(nodes)) / len(trace.tokens))
        return trace[nodes[index].name][rows[:, 1]] if nodes[index].name in trace else value

    with progress("Comparing") as report:
        patches = {index: [partial(swap, index)] for index in range(len(nodes))}
        judge.evaluate(trace.tokens, [len(nodes) - 1], patches=patches)
    return results


def _judge(node: Node, value: Floats, expected: Floats, inputs: list[Floats], tolerance: Any) -> Finding:
    sound = np.ones(len(value), bool)  # a node is not to blame for what it makes of a bad input
    for x in inputs:
        sound &= np.isfinite(x).all(axis=1)
    if node.op in STATEFUL_OPS:
        sound = np.logical_and.accumulate(sound)
    with np.errstate(all="ignore"):
        excess = np.abs(value - expected) / tolerance
    excess[~(np.isfinite(value) & np.isfinite(expected))] = np.inf
    excess[~sound] = 0
    worst = excess.max(axis=1)
    position = int(np.argmax(worst > 1 if worst.max() > 1 else worst))
    error = np.max(row_errors(value, expected), where=sound, initial=0)
    return Finding(value, expected, float(error), float(worst.max()), position, int(excess[position].argmax()))


def isolate(trace: Trace, judge: Runtime) -> dict[str, Finding]:
    """A finding for each node of the trace, which must start at position 0."""
    nodes = judge.graph.nodes
    expected = dict(zip(nodes, _recompute(trace, judge), strict=True))
    readers_left = Counter(source for node in nodes for source in node.sources)
    slacks: dict[Node, Any] = {}
    findings = {}
    with progress("Judging") as report:
        for index, node in enumerate(nodes):
            report(index / len(nodes))
            inputs = [trace[x.name] if x.name in trace else expected[x] for x in node.sources]
            # A kernel that ends in this op never saw the traced product: it had its own, rounded in its own way.
            doubted = [x.name not in trace or (x.op in MATRIX_OPS and node.op in ELEMENTWISE_OPS) for x in node.sources]
            carried = [slacks[x] if doubt else None for x, doubt in zip(node.sources, doubted, strict=True)]
            other_type = trace.origin.weight_types.get(node.name, node.weight.type if node.weight else "")
            slack, storing = slack_of(
                node, inputs, expected[node], carried, other_type, max(trace.origin.rounding, judge.device.rounding)
            )
            if node.name in trace:
                findings[node.name] = _judge(node, trace[node.name], expected[node], inputs, slack + storing)
            slacks[node] = slack if node.name in trace else slack + storing
            readers_left.subtract(node.sources)
            slacks = {x: kept for x, kept in slacks.items() if readers_left[x]}
    return findings
