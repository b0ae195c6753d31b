"""Generating text. Every front end goes through `run`, which drives the engine's decode loop."""

from __future__ import annotations

import math
import numbers
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from .arrays import Floats, Ids
from .drafting import Drafter
from .errors import InputError
from .runtime import Runtime
from .text.stream import TextStream
from .text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from .model import Model

TURN_SECONDS = 0.25  # for which one caller keeps the engine while others wait
BATCH = 256  # jobs handed to the engine at once; it starts each when there is room
INT32_MAX = 2**31 - 1


class Options(TypedDict, total=False):
    """The keyword arguments of `Model.generate` and its relatives; `Settings` has the defaults."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    logprobs: bool
    keep_first: int | None
    draft: bool | Model | None


@dataclass(frozen=True)
class Settings:
    max_tokens: int = 256
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    keep_first: int | None = None
    draft: bool | Model | None = None

    def __post_init__(self) -> None:
        limits = [
            ("max_tokens", numbers.Integral, INT32_MAX),
            ("temperature", numbers.Real, math.inf),
            ("top_k", numbers.Integral, INT32_MAX),
            ("top_p", numbers.Real, 1),
            ("min_p", numbers.Real, 1),
            *([] if self.seed is None else [("seed", numbers.Integral, 2**64 - 1)]),
            *([] if self.keep_first is None else [("keep_first", numbers.Integral, INT32_MAX)]),
        ]
        for name, kind, highest in limits:
            value = getattr(self, name)
            if not (isinstance(value, kind) and math.isfinite(value) and 0 <= float(value) <= highest):
                noun = "a whole number" if kind is numbers.Integral else "a finite number"
                raise InputError(f"{name} must be {noun} from 0 to {highest}, not {value!r}")
        if not (isinstance(self.draft, bool | None) or hasattr(self.draft, "_runtime")):
            raise InputError(f"draft must be True, False, None or a loaded model, not {self.draft!r}")
        if not isinstance(self.stop_strings, Sequence) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise InputError("stop must be a string, or a list of strings, and none may be empty")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()


@dataclass
class Output:
    """What was generated, without the prompt and the end-of-turn token."""

    text: str = ""
    tokens: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    stop_reason: str = ""
    """"eos", "length", "stop" or "context"."""
    logprobs: Floats | None = None
    """If asked for: each token's log-probability under the model, before any filter or temperature."""


class Job:
    """One prompt's generation. It takes no cache memory before its first step, and none after its last."""

    def __init__(
        self, runtime: Runtime, tokenizer: Tokenizer, prompt: Ids, settings: Settings, number: int = 0
    ) -> None:
        if settings.keep_first is not None and settings.keep_first >= runtime.context:
            raise InputError(f"keep_first must be below the context of {runtime.context}, not {settings.keep_first}")
        self.keep_first = settings.keep_first
        self.known = len(prompt)
        """How many of the sequence's tokens are the prompt's, or have been taken."""
        self.decoding = False
        self.sequence = runtime.open(prompt)
        self.output = Output(logprobs=np.empty(0, np.float32) if settings.logprobs else None)
        self._text = TextStream(tokenizer, settings.stop_strings)
        seed = secrets.randbits(64) if settings.seed is None else int(settings.seed) + number
        sampling = (settings.temperature, settings.top_k, settings.top_p, settings.min_p, seed)
        draft = runtime.device.backend == "cpu" if settings.draft is None else settings.draft
        self.drafter = None if isinstance(draft, bool) else Drafter(draft, tokenizer)
        switches = (settings.ignore_eos, settings.logprobs, draft is True)
        runtime.configure(self.sequence, settings.max_tokens, *sampling, *switches)

    def take(self, tokens: Ids, stop: str | None) -> str:
        """Adds the engine's new tokens to the output, and returns the text that they settle."""
        self.known += len(tokens)
        self.decoding = True
        text, used = self._text.push(tokens, is_last=stop is not None)
        self.output.text += text
        self.output.tokens = np.concatenate([self.output.tokens, tokens[:used]])
        self.output.stop_reason = "stop" if self._text.stopped else stop or ""
        return text

    def make_room(self, runtime: Runtime) -> None:
        runtime.make_room(self.sequence, self.keep_first or 0)
        self.known, self.decoding = self.sequence.length, False


def run(
    runtime: Runtime, jobs: Sequence[Job], eos: Ids, stepwise: bool, report: Callable[[float], None] | None = None
) -> Iterator[str]:
    """Runs the jobs together, and yields text as it settles. `stepwise` looks at the text after every step."""
    active: list[Job] = []
    started = 0
    try:
        while active or started < len(jobs):
            joining = jobs[started : started + BATCH - len(active)]
            active += joining
            started += len(joining)
            starts = [job.known for job in active]
            drafter = active[0].drafter if len(active) == 1 else None
            if drafter and active[0].decoding:
                runtime.suggest(active[0].sequence, drafter.guess(runtime.tokens(active[0].sequence)))
            seconds = 0 if stepwise or drafter else TURN_SECONDS
            fresh = runtime.generate([job.sequence for job in active], starts, eos, seconds)
            for job, tokens in zip(active, fresh, strict=True):
                stop = job.sequence.stop
                if stop == "not finite":
                    history = runtime.tokens(job.sequence)
                    raise runtime.explain(history, last_step=1 if job.decoding or len(tokens) else len(history))
                goes_on = stop == "context" and job.keep_first is not None
                text = job.take(tokens, None if goes_on else stop) if len(tokens) or stop else ""
                if goes_on:
                    job.make_room(runtime)
                if text:
                    yield text
                if job.output.stop_reason:
                    if job.output.logprobs is not None:
                        job.output.logprobs = runtime.logprobs(job.sequence)[: len(job.output.tokens)]
                    runtime.release(job.sequence)
            active = [job for job in active if not job.output.stop_reason]
            if report:
                report((started - len(active)) / len(jobs))
    finally:
        for job in active:
            runtime.forget(job.sequence.id)
