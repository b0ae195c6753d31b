"""A graph that has each distinct kernel of a model once, side by side, for the trust check.

Types and shapes are the model's, because they choose a kernel's variant. The values are made up, so that a verdict
holds for any model with that kernel, and so that rounding has a known size.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import hardware
from .arrays import Bytes, Floats
from .graph import MATRIX_OPS, STATEFUL_OPS, Graph, Node
from .making.forge import random_blocks
from .runtime import Kernel, Runtime
from .weights import TYPES, Weight

DISTINCT_TOKENS = 61
HUGE = 1e6  # well past the largest half
POOL_BLOCKS = 509  # a prime, so that no tile repeats another
MOST_TABLE_ROWS = 16384  # of the embedding and the output matrix: enough for the variant that larger ones get
READER_ROWS = 32


def is_huge(tokens: Any) -> Any:
    return tokens % 4 == 2


@dataclass(frozen=True, eq=False)
class Specimen:
    kernel: Kernel
    readers: tuple[Node, ...]
    """Matrices of later kernels, for which this one may prepare its result."""
    is_last: bool

    @property
    def signature(self) -> str:
        readers = [(node.op, node.weight and node.weight.type, node.inputs[0].signature) for node in self.readers]
        return repr([self.kernel.signature, readers])

    @property
    def has_history(self) -> bool:
        return any(node.op in (*STATEFUL_OPS, "rope") for node in self.kernel.members)


def specimens_of(graph: Graph, elsewhere: Collection[Node]) -> list[Specimen]:
    with closing(Runtime(graph, hardware.candidates("reference")[0], 1, 1)) as planned:
        kernels = [kernel for kernel in planned.kernels if not any(node in elsewhere for node in kernel.members)]
    readers: dict[Node, dict[Any, Node]] = defaultdict(dict)
    for kernel in kernels:
        for node in kernel.members:
            if node.op in MATRIX_OPS and node.weight:
                x = node.inputs[0]
                form = TYPES[node.weight.type].block_weights == 1
                readers[x.inputs[0] if x in kernel.members else x].setdefault(form, node)
    specimens = [Specimen(one, tuple(readers[one.outputs[0]].values()), one is kernels[-1]) for one in kernels]
    distinct: dict[str, Specimen] = {}
    for specimen in specimens:
        distinct.setdefault(specimen.signature, specimen)
    return list(distinct.values())


def _normal(seed: int, *shape: int) -> Floats:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.lru_cache(32)
def _pool(type: str, columns: int, seed: int) -> Bytes:
    count = POOL_BLOCKS if TYPES[type].block_weights > 1 else 65537
    return random_blocks(type, count, columns**-0.5, np.random.default_rng(seed)).ravel()


def _matrix(type: str, shape: Sequence[int], seed: int) -> Weight:
    """Each row, or each expert, starts a block after the one before and overlaps it, so the whole takes no memory."""
    runs, rows, stored = shape[0], shape[1] if shape[2:] else 1, TYPES[type]
    size = rows * shape[-1] // stored.block_weights * stored.block_bytes
    pool = np.resize(_pool(type, shape[-1], seed), size + (runs - 1) * stored.block_bytes)
    return Weight(type, sliding_window_view(pool, size)[:: stored.block_bytes].reshape(runs, rows, -1))


def _with_made_up_weights(node: Node, seed: int, kernel: Kernel, most_rows: int | None) -> Node:
    """Its inputs are still the model's."""
    if not node.weight or node.op == "rope":
        return node
    shape, attention = node.weight.shape, kernel.members[-1]
    if node.op == "embed":
        return replace(node, weight=_matrix(node.weight.type, (DISTINCT_TOKENS, node.width), seed))
    if node.op in MATRIX_OPS:
        shape = shape if node.op == "experts" else (min(node.width, most_rows or node.width), shape[-1])
        bias = node.bias and Weight.of_floats(_normal(seed, *shape[:-1]) / 8)
        node = replace(node, weight=_matrix(node.weight.type, shape, seed), bias=bias)
        return node if node.op == "experts" else replace(node, width=shape[0])
    values = (1 + _normal(seed, *shape) / 8) * (-0.5 if node.op == "delta" else 1)
    if node.op == "norm" and attention.op == "attention":  # which keeps the scores near 1
        values /= (abs(attention.attributes["scale"]) * attention.attributes["head_dim"] ** 0.5 or 1) ** 0.5
    return replace(node, weight=Weight.of_floats(values), bias=node.bias and Weight.of_floats(values))


def _input(source: Node, seed: int, kernel: Kernel) -> Weight:
    values, last = _normal(seed, DISTINCT_TOKENS, source.width), kernel.members[-1]
    saturates = last.op in ("glu", "scale") and kernel.members[0].op in MATRIX_OPS  # which magnifies rounding
    if last.op == "attention":
        gain = HUGE if source is last.sources[2] and source is not last.sources[1] else 1
        values *= gain / (abs(last.attributes["scale"]) * last.attributes["head_dim"] ** 0.5 or 1) ** 0.5
    elif last.op not in STATEFUL_OPS and not saturates:
        values[is_huge(np.arange(DISTINCT_TOKENS))] *= HUGE
    return Weight.of_floats(values)


def _lopsided_route(graph: Graph, route: Node, seed: int) -> Node:
    """Every token chooses the first expert, and none the last."""
    logits = _normal(seed, DISTINCT_TOKENS, route.inputs[0].width)
    logits[:, -1], logits[:, 0] = logits.min(axis=1) - 0.5, logits.max(axis=1) + 0.5
    gains = route.weight and Weight.of_floats(1 + _normal(seed, logits.shape[1]) / 8)
    return graph.route(route.name, graph.input("logits", logits), gains, chosen=route.width // 2)


def _add_specimen(graph: Graph, specimen: Specimen) -> list[Node]:
    kernel, seeds = specimen.kernel, iter(range(100))
    copies: dict[Node, Node] = {}

    def copy(node: Node, most_rows: int | None = None) -> Node:
        made = _with_made_up_weights(node, next(seeds), kernel, most_rows)
        inputs = tuple(map(value_of, node.inputs))
        keeper = {"keeper": copy(node.attributes["keeper"])} if "keeper" in node.attributes else {}
        width = inputs[0].width if node.op == "scale" else made.width
        graph.nodes.append(replace(made, inputs=inputs, width=width, attributes=made.attributes | keeper))
        return graph.nodes[-1]

    def value_of(node: Node) -> Node:
        if node not in copies:
            if node.op == "route":
                copies[node] = _lopsided_route(graph, node, next(seeds))
            else:
                copies[node] = graph.embed(node.name, _input(node, next(seeds), kernel))
        return copies[node]

    for source in (source for node in kernel.members for source in node.inputs if source not in kernel.members):
        if kernel.members[0].op != "route":
            value_of(source)  # before all members, as fusion needs
    for node in kernel.members:
        copies[node] = (
            value_of(node) if node.op == "route" else copy(node, MOST_TABLE_ROWS if specimen.is_last else None)
        )
    results = [copies[node] for node in kernel.outputs]
    for reader in specimen.readers:
        assert reader.weight is not None
        x, type, columns = reader.inputs[0], reader.weight.type, reader.weight.shape[-1]
        if x not in copies:
            copies[x] = copy(x)
        if reader.op == "linear":
            results.append(graph.linear("reader", copies[x], _matrix(type, (READER_ROWS, columns), next(seeds))))
        else:
            matrices = _matrix(type, (reader.weight.shape[0], READER_ROWS, columns), next(seeds))
            results.append(graph.experts("reader", copies[x], value_of(reader.inputs[1]), matrices))
    return results


def build_probe(specimens: Sequence[Specimen]) -> tuple[Graph, list[list[int]]]:
    """The graph, and the numbers of each specimen's results in it."""
    graph = Graph()
    results = [_add_specimen(graph, specimen) for specimen in specimens]
    graph.input("end", np.zeros((DISTINCT_TOKENS, 1)))
    return graph, [sorted(map(graph.nodes.index, own)) for own in results]


def build_sieve_probe(width: int) -> Graph:
    """A model with that many logits, and next to nothing before them."""
    graph = Graph()
    embedding, output = (Weight("F16", _normal(seed, width, 4).astype(np.float16).view(np.uint8)) for seed in range(2))
    graph.linear("logits", graph.embed("tokens", embedding), output)
    return graph
