"""How far a healthy kernel's result may lie from the exact one, element by element.

A kernel may round a quantized matrix's input to 8 bits in groups of 32, and the operands of other matrices and of
attention to 11 bits, or to 15 bits of the length of a block of 128. What that does to a result depends on the values:
one outlier coarsens its whole group. So the noise is predicted from the inputs and the weights at hand, and a result
may be off by several times that.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import reference
from ..arrays import Floats
from ..graph import MATRIX_OPS, STATEFUL_OPS, Node
from ..weights import TYPES, Weight, dequantize

GROUP = 32
DEVIATIONS = 7  # which a sum of many rounding errors passes less than once in 10^11
HALF = 2.0**-11
SHORT, BLOCK_GROUPS = 2.0**-15, 4
FLOAT32_ERROR = {"delta": 2e-4}  # whose state gathers the errors of all earlier tokens
USUAL_FLOAT32_ERROR = 2e-5
ELEMENTWISE_OPS = ("glu", "add", "scale", "slice")


@functools.cache
def weight_error(type: str) -> float:
    """The usual error of storing normally distributed weights in a type, relative to their size."""
    floats = {"F32": 0.0, "F16": HALF / 2, "BF16": 4 * HALF}
    if type in floats:
        return floats[type]
    if type not in TYPES:  # in a trace from a later version
        return 0.0
    if "FP4" in type:  # its steps widen with the value
        return 0.125
    bits = 8 * TYPES[type].block_bytes / TYPES[type].block_weights
    return min(2.1 * 2**-bits, 0.7)


def _rms(x: Any) -> Any:
    return np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=-1, keepdims=True))


def _in_groups(x: Floats) -> Floats:
    if x.shape[-1] % GROUP:
        x = np.pad(x, [(0, 0), (0, -x.shape[-1] % GROUP)])
    return x.reshape(len(x), -1, GROUP)


def _group_powers(matrix: Weight) -> Any:
    """[groups, rows]: the mean square of each group of weights, or more where one of them stands out."""
    step, parts = max(1, reference.WEIGHTS_AT_ONCE // matrix.shape[-1]), []
    for run in matrix.blocks.reshape(-1, *matrix.blocks.shape[-2:]):
        for first in range(0, len(run), step):
            squares = _in_groups(dequantize(run[first : first + step], matrix.type))
            largest = np.square(squares, out=squares)
            while largest.shape[-1] > 4:  # much faster than a maximum along so short an axis
                largest = np.maximum(largest[..., ::2], largest[..., 1::2])
            peaks = functools.reduce(np.maximum, np.moveaxis(largest, -1, 0))
            parts.append(np.maximum(squares @ np.full(GROUP, 1 / GROUP, np.float32), peaks / 5))
    return np.nan_to_num(np.vstack(parts).T, posinf=0).astype(np.float64)


def _product_noise(x: Floats, matrix: Weight, other_type: str) -> Any:
    """[2, tokens, rows]: the deviation from the kernel's own rounding, and from the two sides' weight types."""
    groups = _in_groups(x).astype(np.float64)
    energies = np.square(groups).sum(axis=-1)
    rounding = energies * HALF**2
    if any(TYPES[type].block_weights > 1 for type in (matrix.type, other_type) if type in TYPES):
        rounding += GROUP / 12 * np.square(np.abs(groups).max(axis=-1) / 127)
    storing = math.hypot(weight_error(matrix.type), weight_error(other_type)) if other_type != matrix.type else 0
    powers = _group_powers(matrix)
    variances = np.stack([rounding, energies * storing**2]) @ powers
    if {matrix.type, other_type} & {"F16", "BF16"}:  # both the weights and the input are rounded
        starts = np.arange(0, len(powers), BLOCK_GROUPS)
        variances[0] += (
            np.add.reduceat(energies, starts, 1) @ np.add.reduceat(powers, starts) * (2 * GROUP / 12 * SHORT**2)
        )
    return np.sqrt(variances)


def _matrix_noise(node: Node, inputs: Sequence[Floats], other_type: str) -> Any:
    assert node.weight is not None
    if node.op == "linear":
        return _product_noise(inputs[0], node.weight, other_type) * abs(node.attributes["scale"])
    chosen = inputs[1][:, : inputs[1].shape[1] // 2]
    _, rows, columns = node.weight.shape
    x = np.broadcast_to(inputs[0].reshape(len(chosen), -1, columns), (*chosen.shape, columns))
    noise = np.empty((2, *chosen.shape, rows))
    for expert in np.unique(chosen):
        matrix = Weight(node.weight.type, node.weight.blocks[int(expert)])
        noise[:, chosen == expert] = _product_noise(x[chosen == expert], matrix, other_type)
    return noise.reshape(2, len(chosen), -1)


def _attention_slack(node: Node, inputs: Sequence[Floats], exact: Floats, doubts: Sequence[Any]) -> Any:
    """Rounding moves each score, which moves the result towards or away from that score's value."""
    head_dim, scale = node.attributes["head_dim"], node.attributes["scale"]
    keys, values = (x.reshape(len(x), -1, head_dim).swapaxes(0, 1).astype(np.float64) for x in inputs[1:])
    key_squares, magnitudes = np.square(keys).swapaxes(1, 2), np.abs(values)
    slack = np.empty(exact.shape)
    for position, query in enumerate(inputs[0].astype(np.float64)):
        seen, weights = reference.attention_weights(node, query, keys, position)
        terms = np.sqrt(np.square(query).reshape(len(keys), -1, head_dim) @ key_squares[:, :, seen])
        moves = weights * terms * abs(scale) * (3 * HALF + doubts[0][position] + doubts[1][position])
        own = np.abs(exact[position]).reshape(len(keys), -1, head_dim) * moves.sum(axis=-1, keepdims=True)
        slack[position] = ((moves + weights * (3 * HALF + doubts[2][position])) @ magnitudes[:, seen] + own).ravel()
    return slack


def _carried_slack(node: Node, inputs: Sequence[Floats], exact: Floats, slacks: Sequence[Any]) -> Any:
    """What the inputs' own slack does to the result."""
    if node.op in ELEMENTWISE_OPS:

        def run(values: Sequence[Any]) -> Any:
            return reference.OPS[node.op](node, None, *(x.astype(np.float64) for x in values), **node.attributes)

        def moved(index: int, sign: int) -> Any:
            return np.abs(run([x + sign * slacks[i] if i == index else x for i, x in enumerate(inputs)]) - run(inputs))

        return sum(np.maximum(moved(i, 1), moved(i, -1)) for i, slack in enumerate(slacks) if slack is not None)
    doubts = [
        np.zeros((len(x), 1)) if s is None else _rms(s) / (_rms(x) + 1e-38) for x, s in zip(inputs, slacks, strict=True)
    ]
    if node.op in STATEFUL_OPS:
        doubts = [np.maximum.accumulate(doubt) for doubt in doubts]
    if node.op == "attention":
        return _attention_slack(node, inputs, exact, doubts)
    if node.op == "route" and slacks[0] is not None:  # the choice itself is in doubt where the leaders are close
        leaders = -np.sort(-inputs[0])[:, : node.width // 2 + 1]
        doubts[0][(-np.diff(leaders) < slacks[0].max(axis=1, keepdims=True)).any(axis=1)] = 1e6
    return sum(doubts) * (np.abs(exact) + _rms(exact))


def slack_of(
    node: Node, inputs: Sequence[Floats], exact: Floats, slacks: Sequence[Any], other_type: str, rounding: float
) -> tuple[Any, Any]:
    """How far each element may be from `exact` through rounding, and how much further through the weight types.

    `inputs` are the values of `node.sources`. An input that the other side may have had slightly otherwise, as it does
    inside a fused kernel, has its own slack in `slacks`; the rest have None. `rounding` is that of `Origin`.
    """
    with np.errstate(all="ignore"):
        inputs, exact = [np.nan_to_num(x, posinf=0, neginf=0) for x in inputs], np.nan_to_num(exact, posinf=0, neginf=0)
        half = node.width // 2
        size = np.abs(exact) + (_rms(exact) if node.op != "route" else _rms(exact[:, half:]))
        if node.op == "add":  # which may cancel
            size = size + sum(np.abs(x) for x in inputs) * abs(node.attributes["scale"])
        slack = size * max(FLOAT32_ERROR.get(node.op, USUAL_FLOAT32_ERROR), 4 * rounding) + 1e-35
        slack += _carried_slack(node, inputs, exact, slacks)
        if node.op in MATRIX_OPS:
            kernel, storing = DEVIATIONS * _matrix_noise(node, inputs, other_type)
            return slack + kernel, storing
        if node.weight and other_type != node.weight.type:
            return slack, size * DEVIATIONS * math.hypot(weight_error(node.weight.type), weight_error(other_type))
        return slack, 0
