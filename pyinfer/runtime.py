"""A graph on a device: the one door to the C engine. It makes callers take turns, and explains non-finite results."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import _engine
from .arrays import Floats, Ids
from .errors import NumericalError
from .graph import Graph
from .hardware import VULKAN_TIERS, Device
from .progress import progress
from .reference import Interpreter

DIAGNOSIS_TOKENS = 64  # traced at a time, in search of the first bad value

_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


class Runtime:
    def __init__(self, graph: Graph, device: Device, threads: int, context: int) -> None:
        self.graph = graph
        self.device = device
        self._lock = threading.RLock()
        self._interpreter = Interpreter(graph)
        target: Any = self._interpreter
        if device.backend == "cpu":
            target = device.tier()
        elif device.backend == "vulkan":
            target = (int(device.name.partition(":")[2]), VULKAN_TIERS.index(device.tier()))
        with progress("Loading") as report:
            self._engine = _engine.Engine(*graph.for_engine(), target, threads, context, report)
        _runtimes.add(self)

    def close(self) -> None:
        with self._lock:
            self._engine.close()

    def open(self, tokens: Ids | None = None) -> _engine.Sequence:
        """A new sequence, with `tokens` waiting in it."""
        with self._lock:
            sequence = self._engine.sequence()
            if tokens is not None:
                sequence.enqueue(tokens)
            return sequence

    def forget(self, sequence_id: int) -> None:
        """Frees what Python holds for a sequence that is done with. The engine frees its own part unasked."""
        self._interpreter.caches.pop(sequence_id, None)

    def release(self, sequence: _engine.Sequence) -> None:
        """Empties a sequence now, without waiting for the last reference to it to go."""
        self.forget(sequence.id)
        with self._lock:
            sequence.truncate(0)

    @contextmanager
    def _temporary(self, tokens: Ids | None = None) -> Iterator[_engine.Sequence]:
        with self._lock:
            sequence = self.open(tokens)
            try:
                yield sequence
            finally:
                self.release(sequence)

    def feed(self, sequence: _engine.Sequence, tokens: Ids) -> Floats:
        """The last token's logits. A call that fails leaves the sequence as it was."""
        with self._lock:
            length = sequence.length
            try:
                sequence.enqueue(tokens)
                return sequence.feed()
            except BaseException as error:
                history = sequence.tokens(0)
                if sequence.length != length:
                    sequence.truncate(length)
                if isinstance(error, NumericalError):
                    raise self.explain(history, last_step=len(tokens)) from None
                raise

    def evaluate(self, tokens: Ids, nodes: Sequence[int]) -> tuple[Floats, ...]:
        """Those nodes' values for every token of a fresh sequence, finite or not."""
        with self._temporary(tokens) as sequence:
            return sequence.evaluate(np.array(nodes, np.int32))

    def configure(self, sequence: _engine.Sequence, *settings: Any) -> None:
        with self._lock:
            sequence.configure(*settings)

    def generate(
        self, sequences: Sequence[_engine.Sequence], starts: Sequence[int], eos: Ids, seconds: float
    ) -> list[Ids]:
        """Runs the sequences for a while, and returns each one's tokens from its start on."""
        with self._lock:
            self._engine.generate(tuple(sequences), eos, seconds)
            return [sequence.tokens(start) for sequence, start in zip(sequences, starts, strict=True)]

    def logprobs(self, sequence: _engine.Sequence) -> Floats:
        with self._lock:
            return sequence.logprobs(0)

    def profile(self, work: Callable[[], object]) -> dict[str, float]:
        """The seconds that `work` spends in each fused kernel, by the name of the kernel's main node."""
        seconds = np.zeros(3 * len(self.graph.nodes))
        with self._lock:
            leaders = self._engine.leaders()
            self._engine.time_into(seconds)
            try:
                work()
            finally:
                self._engine.time_into(None)
        totals = np.bincount(leaders, seconds[: len(leaders)])
        return {self.graph.nodes[leader].name: float(totals[leader]) for leader in leaders}

    def explain(self, tokens: Ids, last_step: int) -> NumericalError:
        """Replays tokens that gave non-finite logits, to find the earliest bad value. Other kernels serve other batch
        sizes, so the last `last_step` tokens are replayed apart from the rest, as they were run."""
        nodes = self.graph.nodes
        split = len(tokens) - last_step
        starts = [*range(0, split, DIAGNOSIS_TOKENS), *range(split, len(tokens), DIAGNOSIS_TOKENS)]
        position, node = len(tokens) - 1, nodes[-1]
        with self._temporary() as sequence:
            for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
                sequence.enqueue(tokens[start:end])
                values = sequence.evaluate(np.arange(len(nodes), dtype=np.int32))
                bad = np.argwhere(np.transpose([~np.isfinite(value).all(axis=1) for value in values]))
                if len(bad):
                    position, node = start + int(bad[0, 0]), nodes[bad[0, 1]]
                    break
        message = (
            f"NaN or infinity first appears in {node.name} ({node.op}) at position {position} on {self.device.name}"
        )
        return NumericalError(message, node.name, position, self.device.name)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # its holder, if any, is not in this process
        self._engine.forked()


def _after_fork() -> None:
    for runtime in _runtimes:
        runtime._after_fork()


os.register_at_fork(after_in_child=_after_fork)
