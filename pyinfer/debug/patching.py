"""Replacing nodes' values in a running model: by arrays, by functions, or by another device's results."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import hardware
from ..arrays import Floats, Ids
from ..errors import InputError
from ..graph import STATEFUL_OPS, Graph, Node
from ..runtime import Patch, Runtime
from ..weights import Weight

type Replacement = ArrayLike | Callable[[Floats, Ids], ArrayLike | None] | str


def _from_array(node: Node, array: Any, value: Floats, rows: Ids) -> Any:
    if np.ndim(array) < 2:
        return array
    if rows[:, 1].max() >= len(array):
        raise InputError(f"the patch of {node.name} has {len(array)} rows, and position {rows[:, 1].max()} needs one")
    return np.asarray(array)[rows[:, 1]]


def _from_function(function: Callable[[Floats, Ids], Any], value: Floats, rows: Ids) -> Any:
    return function(value, rows[:, 1])


class _Elsewhere:
    """Computes one node on another device, from the inputs that the model has just computed."""

    def __init__(self, node: Node, device: str, context: int) -> None:
        graph = Graph()
        copies = graph.copy_in([node], lambda source: Weight.of_floats(np.zeros((1, source.width))))
        self.inputs = [source for source, copy in copies.items() if copy.op == "embed" and source is not node]
        self._node = node
        self._runtime = Runtime(graph, hardware.candidates(device)[0], None, context)
        self._latest: dict[Node, tuple[Floats, Ids]] = {}
        self._sequences: dict[int, Any] = {}

    def close(self) -> None:
        self._runtime.close()

    def take_input(self, source: Node, value: Floats, rows: Ids) -> None:
        self._latest[source] = value.copy(), rows

    def _input_rows(self, source: Node, wanted: Ids, *_: object) -> Any:
        value, rows = self._latest[source]
        return value[(rows[:, 2] == wanted[0, 2]) & np.isin(rows[:, 1], wanted[:, 1])]

    def __call__(self, value: Floats, rows: Ids) -> Floats:
        results = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows[:, 2])) + 1):
            sequence = None
            if self._node.op in (*STATEFUL_OPS, "rope"):
                if run[0, 1] == 0:
                    self._sequences[run[0, 2]] = self._runtime.open()
                sequence = self._sequences.get(run[0, 2])
                if sequence is None or sequence.length != run[0, 1]:
                    raise InputError(f"{self._node.name} can move to another device only from a sequence's start")
            tokens = run[:, 0].copy() if self._node.op == "embed" else np.zeros(len(run), np.int32)
            patches = {index: [partial(self._input_rows, source, run)] for index, source in enumerate(self.inputs)}
            results += self._runtime.evaluate(
                tokens, [len(self._runtime.graph.nodes) - 1], (), sequence, patches=patches
            )
        return np.vstack(results)


@contextmanager
def patches_for(runtime: Runtime, replacements: Mapping[str, Replacement]) -> Iterator[dict[int, list[Patch]]]:
    if not isinstance(replacements, Mapping):
        raise InputError('patch takes a mapping, such as {"blk.3.ffn_down": values}')
    nodes = runtime.graph.nodes
    patches: dict[int, list[Patch]] = defaultdict(list)
    moved = []
    with ExitStack() as stack:
        for glob, replacement in replacements.items():
            for index in runtime.graph.matching(glob):
                if isinstance(replacement, str):
                    moved.append(stack.enter_context(closing(_Elsewhere(nodes[index], replacement, runtime.context))))
                    patches[index].append(moved[-1])
                elif callable(replacement):
                    patches[index].append(partial(_from_function, replacement))
                else:
                    patches[index].append(partial(_from_array, nodes[index], replacement))
        for elsewhere in moved:  # last, so that they see their inputs patched
            for source in elsewhere.inputs:
                patches[nodes.index(source)].append(partial(elsewhere.take_input, source))
        yield dict(patches)
