"""Runs the engine's steps on compiled graphs, and keeps the sequences' caches."""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arrays import Floats, Ids
from ..device_cache import Entry
from ..errors import DeviceError
from ..graph import Graph, Node
from ..hardware import Device
from ..turn import NEEDED, RUNS, SHOWN, Turn
from ..weights import TYPES, dequantize
from .compiling import Compiled, Piece, compiled
from .library import open_library
from .lowering import OPS, Port, pairs_of
from .ranges import LARGEST_HELD, Range, find_ranges, power_of_two

CHUNK_ROWS = 128
PIECE_BYTES = 1 << 30  # of weights in one context, which can hold about twice that
FIRST_CAPACITY, GROWTH = 512, 4  # cached positions that a graph takes
MASKED = -30000
COPIES = 3  # of the weights that stay loaded: in the graphs for a chunk, for a token, and for a trace


def left_to_the_cpu(graph: Graph) -> dict[Node, str]:
    """From the first layer that has an op which QNN lacks, up to the norm after which values have a bound again."""
    lacking = [number for number, node in enumerate(graph.nodes) if node.op not in OPS]
    unbounded, end = {graph.nodes[number] for number in lacking}, max(lacking, default=-1) + 1
    for number, node in enumerate(graph.nodes):
        if unbounded.intersection(node.sources):
            end = max(end, number + 1)
            unbounded.update([node] if node.op != "norm" else [])
    start = max(first for first in [0, *graph.layer_starts()] if first <= min(lacking, default=0))
    reason = f"the QNN back end has no op for {', '.join(sorted({graph.nodes[number].op for number in lacking}))}"
    moved = dict.fromkeys(graph.nodes[start:end], reason)
    if moved and all(node in moved or node.op == "embed" for node in graph.nodes):
        raise DeviceError(f"nothing would run on QNN: {reason}")
    return moved


@dataclass
class _Cache:
    """One sequence's."""

    arrays: dict[Port, Any] = field(default_factory=dict)
    spoiled_from: float = math.inf
    """The first position with a value that is not finite. The NPU never sees one, because it might not pass it on."""


class QnnDriver:
    def __init__(self, graph: Graph, device: Device, on_cpu: Collection[Node]) -> None:
        self._nodes, self._device, self._library = graph.nodes, device, open_library(device.name)
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        self._takes_blocks = self._library.takes_blocks and not device.avoided
        self._cuts = self._cut(graph)
        self._model = _fingerprint(graph, self._takes_blocks) if graph.layer_starts()[1:] else None
        entry = self._entry("ranges")
        saved = entry and entry.read()
        ranges = json.loads(saved) if saved else find_ranges(graph, on_cpu)
        if entry and not saved:
            entry.write(json.dumps(ranges).encode())
        self._ranges = {node: Range(*fields) for node, fields in zip(graph.nodes, ranges, strict=True)}
        self._caches: dict[int, _Cache] = {}
        self._plans: dict[Any, list[Piece]] = {}
        self._loaded: dict[Piece, Compiled] = {}
        self.weight_bytes = sum(self._bytes_of(node) for node in graph.nodes if node not in on_cpu)

    def forget(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def close(self) -> None:
        self._caches.clear()
        self._loaded.clear()

    def _entry(self, name: str) -> Entry | None:
        return Entry(self._device, f"{self._model}.{name}") if self._model else None

    def _bytes_of(self, node: Node) -> float:
        if node.op != "linear" or not node.weight:
            return 0
        type = TYPES[node.weight.type]
        bits = 16 if type.block_weights == 1 or not self._takes_blocks else 5.5 if type.repacked_bits <= 5 else 9.5
        return math.prod(node.weight.shape) * bits / 8

    def _cut(self, graph: Graph) -> list[int]:
        """Where contexts start: at a layer that would make one too large, and after the layers."""
        starts, cuts = graph.layer_starts(), [0]
        for start, end in itertools.pairwise(starts):
            if sum(map(self._bytes_of, graph.nodes[cuts[-1] : end])) > PIECE_BYTES and start > cuts[-1]:
                cuts.append(start)
        return [*cuts, *starts[1:][-1:], len(graph.nodes)]

    def _plan(self, wanted: Collection[int], given: Collection[int], keeps: Collection[int]) -> list[Piece]:
        """The pieces that compute the wanted nodes from the given ones and the embeddings, and fill those caches."""
        reached = {*wanted, *keeps}
        for number in reversed(range(len(self._nodes))):
            if number in reached and number not in given:
                reached.update(self._numbers[source] for source in self._nodes[number].inputs)
        computed = [number for number in sorted(reached) if number not in given and self._nodes[number].op != "embed"]
        pieces = []
        for start, end in itertools.pairwise(self._cuts):
            own = tuple(number for number in computed if start <= number < end)
            later = {self._numbers[x] for number in computed if number >= end for x in self._nodes[number].inputs}
            last = own[-1:] if keeps else ()  # QNN takes no op that leads to no output
            pieces.append(Piece(own, tuple(n for n in own if n in wanted or n in later or n in last), bool(keeps)))
        return [piece for piece in pieces if piece.nodes]

    def take(self, turn: Turn) -> dict[int, Floats]:
        """What is only shown comes from graphs of its own, so that looking changes nothing."""
        needed, shown, runs = (
            [n for n, flags in enumerate(turn.flags) if flags & flag] for flag in (NEEDED, SHOWN, RUNS)
        )
        keeps = [number for number in runs if self._nodes[number].op == "attention"]
        results: dict[int, Floats] = {}
        for wanted, kept in [(needed, keeps), ([number for number in shown if number not in needed], [])]:
            key = tuple(wanted), tuple(turn.given), tuple(kept)
            if key not in self._plans:
                self._plans[key] = self._plan(set(wanted), turn.given, kept)
            values = dict(turn.given)
            for piece in self._plans[key]:
                self._run_piece(piece, turn, values)
            results |= {number: self._value(number, turn, values) for number in wanted}
        return results

    def _value(self, number: int, turn: Turn, values: dict[int, Floats]) -> Floats:
        """Embeddings are looked up here, since a table on the NPU would only take its memory."""
        node = self._nodes[number]
        if number not in values and node.weight:
            rows = node.weight.blocks.reshape(-1, node.weight.blocks.shape[-1])[turn.rows[:, 0]]
            values[number] = dequantize(rows, node.weight.type) * np.float32(node.attributes["scale"])
        return values[number]

    def _chunks(self, turn: Turn, has_history: bool) -> Iterator[Ids]:
        everything = np.arange(len(turn.rows), dtype=np.int32)
        for rows in [everything[run] for run in turn.runs] if has_history else [turn.kept]:
            yield from (rows[first : first + CHUNK_ROWS] for first in range(0, len(rows), CHUNK_ROWS))

    def _graph_for(self, piece: Piece) -> Compiled:
        if piece not in self._loaded:
            sizes = {one: sum(self._bytes_of(self._nodes[n]) for n in one.nodes) for one in [*self._loaded, piece]}
            while sum(sizes.values()) > COPIES * self.weight_bytes and self._loaded:
                stalest = next(iter(self._loaded))
                del self._loaded[stalest], sizes[stalest]
            entry = self._entry(piece.key)
            self._loaded[piece] = compiled(self._library, piece, self._ranges, self._takes_blocks, entry)
        self._loaded[piece] = self._loaded.pop(piece)
        return self._loaded[piece]

    def _run_piece(self, piece: Piece, turn: Turn, values: dict[int, Floats]) -> None:
        attends = any(self._nodes[number].op == "attention" for number in piece.nodes)
        values |= {
            number: np.zeros((len(turn.rows), self._nodes[number].width), np.float32) for number in piece.results
        }
        for rows in self._chunks(turn, has_history=not self._model or piece.nodes[0] < self._cuts[-2]):
            positions = turn.rows[rows, 1]
            cache = self._caches.setdefault(int(turn.rows[rows[0], 2]), _Cache()) if attends else _Cache()
            if piece.keeps and cache.spoiled_from >= positions[0] and piece.nodes[0] < self._cuts[1]:
                cache.spoiled_from = math.inf
            capacity = FIRST_CAPACITY * attends
            while attends and capacity <= positions[-1]:
                capacity *= GROWTH
            height = 1 if len(rows) == 1 else CHUNK_ROWS
            graph = self._graph_for(replace(piece, rows=height, capacity=capacity))
            sound = np.ones(len(rows), bool)
            inputs = [
                self._held(port.node, self._value(port.node, turn, values)[rows], height, sound)
                if port.kind == "value"
                else self._history(port, tensor.shape, positions, cache)
                for port, tensor in graph.inputs.items()
            ]
            outputs = graph.run(inputs)
            for port, array in outputs.items():
                if port.kind != "value":
                    sound &= np.isfinite(fresh := array[:, : len(rows)]).all(axis=(0, 2))
                    cache.arrays[Port(port.kind.removeprefix("new "), port.node)][:, positions] = np.nan_to_num(fresh)
            if attends:
                cache.spoiled_from = min([cache.spoiled_from, *positions[~sound]])
                sound = positions < cache.spoiled_from
            for number in piece.results:
                value = outputs[Port("value", number)][: len(rows)].astype(np.float32)
                values[number][rows] = value * np.where(sound, self._ranges[self._nodes[number]].unit, np.nan)[:, None]

    def _held(self, number: int, value: Floats, rows: int, sound: Any) -> Any:
        """As the NPU takes it. Clears `sound` for the rows that aren't finite."""
        node, finite = self._nodes[number], np.isfinite(value).all(axis=1)
        sound &= finite
        held = np.zeros((rows, node.width))
        held[: len(value)][finite] = value[finite] / np.float64(self._ranges[node].unit)
        if np.abs(held).max() > 1.99 * LARGEST_HELD or np.linalg.norm(held, axis=1).max() > 1.99 * LARGEST_HELD:
            raise DeviceError(
                f"{node.name} is larger than the model itself can make it, and so too large for QNN's fp16"
            )
        return held

    def _history(self, port: Port, shape: tuple[int, ...], positions: Ids, cache: _Cache) -> Any:
        node, start = self._nodes[port.node], int(positions[0])
        if port.kind in ("cosines", "sines"):
            return _rotations(node, port.kind, start, shape[0])
        if port.kind == "mask":
            return _mask(node.attributes["window"], start, *shape)
        if port.kind.startswith("new "):
            stored = cache.arrays[Port(port.kind.removeprefix("new "), port.node)][:, positions]
            return np.pad(stored, [(0, 0), (0, shape[1] - len(positions)), (0, 0)])
        array = cache.arrays.get(port, np.zeros((shape[0], 0, shape[2]), self._library.floats))
        if array.shape[1] < shape[1]:
            array = cache.arrays[port] = np.pad(array, [(0, 0), (0, shape[1] - array.shape[1]), (0, 0)])
        return array[:, : shape[1]]


def _rotations(rope: Node, kind: str, start: int, rows: int) -> Any:
    assert rope.weight is not None
    scale, angles = (
        rope.attributes["scale"],
        np.arange(start, start + rows)[:, None] * rope.weight.floats().astype(np.float64),
    )
    table = np.full((rows, rope.attributes["head_dim"]), float(kind == "cosines"))
    for columns in pairs_of(rope):
        table[:, columns] = (np.cos if kind == "cosines" else np.sin)(angles) * scale
    return table / power_of_two(max(abs(scale), 1) * 0.999)


@functools.lru_cache(4)
def _mask(window: int, start: int, rows: int, columns: int) -> Any:
    """Over the cached positions, and then the new ones."""
    own, cached = np.arange(start, start + rows), np.arange(columns - rows)
    ages = own[:, None] - np.concatenate([np.where(cached < start, cached, start + rows), own])
    return np.where((ages >= 0) & (ages < (window or math.inf)), 0, MASKED).astype(np.float16)


def _fingerprint(graph: Graph, takes_blocks: bool) -> str:
    nodes, tensors = graph.for_engine()
    digest = hashlib.sha256(repr([nodes, takes_blocks]).encode())
    for type, runs, _ in tensors:
        digest.update(f"{type} {runs.shape}".encode())
        for run in runs:
            digest.update(run.data)
    return digest.hexdigest()[:24]
