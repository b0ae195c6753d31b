"""Runs one op, or a small graph, on a caller's arrays, with the kernels that serve models."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import hardware
from .arrays import Floats, Ids
from .debug.trace import Names, Trace, take_trace
from .errors import InputError, ModelError
from .graph import Graph
from .runtime import Runtime
from .weights import Weight

# How many of an op's arrays are [tokens, width] inputs. The rest are its weights.
INPUT_COUNTS = dict.fromkeys(["norm", "linear", "rope", "scale", "slice", "route", "conv"], 1)
INPUT_COUNTS |= {"embed": 0, "glu": 2, "add": 2, "experts": 2, "mix": 2, "attention": 3, "delta": 3}


def graph_of_op(op: str, arrays: Sequence[ArrayLike], weight_type: str | None = None, **attributes: Any) -> Graph:
    if op not in INPUT_COUNTS:
        raise InputError(f"unknown op {op!r}; the ops are {', '.join(INPUT_COUNTS)}")
    count, graph = INPUT_COUNTS[op], Graph()
    try:
        inputs = [graph.input(f"input.{index}", array) for index, array in enumerate(arrays[:count])]
        weights = [
            Weight(weight_type, np.ascontiguousarray(array)) if weight_type and index == 0 else Weight.of_floats(array)
            for index, array in enumerate(arrays[count:])
        ]
        if op in ("experts", "mix"):
            inputs[1] = graph.route("route", inputs[1], chosen=attributes.pop("chosen", 1))
        getattr(graph, op)("result", *inputs, *weights, **attributes)
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"bad arguments for {op}: {error}") from None
    return graph


def rows_of_inputs(graph: Graph) -> Ids:
    shapes = {node.weight.shape[:-1] for node in graph.nodes if node.op == "embed" and node.weight}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        raise InputError("the inputs must be arrays of shape [tokens, width], with the same tokens")
    return np.arange(shape[0], dtype=np.int32)


def run_graph(graph: Graph, device: str = "cpu", names: Names = "*") -> Trace:
    """Runs a graph whose inputs were made by `Graph.input`, fused as a model would be. Row i is at position i."""
    tokens = rows_of_inputs(graph)
    if len({node.name for node in graph.nodes}) < len(graph.nodes):
        raise InputError("each node of a graph needs a name of its own")
    try:
        runtime = Runtime(graph, hardware.candidates(device)[0], None, len(tokens))
    except (TypeError, KeyError, ModelError) as error:
        raise InputError(f"the graph is invalid: {error}") from None
    with closing(runtime):
        return take_trace(runtime, tokens, names)


def run_op(
    op: str, *arrays: ArrayLike, device: str = "cpu", weight_type: str | None = None, **attributes: Any
) -> Floats:
    """Runs `op` on inputs of shape [tokens, width], followed by its weights. Row i is at position i.

    With a `weight_type`, the first weight is uint8 blocks of that type. `embed` returns every row of its table.
    `experts` and `mix` take the router's logits as their second input, and route them to `chosen` experts.
    """
    return run_graph(graph_of_op(op, arrays, weight_type, **attributes), device, "result")["result"]
