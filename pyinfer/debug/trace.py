"""The values that a run computed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .. import _engine, reference
from ..arrays import Floats, Ids
from ..display import Shown, Table
from ..errors import InputError, UnknownNameError
from ..graph import Node
from ..host import free_memory
from ..runtime import Runtime, Watch
from . import plots, saved
from .statistics import Statistics, Tally

type Names = str | Sequence[str]
PROBABILITIES = "_probs"


@dataclass(frozen=True)
class Origin:
    """What computed some values."""

    device: str
    description: str = ""
    """Of the hardware, its driver and the kernels."""
    weight_types: Mapping[str, str] = field(default_factory=dict)
    rounding: float = 0.0
    """The relative error of storing a value, if it is coarser than float32's."""

    @classmethod
    def of(cls, runtime: Runtime) -> Origin:
        device = runtime.device
        description = ", ".join(part for part in (device.description, device.driver, f"{runtime.tier} in use") if part)
        types = {node.name: node.weight.type for node in runtime.graph.nodes if node.weight}
        return cls(device.name, description, types, device.rounding)

    @classmethod
    def read(cls, facts: Any) -> Origin:
        types = {str(name): str(type) for name, type in facts["weight_types"].items()}
        return cls(str(facts["device"]), str(facts["description"]), types, float(facts["rounding"]))


class Trace(Shown, Mapping[str, Floats]):
    """From node name to float32 [tokens, width], in running order."""

    def __init__(
        self, values: dict[str, Floats], tokens: Ids, positions: Ids, origin: Origin, steps: Sequence[int] = ()
    ) -> None:
        self._values = values
        self.tokens = tokens
        self.positions = positions
        self.origin = origin
        self.device = origin.device
        self.steps = list(steps)
        """The sizes in which the tokens were fed, if not all at once."""

    def __getitem__(self, name: str) -> Floats:
        if name not in self._values:
            raise UnknownNameError(name, self._values)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<pyinfer.Trace of {len(self)} nodes over {len(self.tokens)} tokens on {self.device}>"

    def table(self) -> Table:
        return self.statistics().table(f"{len(self)} nodes over {len(self.tokens)} tokens on {self.device}")

    def statistics(self) -> Statistics:
        tally = Tally()
        for name, value in self.items():
            tally.add(name, self.positions, value.reshape(len(value), -1))
        return tally.result()

    def routing(self, name: str) -> tuple[Ids, Floats]:
        """The experts that a `ffn_route` node chose for each token, best first, and their weights."""
        if not name.endswith("route"):
            raise UnknownNameError(name, [known for known in self if known.endswith("route")], "route")
        experts, weights = np.hsplit(self[name], 2)
        return experts.astype(np.int32), weights

    def plot_attention(self, name: str, labels: Sequence[str] | None = None) -> Any:
        """Each head of an attention node such as "blk.3.attn", from a trace that was taken with `attention=True`."""
        name = name.removesuffix(PROBABILITIES)
        if name + PROBABILITIES not in self:
            raise InputError(f"this trace has no probabilities for {name!r}; trace that node with attention=True")
        return plots.attention(name, self[name + PROBABILITIES], labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays: saved.Arrays = {f"node {name}": value for name, value in self.items()}
        facts = {"nodes": list(self), "origin": asdict(self.origin), "steps": self.steps}
        saved.save(path, "trace", arrays | {"tokens": self.tokens, "positions": self.positions}, facts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        with saved.reading(path, "trace") as (arrays, facts):
            tokens, positions = (arrays[name].astype(np.int32, casting="no") for name in ("tokens", "positions"))
            values = {str(name): arrays[f"node {name}"] for name in facts["nodes"]}
            fit = all(
                x.dtype == np.float32 and x.ndim > 1 and x.size and len(x) == len(tokens) for x in values.values()
            )
            steps = [int(size) for size in facts["steps"]]
            if (
                not fit
                or tokens.ndim != 1
                or positions.shape != tokens.shape
                or not all(0 < s <= len(tokens) for s in steps)
            ):
                raise InputError("its arrays don't fit its tokens")
            return cls(values, tokens, positions, Origin.read(facts["origin"]), steps)


def take_trace(
    runtime: Runtime,
    tokens: Ids,
    names: Names = "*",
    *,
    attention: bool = False,
    steps: Sequence[int] = (),
    sequence: _engine.Sequence | None = None,
    guarded: bool = False,
) -> Trace:
    nodes = runtime.graph.nodes
    chosen = [nodes[index] for index in runtime.graph.matching(names)]
    attending = [node for node in chosen if attention and node.op == "attention"]
    if attention and not attending:
        raise InputError(f"attention=True needs a node such as blk.0.attn among the names, and {names!r} has none")
    size = 4 * len(tokens) ** 2 * sum(node.width // node.attributes["head_dim"] for node in attending)
    if size and size > free_memory():
        raise InputError(f"these attention probabilities need {size / 1e9:,.1f} GB; ask for fewer layers or tokens")
    needed = {*chosen, *(source for node in attending for source in node.sources[:2])}
    indices = [index for index, node in enumerate(nodes) if node in needed]
    start = sequence.length if sequence else 0
    arrays = runtime.evaluate(tokens, indices, steps, sequence, guarded=guarded)
    computed = {nodes[index]: array for index, array in zip(indices, arrays, strict=True)}
    values = {}
    for node in chosen:
        if node in attending:
            values[node.name + PROBABILITIES] = _probabilities(node, *(computed[x] for x in node.sources[:2]))
        values[node.name] = computed[node]
    return Trace(values, tokens, np.arange(start, start + len(tokens), dtype=np.int32), Origin.of(runtime), steps)


def _probabilities(node: Node, queries: Floats, keys: Floats) -> Floats:
    """The kernels never hold them whole, so they are worked out from the queries and keys that the kernels had."""
    head_dim = node.attributes["head_dim"]
    heads = keys.reshape(len(keys), -1, head_dim).swapaxes(0, 1).astype(np.float64)
    result = np.zeros((len(keys), node.width // head_dim, len(keys)), np.float32)
    with np.errstate(all="ignore"):
        for position, query in enumerate(queries.astype(np.float64)):
            seen, weights = reference.attention_weights(node, query, heads, position)
            result[position, :, seen] = weights.reshape(result.shape[1], -1)
    return result


def traces_of_steps(runtime: Runtime, names: Names) -> tuple[Watch, list[Trace]]:
    """A watch, and the list that it adds each step's trace to."""
    chosen, origin, traces = runtime.graph.matching(names), Origin.of(runtime), []

    def collect(rows: Ids, values: list[Floats]) -> None:
        named = {runtime.graph.nodes[index].name: value for index, value in zip(chosen, values, strict=True)}
        traces.append(Trace(named, rows[:, 0].copy(), rows[:, 1].copy(), origin))

    size = 4 * Watch.rows * sum(runtime.graph.nodes[index].width for index in chosen)
    if size > free_memory():
        raise InputError(f"watching these nodes needs {size / 1e9:,.1f} GB; ask for fewer")
    return Watch(chosen, collect), traces
