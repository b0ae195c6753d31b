"""A graph on a device: the one door to the C engine. It makes callers take turns, and explains non-finite results."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from . import _engine, device_cache
from .arrays import Floats, Ids
from .errors import InputError, NumericalError
from .graph import Graph, Node
from .hardware import VULKAN_TIERS, Device, candidates
from .host import default_threads, free_memory
from .progress import progress
from .reference import Interpreter
from .turn import Driver, take_turn

MAX_ROWS, MAX_KEPT_ROWS = 512, 64  # as in csrc/engine.h
WATCHED, PATCHED = 1, 2  # as in csrc/plan.h
SMALL_BYTES = 1 << 26  # not worth asking how much memory is free

type Patch = Callable[[Floats, Ids], Any]
"""From a node's value, and each row's token, position and sequence, to the value that takes its place."""
type Collect = Callable[[Ids, list[Floats]], None]

_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


@dataclass(frozen=True)
class Kernel:
    """Nodes that run as one. It is named after its main node."""

    name: str
    members: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @property
    def signature(self) -> str:
        """Equal for kernels that differ only in the values of their weights."""
        return repr([node.signature for node in self.members])


@dataclass(frozen=True)
class Watch:
    nodes: Sequence[int] = ()
    """Ascending. After each step, `collect` gets their values in the rows whose logits were wanted."""
    collect: Collect = lambda rows, values: None
    patches: Mapping[int, Sequence[Patch]] = field(default_factory=dict)
    rows: int = MAX_ROWS
    kept_rows: int = MAX_KEPT_ROWS
    guarded: bool = False


class Runtime:
    def __init__(
        self, graph: Graph, device: Device, threads: int | None, context: int, on_cpu: Collection[Node] = ()
    ) -> None:
        self.graph = graph
        self.device = device
        self.threads = threads or default_threads()
        self.context = context
        self.on_cpu = on_cpu
        """The nodes that the device leaves to the CPU."""
        self.tier = device.tier()
        self.lock = threading.RLock()
        """Whoever calls a sequence's own methods holds this."""
        self._watch: Watch | None = None
        self._seconds: Any = None
        self._interpreter = Interpreter(graph)
        self._driver: Driver = self._interpreter
        self.converted_bytes = 0.0
        if device.backend == "qnn":
            from .qnn.driver import QnnDriver, left_to_the_cpu

            on_cpu = self.on_cpu = on_cpu or left_to_the_cpu(graph)
            self._driver = driver = QnnDriver(graph, device, on_cpu)
            self.converted_bytes = driver.weight_bytes
        devices = tuple(map(self._describe, [device, *(candidates("cpu") if on_cpu else [])]))
        with progress("Loading") as report:
            engine = self._engine = _engine.Engine(*graph.for_engine(on_cpu), devices, context, report)
        self._stages = engine.stages()
        self._save = partial(_save_pipelines, device_cache.Entry(device, "pipelines"), engine)
        self._save_at_the_end = weakref.finalize(self, self._save)
        _runtimes.add(self)

    def _describe(self, device: Device) -> Any:
        if device.backend == "vulkan":
            avoided = sum(1 << device.fast_kernels.index(name) for name in device.avoided)
            pipelines = device_cache.Entry(device, "pipelines").read()
            return "vulkan", device.index, VULKAN_TIERS.index(self.tier), avoided, self.threads, pipelines
        return (
            ("cpu", device.tier(), self.threads)
            if device.backend == "cpu"
            else ("interpreter", partial(take_turn, self._driver))
        )

    def compile_ahead(self) -> None:
        """So that no later step stalls while a GPU's driver compiles a kernel for its size."""
        with self.lock, progress("Compiling") as report:
            self._engine.compile_ahead(report)
            self._save()

    def close(self) -> None:
        with self.lock:
            self._save_at_the_end()
            self._engine.close()
            self._driver.close()

    @cached_property
    def kernels(self) -> list[Kernel]:
        nodes = self.graph.nodes
        numbers = {node: index for index, node in enumerate(nodes)}
        stored = {nodes[index] for _, *outputs in self._stages for index in outputs if index >= 0}

        def inside(node: Node) -> set[Node]:
            return {node}.union(*(inside(source) for source in node.inputs if source not in stored))

        kernels = []
        for leader, *indices in self._stages:
            if outputs := tuple(nodes[index] for index in indices if index >= 0):
                members = sorted(set().union(*map(inside, outputs)), key=numbers.__getitem__)
                kernels.append(Kernel(nodes[leader].name, tuple(members), outputs))
        return kernels

    def device_of(self, node: Node) -> str:
        return "cpu" if node in self.on_cpu else self.device.name

    # Sequences

    def open(self, tokens: Ids | None = None) -> _engine.Sequence:
        """A new sequence, with `tokens` waiting in it."""
        with self.lock:
            sequence = self._engine.sequence()
            if tokens is not None:
                sequence.enqueue(tokens)
            return sequence

    def forget(self, sequence_id: int) -> None:
        """Frees what Python holds for a sequence that is done with. The engine frees its own part unasked."""
        self._driver.forget(sequence_id)

    def release(self, sequence: _engine.Sequence) -> None:
        """Empties a sequence now, without waiting for the last reference to it to go."""
        self.forget(sequence.id)
        with self.lock:
            sequence.truncate(0)

    @contextmanager
    def _extending(self, sequence: _engine.Sequence | None) -> Iterator[_engine.Sequence]:
        """A call that fails leaves the sequence as it was. Without one, it gets a fresh one for the while."""
        with self.lock:
            used = sequence or self.open()
            length = used.length
            try:
                yield used
            except BaseException:
                if used.length != length:
                    used.truncate(length)
                raise
            finally:
                if sequence is None:
                    self.release(used)

    def feed(self, sequence: _engine.Sequence, tokens: Ids) -> Floats:
        """The last token's logits."""
        with self._extending(sequence):
            sequence.enqueue(tokens)
            try:
                return sequence.feed()
            except NumericalError:
                raise self.explain(sequence.tokens(0), last_step=len(tokens)) from None

    def generate(self, sequences: Sequence[_engine.Sequence], eos: Ids, seconds: float) -> None:
        """Runs the sequences for a while."""
        with self.lock:
            self._engine.generate(tuple(sequences), eos, seconds)

    @property
    def is_watched(self) -> bool:
        return self._watch is not None

    # Looking inside

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Other threads wait meanwhile. Inside another watch, that one's patches apply first, and it collects nothing
        unless this one doesn't."""
        with self.lock:
            outer = self._watch
            if outer:
                patched = {*outer.patches, *watch.patches}
                patches = {n: [*outer.patches.get(n, ()), *watch.patches.get(n, ())] for n in patched}
                watch = replace(watch if watch.nodes else outer, patches=patches)
            try:
                self._set_watch(watch)
                yield
            finally:
                self._set_watch(outer)

    def _set_watch(self, watch: Watch | None) -> None:
        self._watch, self._interpreter.patches = watch, {}
        self._engine.unwatch()
        marks = np.zeros(len(self.graph.nodes), np.uint8)
        if watch:
            patches = {n: partial(_apply, self.graph.nodes[n], each) for n, each in watch.patches.items()}
            marks[list(watch.nodes)] = WATCHED
            if self.device.backend == "reference":
                self._interpreter.patches = patches
            else:
                marks[list(patches)] |= PATCHED
            sizes = (watch.rows, watch.kept_rows, watch.guarded)
            collect = partial(_split, [self.graph.nodes[index].width for index in watch.nodes], watch.collect)
            self._engine.watch(marks.tobytes(), *sizes, lambda n, rows, value: patches[n](value, rows), collect)
        if self._seconds is not None:  # marks add stages, which a profile has no names for
            self._engine.time_into(None if marks[:-1].any() else self._seconds)

    def _evaluate(self, parts: Sequence[Ids], watch: Watch, sequence: _engine.Sequence | None = None) -> None:
        rows = min(max(*map(len, parts), 1), MAX_ROWS)
        with self._extending(sequence) as used, self.watching(replace(watch, rows=rows, kept_rows=rows)):
            for part in parts:
                used.enqueue(part)
                used.evaluate()

    def evaluate(
        self,
        tokens: Ids,
        nodes: Sequence[int],
        steps: Sequence[int] = (),
        sequence: _engine.Sequence | None = None,
        **options: Any,
    ) -> list[Floats]:
        """Those nodes' values for every token, finite or not. `steps` are the sizes in which the tokens are fed;
        `options` are those of a `Watch`."""
        widths = [self.graph.nodes[index].width for index in nodes]
        size = 4 * sum(widths) * (len(tokens) + min(len(tokens), MAX_ROWS) * (1 + (len(tokens) > MAX_ROWS)))
        if size > SMALL_BYTES and len(tokens) <= self.context and size > (free := free_memory()):
            raise InputError(
                f"these values need {size / 1e9:.3g} GB, and {free / 1e9:.3g} GB of memory is free; "
                "ask for fewer nodes or tokens, or for their statistics"
            )
        start, results = sequence.length if sequence else 0, []

        def collect(rows: Ids, values: list[Floats]) -> None:
            places = rows[:, 1] - start  # after a failed call, earlier tokens may be fed again
            if places[0] == 0 and len(places) == len(tokens):
                results.extend(values)
                return
            if not results:
                results.extend(np.empty((len(tokens), width), np.float32) for width in widths)
            old = np.count_nonzero(places < 0)
            for result, value in zip(results, values, strict=True):
                result[places[old:]] = value[old:]

        self._evaluate(_cut(tokens, steps), Watch(nodes, collect, **options), sequence)
        return results

    def scan(
        self, tokens: Ids, nodes: Sequence[int], visit: Callable[[int, Ids, Floats], None], steps: Sequence[int] = ()
    ) -> None:
        """Shows `visit` each node's number, positions and value, a step at a time. If a step's values don't fit in
        memory together, the tokens are run again for the other nodes, so that the steps keep their kernels."""
        sizes = np.cumsum([8 * self.graph.nodes[index].width * min(len(tokens), MAX_ROWS) for index in nodes])
        budget = SMALL_BYTES if sizes[-1] < SMALL_BYTES else max(free_memory() // 2, SMALL_BYTES)
        for group in np.split(nodes, np.flatnonzero(np.diff(sizes // budget)) + 1):

            def collect(rows: Ids, values: list[Floats], group: Any = group) -> None:
                for index, value in zip(group.tolist(), values, strict=True):
                    visit(index, rows[:, 1], value)

            self._evaluate(_cut(tokens, steps), Watch(group.tolist(), collect))

    def logits(self, tokens: Ids, sequence: _engine.Sequence | None = None) -> Floats:
        """Every token's, checked."""
        with self._extending(sequence) as used:
            (logits,) = self.evaluate(tokens, [len(self.graph.nodes) - 1], sequence=used)
            if not np.isfinite([logits.min(), logits.max()]).all():
                raise self.explain(used.tokens(0), last_step=len(tokens))
            return logits

    def profile(self, work: Callable[[], object]) -> dict[str, float]:
        """The seconds that `work` spends in each fused kernel, by the name of the kernel's main node."""
        seconds = np.zeros(3 * len(self.graph.nodes))
        with self.lock:
            if self._watch:
                raise InputError("a model can't be profiled while it is watched or patched")
            self._engine.time_into(seconds)
            self._seconds = seconds
            try:
                work()
            finally:
                self._seconds = None
                self._engine.time_into(None)
        timed = zip(self._stages, seconds.tolist(), strict=False)
        return {self.graph.nodes[leader].name: time for (leader, first, *_), time in timed if first >= 0}

    def explain(self, tokens: Ids, last_step: int) -> NumericalError:
        """Replays tokens that gave non-finite logits, to find the earliest bad value. Other kernels serve other batch
        sizes, so the last `last_step` tokens are replayed apart from the rest, as they were run."""
        nodes = self.graph.nodes
        found = [(len(tokens) - 1, len(nodes) - 1)]

        def visit(index: int, positions: Ids, value: Floats) -> None:
            if positions[0] <= min(found)[0] and not (finite := np.isfinite(value).all(axis=1)).all():
                found.append((int(positions[finite.argmin()]), index))

        self.scan(tokens, range(len(nodes)), visit, [len(tokens) - last_step, last_step])
        position, node = min(found)[0], nodes[min(found)[1]]
        device = self.device_of(node)
        message = f"NaN or infinity first appears in {node.name} ({node.op}) at position {position} on {device}"
        return NumericalError(message, node.name, position, device)

    def _after_fork(self) -> None:
        if self.lock.acquire(blocking=False):
            self.lock.release()
            return
        self.lock = threading.RLock()  # its holder is not in this process
        self._engine.forked()
        self._seconds = None
        self._set_watch(None)


def _save_pipelines(entry: device_cache.Entry, engine: _engine.Engine) -> None:
    if compiled := engine.pipelines():
        entry.write(compiled)


def _cut(tokens: Ids, steps: Sequence[int]) -> list[Ids]:
    return [part for part in np.split(tokens, np.cumsum(steps, dtype=int)) if len(part)] or [tokens]


def _split(widths: Sequence[int], collect: Collect, rows: Ids, values: Floats) -> None:
    ends = itertools.accumulate(len(rows) * width for width in widths)
    collect(rows, [values[end - len(rows) * w : end].reshape(-1, w) for end, w in zip(ends, widths, strict=True)])


def _apply(node: Node, patches: Sequence[Patch], value: Floats, rows: Ids) -> Floats:
    for patch in patches:
        result = patch(value, rows)
        try:
            if result is not None and result is not value:
                value = np.array(np.broadcast_to(np.asarray(result, np.float32), value.shape), order="C")
        except (TypeError, ValueError) as error:
            raise InputError(f"the patch of {node.name} must give numbers of shape {value.shape}: {error}") from None
    if node.op == "route" and not np.isin(value[:, : node.width // 2], np.arange(node.inputs[0].width)).all():
        raise InputError(f"the first half of {node.name} must be numbers of experts, below {node.inputs[0].width}")
    return value


def _after_fork() -> None:
    for runtime in _runtimes:
        runtime._after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
