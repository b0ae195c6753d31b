"""Which nodes run on which device, and why."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .display import Shown, Table
from .errors import DeviceError
from .graph import MATRIX_OPS, Graph, Node
from .hardware import Device
from .runtime import MAX_ROWS, Runtime
from .weights import TYPES

USABLE_MEMORY = 0.95  # the driver needs some too
SCRATCH_BYTES = 40  # for each row of a step and column of the widest value


class Group(NamedTuple):
    device: str
    nodes: int
    reason: str


@dataclass(frozen=True)
class Placement(Shown):
    """Where a model runs."""

    device: str
    kernels: str
    offloaded: float
    """The share of the matrix work on that device."""
    reason: str
    groups: tuple[Group, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, runtime: Runtime, reason: str, on_cpu: Mapping[Node, str]) -> Placement:
        nodes, device = runtime.graph.nodes, runtime.device
        counts = Counter((runtime.device_of(node), on_cpu.get(node, reason)) for node in nodes)
        groups = tuple(Group(name, count, why) for (name, why), count in counts.items())
        kernels = runtime.tier + (f", without {', '.join(device.avoided)}" if device.avoided else "")
        if size := runtime.converted_bytes:
            kernels += f", with {size / 1e6:,.1f} MB of weights in each of two graphs"
        return cls(device.name, kernels, 1 - _matrix_work(on_cpu) / max(_matrix_work(nodes), 1), reason, groups)

    def table(self) -> Table:
        title = f"{self.offloaded:.0%} of the matrix work runs on {self.device}. Kernels: {self.kernels}."
        return Table(Group._fields, self.groups, title)


def _matrix_work(nodes: Iterable[Node]) -> int:
    return sum(node.width * node.weight.shape[-1] for node in nodes if node.weight and node.op in MATRIX_OPS)


def _bytes_needed(graph: Graph, first: int, tokens: int) -> float:
    """For the nodes from `first` on, with a cache of that many tokens."""
    nodes = graph.nodes[first:]
    held = [node for node in nodes if node.op != "embed"]  # a table that is only looked up in stays on the host
    weights = {weight for node in held for weight in (node.weight, node.bias) if weight}
    size = sum(math.prod(weight.shape) * TYPES[weight.type].repacked_bits / 8 for weight in weights)
    size += graph.cache_bytes(tokens, first)
    return size + SCRATCH_BYTES * MAX_ROWS * max(node.width for node in graph.nodes[: graph.layer_starts()[-1] or None])


def split(graph: Graph, device: Device, layers: int | None, tokens: int) -> dict[Node, str]:
    """The nodes that a GPU leaves to the CPU, with the reason. It keeps the output matrix and the last `layers`, or as
    many as fit beside a cache of `tokens`."""
    starts = graph.layer_starts()
    total = len(starts) - 1
    if layers is None:
        free = device.free_memory()
        fitting = (first for first in [0, *starts] if _bytes_needed(graph, first, tokens) <= USABLE_MEMORY * free)
        cut = next(fitting, None)
        needed = _bytes_needed(graph, 0, tokens)
        reason = f"the model needs {needed / 1e6:,.0f} MB, and {device.name} has {free / 1e6:,.0f} MB free"
        if cut is None:
            raise DeviceError(f"out of device memory: {reason}")
    else:
        cut, reason = starts[total - layers] if layers < total else 0, f"gpu_layers is {layers}"
    moved = dict.fromkeys(graph.nodes[:cut], reason)
    return moved | {node: reason for node in graph.nodes if node.attributes.get("keeper") in moved}
