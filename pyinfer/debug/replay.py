"""A small graph with its inputs, to be checked on any device; and one that is cut out of a model for a bug report."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from .. import hardware, host
from ..arrays import Ids
from ..errors import InputError
from ..graph import Graph, Node
from ..runtime import MAX_ROWS, Kernel, Runtime
from ..weights import Weight
from . import saved
from .comparing import compare_runtimes
from .report import Report
from .trace import Origin, Trace

MOST_NODES = 64


@dataclass(frozen=True)
class Replay:
    graph: Graph
    tokens: Ids
    """They choose the rows of the graph's inputs."""
    steps: Sequence[int] = ()
    origin: Origin = field(default_factory=lambda: Origin("cpu"))
    """Where it failed."""

    def __repr__(self) -> str:
        return (
            f"<pyinfer.Replay of {self.graph.nodes[-1].name} over {len(self.tokens)} tokens, from {self.origin.device}>"
        )

    def run(self, device: str = "auto") -> Report:
        """Compares the device with `reference`. A write outside an output raises a DeviceError."""

        def on(name: str) -> Any:
            return closing(Runtime(self.graph, hardware.candidates(name)[0], None, len(self.tokens)))

        with on(device) as suspect, on("reference") as judge:
            return compare_runtimes(suspect, judge, self.tokens, self.steps, guarded=True)

    @classmethod
    def cut_down(cls, runtime: Runtime, kernel: Kernel, trace: Trace) -> Replay:
        """Drops tokens from the end, then blanks rows of the inputs and weights. The shapes stay, because they choose
        the kernel, and blank rows take no room in a file."""
        graph = Graph()
        graph.copy_in(kernel.members, lambda source: Weight.of_floats(trace[source.name]))
        tokens = trace.tokens if kernel.members[0].op == "embed" else np.arange(len(trace.tokens), dtype=np.int32)
        best = cls(graph, tokens, trace.steps, replace(trace.origin, weight_types={}))

        def fails(candidate: Replay) -> bool:
            nonlocal best
            failed = not candidate.run(runtime.device.name).ok
            best = candidate if failed else best
            return failed

        if not fails(best):
            raise InputError(
                f"by itself, the kernel {kernel.name} agrees with reference on {runtime.device.name}: "
                "the sides differ in its weights or settings, or the fault is on the other side"
            )
        low = 0
        while low + 1 < len(best.tokens):
            middle = (low + len(best.tokens)) // 2
            low = low if fails(replace(best, tokens=tokens[:middle])) else middle
        for index, node in enumerate(graph.nodes):
            if node.weight and node.weight.blocks.ndim > 1:
                _narrow(math.prod(node.weight.shape[:-1]), lambda rows, n=index: fails(best._with_rows(n, rows)))  # type: ignore[misc]
        return best

    def _with_rows(self, index: int, rows: slice) -> Replay:
        """With all the other rows of a node's weight blank."""
        target = self.graph.nodes[index]
        assert target.weight is not None
        blocks = np.zeros(target.weight.blocks.shape, np.uint8)
        kept = np.unravel_index(np.arange(rows.start, rows.stop), blocks.shape[:-1])
        blocks[kept] = target.weight.blocks[kept]
        described = _describe(self.graph)
        described[index]["weight"] = Weight(target.weight.type, blocks)
        return replace(self, graph=_build(described))

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays: saved.Arrays = {"tokens": self.tokens}
        nodes = _describe(self.graph)
        for index, node in enumerate(nodes):
            for part in ("weight", "bias"):
                if weight := node[part]:
                    rows = weight.blocks.reshape(-1, weight.blocks.shape[-1])
                    kept = np.flatnonzero(rows.any(axis=1))
                    arrays |= {f"{index} {part} rows": kept, f"{index} {part}": rows[kept]}
                    node[part] = {"type": weight.type, "shape": weight.blocks.shape}
        saved.save(path, "replay", arrays, {"nodes": nodes, "steps": list(self.steps), "origin": asdict(self.origin)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Replay:
        with saved.reading(path, "replay") as (arrays, facts):
            nodes, tokens = facts["nodes"], arrays["tokens"].astype(np.int32, casting="no").ravel()
            parts = [
                (index, node, part) for index, node in enumerate(nodes) for part in ("weight", "bias") if node[part]
            ]
            size = sum(abs(math.prod(map(int, node[part]["shape"]))) for _, node, part in parts)
            size += 16 * max(len(tokens), MAX_ROWS) * sum(abs(int(node["width"])) for node in nodes)
            if len(nodes) > MOST_NODES or 3 * size > host.free_memory():
                raise InputError(f"it has {len(nodes)} nodes and needs {3 * size / 1e9:,.1f} GB, which is too much")
            for index, node, part in parts:
                blocks = np.zeros(node[part]["shape"], np.uint8)
                blocks.reshape(-1, blocks.shape[-1])[arrays[f"{index} {part} rows"]] = arrays[f"{index} {part}"]
                node[part] = Weight(node[part]["type"], blocks)
            replay = cls(
                _build(nodes), tokens, [max(int(size), 0) for size in facts["steps"]], Origin.read(facts["origin"])
            )
            with closing(Runtime(replay.graph, hardware.candidates("reference")[0], 1, len(tokens))) as checked:
                checked.open(tokens)
            return replay


def _narrow(count: int, fails: Callable[[slice], bool]) -> None:
    """Halves a range of rows for as long as some half of it fails."""
    if fails(slice(0, 0)):
        return
    first = 0
    while count > 1:
        half = (count + 1) // 2
        starts = dict.fromkeys([first, first + count - half, first + (count - half) // 2])
        start = next((start for start in starts if fails(slice(start, start + half))), None)
        if start is None:
            return
        first, count = start, half


def _describe(graph: Graph) -> list[dict[str, Any]]:
    """Each node's fields, with numbers in place of other nodes."""
    described = []
    for node in graph.nodes:
        attributes = {key: graph.nodes.index(x) if isinstance(x, Node) else x for key, x in node.attributes.items()}
        described.append(vars(node) | {"inputs": list(map(graph.nodes.index, node.inputs)), "attributes": attributes})
    return described


def _build(described: Sequence[dict[str, Any]]) -> Graph:
    graph = Graph()
    for fields in described:
        attributes = {key: graph.nodes[x] if key == "keeper" else x for key, x in fields["attributes"].items()}
        inputs = tuple(graph.nodes[index] for index in fields["inputs"])
        graph.nodes.append(replace(Node(**fields), inputs=inputs, attributes=attributes))
    return graph
