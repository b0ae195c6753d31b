"""What a model's caches may take, and their reuse by prompts that start alike."""

from collections.abc import Iterable
from functools import cached_property

from .. import _engine, host
from ..arrays import Ids, common_prefix
from ..runtime import Runtime

PAGE_TOKENS = 256  # as in csrc/constants.h
MOST_IDLE = 16


class Caches:
    """Its users hold the runtime's lock."""

    def __init__(self, runtime: Runtime, budget: int | None) -> None:
        self._runtime, self._given_budget = runtime, budget
        self._idle: list[_engine.Sequence] = []
        self._fixed_bytes = runtime.graph.cache_bytes(0)
        self._page_bytes = runtime.graph.cache_bytes(PAGE_TOKENS) - self._fixed_bytes
        self.can_share = runtime.device.backend in ("cpu", "vulkan") and not self._fixed_bytes

    @cached_property
    def budget(self) -> int:
        """In bytes."""
        if self._given_budget is not None:
            return self._given_budget
        device = self._runtime.device
        return device.free_memory() * 4 // 5 if device.backend == "vulkan" else host.free_memory() // 2

    def bytes_for(self, tokens: int) -> float:
        """With room for one more."""
        return self._fixed_bytes + self._page_bytes * (tokens // PAGE_TOKENS + 1)

    def open(self, prompt: Ids, running: Iterable[_engine.Sequence], takes_idle: bool) -> _engine.Sequence:
        """A sequence that holds the prompt, with as much of it cached as can be had."""
        runtime, idle = self._runtime, self._idle if takes_idle else []
        donors = [] if runtime.is_watched else [*idle, *(running if len(prompt) > PAGE_TOKENS else ())]
        shared = {one: min(common_prefix(one.tokens(0), prompt[:-1]), one.cached) for one in donors}
        if runtime.device.backend != "cpu":  # where the bits depend on the chunks, a repeated prompt must start cold
            shared = {one: length for one, length in shared.items() if length < len(prompt) - 1 or one not in idle}
        best = max(shared, key=shared.__getitem__, default=None)
        if best and best in idle and (2 * shared[best] >= best.cached or len(idle) == MOST_IDLE):
            idle.remove(best)
            best.drop_waiting()
            if shared[best] < best.cached:
                best.truncate(shared[best])
            best.enqueue(prompt[best.length :])
            return best
        sequence = runtime.open(prompt)
        if best and self.can_share:
            sequence.share(best, shared[best])
        return sequence

    def keep(self, sequence: _engine.Sequence) -> None:
        self._idle.append(sequence)
        if len(self._idle) > MOST_IDLE:
            self._runtime.release(self._idle.pop(0))

    def make_room(self, needed: float) -> None:
        while self._idle and needed + sum(self.bytes_for(one.cached) for one in self._idle) > self.budget:
            self._runtime.release(self._idle.pop(0))
