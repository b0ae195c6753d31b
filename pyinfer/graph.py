"""A model as a list of named nodes. reference.py defines each op."""

import fnmatch
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Bytes
from .display import Records
from .errors import InputError, ModelError, UnknownNameError
from .weights import Weight, weight_type

MATRIX_OPS = ("linear", "experts")
STATEFUL_OPS = ("attention", "conv", "delta")
ACTIVATIONS = ("silu", "gelu", "clamped_silu", "sigmoid")


@dataclass(frozen=True, eq=False)
class Node:
    """Its value is float32 [tokens, width]."""

    name: str
    op: str
    width: int
    inputs: tuple[Node, ...] = field(default=(), repr=False)
    weight: Weight | None = field(default=None, repr=False)
    bias: Weight | None = field(default=None, repr=False)
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def signature(self) -> tuple[Any, ...]:
        """All that a kernel's code depends on."""
        weights = [weight and (weight.type, weight.shape) for weight in (self.weight, self.bias)]
        attributes = {key: key == "keeper" or value for key, value in self.attributes.items()}
        if self.op in ("linear", "add"):  # many layers have a scale of their own
            attributes["scale"] = attributes["scale"] == 1
        return self.op, self.width, [source.width for source in self.sources], weights, attributes

    @property
    def sources(self) -> tuple[Node, ...]:
        """Its inputs, and the keys and values of a cache that it shares."""
        keeper: Node | None = self.attributes.get("keeper")
        return self.inputs + keeper.inputs[1:] if keeper else self.inputs


class Graph:
    """Nodes run in the order in which they are added, and the last gives the logits."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def _add(self, node: Node) -> Node:
        if not all(part is None or isinstance(part, Weight) for part in (node.weight, node.bias)):
            raise InputError(f"the weights of {node.name!r} must be Weights; Weight.of_floats makes one of an array")
        self.nodes.append(node)
        return node

    def input(self, name: str, values: ArrayLike) -> Node:
        """An array of shape [tokens, width], for `run_graph`."""
        table = Weight.of_floats(values)
        if len(table.shape) != 2:
            raise InputError(f"the input {name!r} must have the shape [tokens, width], not {list(table.shape)}")
        return self.embed(name, table)

    def embed(self, name: str, table: Weight, *, scale: float = 1.0) -> Node:
        return self._add(Node(name, "embed", table.shape[-1], weight=table, attributes={"scale": scale}))

    def norm(
        self, name: str, x: Node, gains: Weight | None = None, *, epsilon: float = 1e-5, head_dim: int | None = None
    ) -> Node:
        return self._add(
            Node(name, "norm", x.width, (x,), gains, attributes={"epsilon": epsilon, "head_dim": head_dim or x.width})
        )

    def linear(self, name: str, x: Node, matrix: Weight, bias: Weight | None = None, *, scale: float = 1.0) -> Node:
        return self._add(Node(name, "linear", math.prod(matrix.shape[:-1]), (x,), matrix, bias, {"scale": scale}))

    def rope(
        self, name: str, x: Node, frequencies: Weight, *, head_dim: int, split_halves: bool = False, scale: float = 1.0
    ) -> Node:
        attributes = {"head_dim": head_dim, "split_halves": split_halves, "scale": scale}
        return self._add(Node(name, "rope", x.width, (x,), frequencies, attributes=attributes))

    def attention(
        self,
        name: str,
        q: Node,
        k: Node,
        v: Node,
        sinks: Weight | None = None,
        *,
        head_dim: int,
        scale: float | None = None,
        window: int = 0,
        cap: float = 0.0,
    ) -> Node:
        attributes = {
            "head_dim": head_dim,
            "scale": head_dim**-0.5 if scale is None else scale,
            "window": window,
            "cap": cap,
        }
        return self._add(Node(name, "attention", q.width, (q, k, v), sinks, attributes=attributes))

    def shared_attention(self, name: str, q: Node, keeper: Node) -> Node:
        """Attention over the keys and values of an earlier one, with its settings."""
        return self._add(Node(name, "attention", q.width, (q,), attributes=keeper.attributes | {"keeper": keeper}))

    def glu(self, name: str, gate: Node, up: Node, *, activation: str = "silu") -> Node:
        if activation not in ACTIVATIONS:
            raise TypeError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        return self._add(Node(name, "glu", up.width, (gate, up), attributes={"activation": activation}))

    def add(self, name: str, a: Node, b: Node, *, scale: float = 1.0) -> Node:
        return self._add(Node(name, "add", a.width, (a, b), attributes={"scale": scale}))

    def scale(self, name: str, x: Node, *, scale: float = 1.0, cap: float = 0.0) -> Node:
        return self._add(Node(name, "scale", x.width, (x,), attributes={"scale": scale, "cap": cap}))

    def slice(self, name: str, x: Node, *, first: int, width: int) -> Node:
        return self._add(Node(name, "slice", width, (x,), attributes={"first": first}))

    def route(self, name: str, logits: Node, gains: Weight | None = None, *, chosen: int) -> Node:
        return self._add(Node(name, "route", 2 * chosen, (logits,), gains))

    def experts(self, name: str, x: Node, route: Node, matrices: Weight, biases: Weight | None = None) -> Node:
        return self._add(Node(name, "experts", route.width // 2 * matrices.shape[-2], (x, route), matrices, biases))

    def mix(self, name: str, rows: Node, route: Node) -> Node:
        return self._add(Node(name, "mix", rows.width // (route.width // 2), (rows, route)))

    def conv(self, name: str, x: Node, taps: Weight) -> Node:
        """`taps` is [taps, width], the oldest first."""
        return self._add(Node(name, "conv", x.width, (x,), Weight.of_floats(taps.floats().ravel())))

    def delta(
        self,
        name: str,
        qkv: Node,
        times: Node,
        rates: Node,
        decays: Weight,
        time_biases: Weight,
        *,
        head_dim: int,
        epsilon: float = 1e-6,
    ) -> Node:
        attributes = {"head_dim": head_dim, "epsilon": epsilon}
        return self._add(
            Node(name, "delta", times.width * head_dim, (qkv, times, rates), decays, time_biases, attributes)
        )

    def matching(self, globs: str | Sequence[str]) -> list[int]:
        """The numbers of the nodes whose names match any of the globs, each of which must match some."""
        names = [node.name for node in self.nodes]
        chosen: set[str] = set()
        for glob in [globs] if isinstance(globs, str) or not isinstance(globs, Iterable) else globs:
            if not (found := fnmatch.filter(names, glob) if isinstance(glob, str) else []):
                raise UnknownNameError(glob, names)
            chosen.update(found)
        return [index for index, name in enumerate(names) if name in chosen]

    def copy_in(self, nodes: Sequence[Node], table_for: Callable[[Node], Weight]) -> dict[Node, Node]:
        """Adds copies of another graph's nodes, which fuse as they do there. Any other value that they read becomes a
        look-up in the table that `table_for` gives. Returns the new node for each old one."""
        keepers = [node.attributes["keeper"] for node in nodes if "keeper" in node.attributes]
        routes = [source for node in nodes for source in node.inputs if source.op == "route"]
        copied = dict.fromkeys([*(node for node in keepers + routes if node not in nodes), *nodes])
        read = dict.fromkeys(source for node in copied for source in node.inputs if source not in copied)
        copies = {node: self.embed(node.name, table_for(node)) for node in read}
        for node in copied:
            keeper = {"keeper": copies[node.attributes["keeper"]]} if "keeper" in node.attributes else {}
            inputs = tuple(copies[source] for source in node.inputs)
            copies[node] = self._add(replace(node, inputs=inputs, attributes=node.attributes | keeper))
        return copies

    def cache_bytes(self, tokens: int, first: int = 0) -> float:
        """About what a sequence of that length keeps for the nodes from `first` on."""
        nodes = self.nodes[first:]
        state = sum(
            4 * node.width * node.attributes.get("head_dim", 4) for node in nodes if node.op in ("conv", "delta")
        )
        return state + sum(
            4.25 * tokens * x.width for node in nodes if node.op == "attention" for x in node.inputs[1:2]
        )

    def layer_starts(self) -> list[int]:
        """The number of each layer's first node, and then of the first node after the layers."""
        names = [node.name for node in self.nodes]
        ends = [index + 1 for index, name in enumerate(names) if name.startswith("blk.") and name.endswith(".out")]
        is_model = bool(ends) and names[0] == "token_embd" and names[-1] == "logits"
        return [next(index for index, name in enumerate(names) if name.startswith("blk.")), *ends] if is_model else [0]

    @property
    def vocabulary(self) -> int:
        return min(node.weight.shape[0] for node in self.nodes if node.op == "embed" and node.weight)

    def for_engine(
        self, elsewhere: Container[Node] = ()
    ) -> tuple[tuple[dict[str, Any], ...], tuple[tuple[str, Bytes, int], ...]]:
        """The nodes and the distinct tensors, referring to each other by index. A second device runs those
        `elsewhere`."""
        places = {node: index for index, node in enumerate(self.nodes)}
        tensors: dict[tuple[Weight, bool], int] = {}
        nodes = []
        for node in self.nodes:
            fields = {"name": node.name, "op": node.op, "width": node.width, **node.attributes}
            for key, value in fields.items():
                if isinstance(value, int) and abs(value) >= 2**31:
                    raise ModelError(f"node {node.name!r:.70} ({node.op}): its {key} is too large")
            fields["part"] = int(node in elsewhere)
            fields["inputs"] = tuple(places[source] for source in node.inputs)
            if "keeper" in fields:
                fields["keeper"] = places[fields["keeper"]]
            if "activation" in fields:
                fields["activation"] = ACTIVATIONS.index(fields["activation"])
            if node.weight:
                fields["weight"] = tensors.setdefault((node.weight, node.op == "experts"), len(tensors))
            if node.bias:
                fields["bias"] = tensors.setdefault((Weight.of_floats(node.bias.floats().ravel()), False), len(tensors))
            nodes.append(fields)
        return tuple(nodes), tuple(_describe(*key) for key in tensors)

    def table(self, devices: Sequence[str]) -> Records:
        """A structured array with a row for each node. `inputs` is a tuple of names; `shape` leaves out the tokens."""
        columns = [
            ("name", "U64"),
            ("op", "U16"),
            ("inputs", "O"),
            ("shape", "O"),
            ("weight_type", "U8"),
            ("device", "U16"),
        ]
        rows = [
            (
                node.name,
                node.op,
                tuple(x.name for x in node.inputs),
                (node.width,),
                node.weight.type if node.weight else "",
                device,
            )
            for node, device in zip(self.nodes, devices, strict=True)
        ]
        return np.array(rows, columns).view(Records)


def _describe(weight: Weight, of_experts: bool) -> tuple[str, Bytes, int]:
    blocks = weight.blocks.reshape((1,) * (3 - weight.blocks.ndim) + weight.blocks.shape)
    return weight_type(weight.type).name, blocks, len(blocks) if of_experts else 1
