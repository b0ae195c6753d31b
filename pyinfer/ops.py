"""Runs one op on a caller's arrays, with the kernels that serve models."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import hardware
from .arrays import Floats
from .errors import InputError, ModelError
from .graph import Graph
from .runtime import Runtime
from .weights import Weight

# How many of an op's arrays are [tokens, width] inputs. The rest are its weights.
INPUT_COUNTS = dict.fromkeys(["norm", "linear", "rope", "scale", "slice", "route", "conv"], 1)
INPUT_COUNTS |= {"embed": 0, "glu": 2, "add": 2, "experts": 2, "mix": 2, "attention": 3, "delta": 3}


def run_op(
    op: str, *arrays: ArrayLike, device: str = "cpu", weight_type: str | None = None, **attributes: Any
) -> Floats:
    """Runs `op` on inputs of shape [tokens, width], followed by its weights. Row i is at position i.

    With a `weight_type`, the first weight is uint8 blocks of that type. `embed` returns every row of its table.
    `experts` and `mix` take the router's logits as their second input, and route them to `chosen` experts.
    """
    if op not in INPUT_COUNTS:
        raise InputError(f"unknown op {op!r}; the ops are {', '.join(INPUT_COUNTS)}")
    count = INPUT_COUNTS[op]
    weights = [Weight.of_floats(array) for array in arrays]
    if weight_type and weights[count:]:
        weights[count] = Weight(weight_type, np.ascontiguousarray(arrays[count]))
    tables = weights[: max(count, 1)]
    if not tables or any(len(table.shape) != 2 or table.shape[0] != tables[0].shape[0] for table in tables):
        raise InputError(f"the inputs of {op} must be arrays of shape [tokens, width], with the same tokens")
    graph = Graph()
    inputs = [graph.embed(f"input.{index}", table) for index, table in enumerate(weights[:count])]
    tokens = np.arange(tables[0].shape[0], dtype=np.int32)
    try:
        if op in ("experts", "mix"):
            inputs[1] = graph.route("route", inputs[1], chosen=attributes.pop("chosen", 1))
        getattr(graph, op)("result", *inputs, *weights[count:], **attributes)
        runtime = Runtime(graph, hardware.candidates(device)[0], hardware.default_threads(), len(tokens))
    except (TypeError, IndexError, ZeroDivisionError, ModelError) as error:
        raise InputError(f"bad arguments for {op}: {error}") from None
    with closing(runtime):
        return runtime.evaluate(tokens, [len(graph.nodes) - 1])[0]
