"""The conformance suite: every op over types, shapes and batch sizes, or one model's own kernels, against `reference`.

Outputs lie between guard bands. A case passes if each element is within its tolerance, and each row within its limit.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .. import hardware
from ..arrays import Floats
from ..debug.replay import Replay
from ..errors import Error
from ..graph import ACTIVATIONS, Graph
from ..making.forge import random_matrix
from ..ops import graph_of_op, rows_of_inputs
from ..qnn.lowering import OPS as QNN_OPS
from ..runtime import Kernel
from ..weights import TYPES, Weight

FLOAT32_ERROR = 1e-5
HALF_ERROR = 1.5e-3  # operands rounded to 11 bits
BYTE_ERROR = 1e-2  # normal activations rounded to 8 bits in groups of 32 lose about 0.6%
# Each side of every threshold between kernels. The sizes of matrices fill no whole tile.
BATCHES = (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 96, 97, 129, 511, 512)
COLUMNS = {1: 173, 32: 352, 64: 320, 256: 768}
ROWS = 203


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Graph]
    limit: float = np.inf
    """Of a row's relative error, in any node by itself."""
    steps: Sequence[int] = ()

    def unoffered_on(self, device: str) -> str:
        """Why the device makes no claim to pass, or nothing."""
        lacking = {node.op for node in self.make().nodes} - set(QNN_OPS) if device.startswith("qnn") else set()
        return f"{', '.join(sorted(lacking))} is left to the CPU" if lacking else ""

    def fault_on(self, device: str) -> str:
        """What is wrong, or nothing."""
        graph = self.make()
        try:
            report = Replay(graph, rows_of_inputs(graph), self.steps).run(device)
        except Error as error:
            return str(error)
        if not report.ok:
            return str(report)
        worst = report.nodes[report.nodes["isolated"].argmax()]
        limit = max(self.limit, 4 * hardware.candidates(device)[0].rounding)
        too_far = worst["isolated"] > limit
        return (
            f"a row of {worst['name']} is off by {worst['isolated']:.2g}; the limit is {limit:.2g}" if too_far else ""
        )


def normal(*shape: int, seed: int = 0) -> Floats:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _op(
    name: str, limit: float, op: str, arrays: Callable[[], Sequence[Any]], steps: Sequence[int] = (), **options: Any
) -> Case:
    return Case(f"{op}-{name}".rstrip("-"), lambda: graph_of_op(op, arrays(), **options), limit, steps)


def _normals(*shapes: tuple[int, ...], gains: Sequence[float] = ()) -> Callable[[], list[Floats]]:
    scales = [*gains, *[1.0] * (len(shapes) - len(gains))]
    return lambda: [normal(*shape, seed=seed) * np.float32(scales[seed]) for seed, shape in enumerate(shapes)]


def _limit_for(type: str) -> float:
    return HALF_ERROR if TYPES[type].block_weights == 1 else BYTE_ERROR


def _linear(name: str, type: str, steps: Sequence[int], size: float = 1.0, bias: float = 1.0) -> Case:
    def arrays() -> list[Any]:
        columns = COLUMNS[TYPES[type].block_weights]
        return [normal(sum(steps), columns) * np.float32(size), random_matrix(type, ROWS, columns), normal(ROWS) * bias]

    return _op(f"{type}-{name}", _limit_for(type), "linear", arrays, steps, weight_type=type)


def _experts(type: str, rows_for_a_token: int) -> Case:
    def arrays() -> list[Any]:
        logits = normal(90, 7) + np.array([99, -99, 0, 0, 0, 0, 0])  # expert 0 takes every token, and expert 1 none
        matrices = random_matrix(type, 7 * 45, 96).reshape(7, 45, -1)
        return [normal(90, 96 * rows_for_a_token), logits, matrices, normal(7, 45) / 4]

    name = f"{type}-{rows_for_a_token}-rows"
    return _op(name, _limit_for(type), "experts", arrays, (1, 18, 71), chosen=3, weight_type=type)


def _feed_forward(types: Sequence[str], activation: str) -> Graph:
    """Fuses a norm, two matrices and their activation; then a matrix and the residual."""
    graph = Graph()
    x = graph.input("x", normal(120, 256))
    normalized = graph.norm("norm", x, Weight.of_floats(1 + normal(256) / 8))
    gate, up, down = (Weight(type, random_matrix(type, 256, 256, seed)) for seed, type in enumerate(types))
    hidden = graph.glu(
        "act", graph.linear("gate", normalized, gate), graph.linear("up", normalized, up), activation=activation
    )
    graph.add("out", x, graph.linear("down", hidden, down))
    return graph


def _matrix_cases() -> Iterator[Case]:
    for type in TYPES:
        yield _op(type, FLOAT32_ERROR, "embed", lambda type=type: [random_matrix(type, 45, 512)], weight_type=type)  # type: ignore[misc]
        yield _linear("few-and-many", type, (1, 3, 150))
    for type in ("F16", "Q4_K"):
        yield _linear("every-batch", type, BATCHES)
        yield from (_linear(f"size-{size:g}", type, (1, 70), size, bias=0) for size in (1e-20, 1e7, 1e20))
    for type in ("F16", "Q4_K"):  # a GPU cuts such rows into slices
        arrays = lambda type=type: [normal(120, 4352), random_matrix(type, ROWS, 4352)]  # noqa: E731
        yield _op(f"{type}-long-rows", _limit_for(type), "linear", arrays, (1, 9, 20, 90), weight_type=type)
    for size in (1e-12, 1e12):
        yield _op(f"weights-of-{size:g}", HALF_ERROR, "linear", _normals((64, 173), (ROWS, 173), gains=(1, size)))
    yield from (_experts(type, rows) for type in ("F16", "MXFP4") for rows in (1, 3))
    for types, activation in [(("Q4_K", "Q4_K", "Q6_K"), "silu"), (("Q8_0", "F16", "BF16"), "gelu")]:
        yield Case(f"fused-{'-'.join(types)}", partial(_feed_forward, types, activation), steps=(1, 19, 100))


def _row_cases() -> Iterator[Case]:
    def exact(name: object, op: str, *shapes: tuple[int, ...], gains: Sequence[float] = (), **options: Any) -> Case:
        return _op(str(name), FLOAT32_ERROR, op, _normals(*shapes, gains=gains), **options)

    for width in (7, 300):
        row = (5, width)
        yield exact(width, "norm", row, (width,), gains=[30], epsilon=0.5)
        yield from (exact(f"{kind}-{width}", "glu", row, row, gains=[30, 9], activation=kind) for kind in ACTIVATIONS)
        yield exact(f"one-gate-{width}", "glu", (5, 1), row, activation="sigmoid")
        yield exact(width, "add", row, row, gains=[30], scale=0.7)
        yield exact(width, "scale", row, scale=-0.3)
        yield from (exact(f"cap-{size:g}-{width}", "scale", row, gains=[size], cap=30) for size in (30, 1, 1e-3))
        yield _op(str(width), 0, "slice", _normals(row), first=2, width=4)
    for name, gains in {"plain": [], "shared": [(24,)], "own": [(72,)]}.items():
        yield exact(f"heads-{name}", "norm", (5, 72), *gains, head_dim=24)
    yield _op(
        "with-a-tie",
        FLOAT32_ERROR,
        "route",
        lambda: [np.vstack([normal(4, 300), np.zeros(300)]), normal(300)],
        chosen=8,
    )
    yield exact("", "mix", (5, 3 * 45), (5, 7), chosen=3)
    for pairs in (12, 5):
        for halves in (False, True):
            arrays = lambda pairs=pairs: [normal(70, 72), 1e4 ** -np.linspace(0, 1, pairs)]  # noqa: E731
            name = f"{pairs}-{'halves' if halves else 'neighbours'}"
            yield _op(name, FLOAT32_ERROR, "rope", arrays, head_dim=24, split_halves=halves)


def _history_cases() -> Iterator[Case]:
    steps = (64, 1, 3)
    yield _op("", FLOAT32_ERROR, "conv", _normals((130, 300), (4, 300)), steps)
    for size in (16, 128):
        inputs = _normals((130, 10 * size), (130, 6), (130, 6), gains=(1, 4))
        arrays = lambda inputs=inputs: [*inputs(), -np.geomspace(0.01, 5, 6), normal(6)]  # noqa: E731
        yield _op(str(size), FLOAT32_ERROR, "delta", arrays, steps, head_dim=size)
    sizes = [(1, 4, 2, 64), (65, 3, 3, 40), (70, 9, 3, 64), (17, 2, 1, 512), (577, 8, 1, 32)]
    for tokens, heads, kv_heads, size in sizes:
        inputs = _normals(*((tokens, count * size) for count in (heads, kv_heads, kv_heads)))
        name = f"{tokens}-tokens-{heads}x{kv_heads}x{size}"
        yield _op(name, HALF_ERROR, "attention", inputs, (tokens - 1, 1), head_dim=size)
    for tokens, window in [(70, 1), (70, 16), (833, 300)]:
        inputs = _normals((tokens, 128), (tokens, 64), (tokens, 64), (4,), gains=[2])
        options = {"head_dim": 32, "window": window, "cap": 3.0}
        yield _op(f"window-{window}-cap-sinks", HALF_ERROR, "attention", inputs, (tokens - 4, 3, 1), **options)

    def unequal() -> list[Any]:
        scales = np.random.default_rng(0).permutation(np.geomspace(1e-6, 1e6, 192))[:, None]
        return [normal(192, 128), normal(192, 64, seed=1), normal(192, 64, seed=2) * scales]

    yield _op("unequal-values", HALF_ERROR, "attention", unequal, (190, 2), head_dim=64)
    huge = _normals((70, 576), (70, 192), (70, 192), gains=(1e-7, 1e7, 1e7))
    yield _op("size-1e7", HALF_ERROR, "attention", huge, steps, head_dim=64)


def op_cases() -> list[Case]:
    return [*_matrix_cases(), *_row_cases(), *_history_cases()]


def _kernel_graph(kernel: Kernel, tokens: int) -> Graph:
    graph = Graph()
    seeds = iter(range(len(kernel.members) * 3 + 4))
    graph.copy_in(kernel.members, lambda source: Weight.of_floats(normal(tokens, source.width, seed=next(seeds))))
    return graph


def model_cases(kernels: Sequence[Kernel], steps: Sequence[int] = (1, 2, 4, 16, 40, 130)) -> list[Case]:
    """A case for each distinct kernel of a model, with its own weights."""
    distinct = {kernel.signature: kernel for kernel in reversed(kernels) if kernel.members[0].op != "embed"}
    chosen = [kernel for kernel in kernels if distinct.get(kernel.signature) is kernel]
    return [Case(kernel.name, partial(_kernel_graph, kernel, sum(steps)), steps=steps) for kernel in chosen]
