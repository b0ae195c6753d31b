"""A bound on every value of a graph, whatever its input, from the weights alone.

The NPU computes in fp16, where it may level an overflow off without a sign. So each node's value is held divided by a
power of two that makes overflow impossible, rather than unlikely.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Floats
from ..errors import ModelError
from ..graph import Graph, Node
from ..weights import Weight, dequantize

LARGEST_HELD = 2.0**15  # which leaves a factor of two, for rounding and for the estimate of a matrix's gain
BAND_ROWS = 16384  # of a matrix, that are handled at a time
ITERATIONS = 8


class Range(NamedTuple):
    length: float
    """Of a row."""
    peak: float
    """Of an element."""
    unit: float
    """The value is this times what the NPU holds."""


def power_of_two(least: float) -> float:
    return math.ldexp(1, math.frexp(least)[1]) if 0 < least < math.inf else 1.0


def bands(weight: Weight) -> Iterator[Weight]:
    runs, rows = weight.blocks.shape[:-2], weight.blocks.shape[-2]
    for first in range(0, total := math.prod(runs) * rows, BAND_ROWS):
        yield Weight(
            weight.type, weight.blocks[np.unravel_index(np.arange(first, min(first + BAND_ROWS, total)), (*runs, rows))]
        )


def _longest_row(rows: Floats) -> float:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return float(lengths.max(where=np.isfinite(lengths), initial=0))


def _floats(node: Node, weight: Weight | None, absent: float = 1) -> Any:
    values = weight.floats() if weight else np.full(1, absent, np.float32)
    if not np.isfinite(values).all():
        raise ModelError(f"the weights of {node.name} hold NaN or infinity")
    return values


def _gain(matrix: Floats) -> float:
    """The most that it lengthens any vector, by power iteration."""
    matrix = matrix / np.float32(size := _longest_row(matrix) or 1)
    vector: Any = np.random.default_rng(0).standard_normal(matrix.shape[1], np.float32)
    gain = 1.0
    for _ in range(ITERATIONS):
        vector = matrix @ (vector / (np.linalg.norm(vector) or 1)) @ matrix
        gain = math.sqrt(np.linalg.norm(vector))
    return max(gain, 1) * size


def _of_matrix(node: Node, length: float) -> tuple[float, float]:
    """After a norm, the gains count as part of the matrix, which gives a far closer bound."""
    assert node.weight is not None
    x, gains = node.inputs[0], np.ones(1, np.float32)
    if x.op == "norm":
        gains, length = np.resize(_floats(x, x.weight), x.width), math.sqrt(x.width)
    sizes = [(_gain(band), _longest_row(band)) for band in (_floats(node, band) * gains for band in bands(node.weight))]
    length *= abs(node.attributes["scale"])
    bias = _floats(node, node.bias, 0).astype(np.float64)
    whole, row = math.hypot(*(gain for gain, _ in sizes)), max(row for _, row in sizes)
    return whole * length + float(np.linalg.norm(bias)), row * length + float(np.abs(bias).max())


def _bounds(node: Node, inputs: list[Range]) -> tuple[float, float]:
    scale = abs(node.attributes.get("scale", 1))
    if node.op == "embed":
        assert node.weight is not None
        length = max(_longest_row(dequantize(band.blocks, band.type)) for band in bands(node.weight)) * scale
        return length, length
    length, peak, _ = inputs[0]
    if node.op == "norm":
        gain = float(np.abs(_floats(node, node.weight)).max())
        return gain * math.sqrt(node.width), gain * math.sqrt(node.attributes["head_dim"])
    if node.op == "linear":
        return _of_matrix(node, length)
    if node.op == "rope":
        return length * max(scale, 1), peak * max(scale, 1) * math.sqrt(2)
    if node.op == "attention":  # each head is an average of values
        heads = node.width // node.attributes["head_dim"]
        return min(inputs[2].length * math.sqrt(heads), inputs[2].peak * math.sqrt(node.width)), inputs[2].peak
    if node.op == "glu":
        if node.attributes["activation"] == "clamped_silu":
            return 56 * math.sqrt(node.width), 56
        gate = 1 if node.attributes["activation"] == "sigmoid" else peak
        return gate * inputs[1].length, gate * inputs[1].peak
    if node.op == "add":
        return (length + inputs[1].length) * scale, (peak + inputs[1].peak) * scale
    if node.op == "scale":
        cap = node.attributes["cap"] or math.inf
        return min(length * scale, cap * math.sqrt(node.width)), min(peak * scale, cap)
    return length, peak  # a slice


def find_ranges(graph: Graph, on_cpu: Collection[Node]) -> list[Range]:
    """Of the values that the CPU makes, only those of norms reach the NPU."""
    ranges: dict[Node, Range] = {}
    for node in graph.nodes:
        inputs = [ranges[source] for source in node.sources]
        length, peak = _bounds(node, inputs) if node not in on_cpu or node.op == "norm" else (math.inf, math.inf)
        unit = power_of_two(length / LARGEST_HELD)
        if node.op == "rope":  # so that all layers can share their tables
            unit = inputs[0].unit * power_of_two(max(abs(node.attributes["scale"]), 1) * 0.999)
        ranges[node] = Range(length, min(peak, length), unit)
    return list(ranges.values())
