"""One prompt's generation."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _engine
from ..arrays import Floats, Ids, as_ids
from ..errors import ContextOverflowError, Error, InputError
from ..runtime import Runtime
from ..text.replies import MARKS, Reply, ToolCall
from ..text.stream import TextStream
from ..text.tokenizer import Tokenizer
from .constraints import Constraint
from .drafting import Drafter
from .options import NUMBERS, Settings


@dataclass
class Output:
    """What was generated, without the prompt and the end-of-turn token."""

    text: str = ""
    tokens: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    stop_reason: str = ""
    """"eos", "length", "stop" or "context"."""
    logprobs: Floats | None = None
    """If asked for: each token's log-probability under the model, before any penalty, filter or temperature."""
    top_tokens: Ids | None = None
    top_logprobs: Floats | None = None
    """If asked for, these two are [tokens, top_logprobs], the likeliest first."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    cached_tokens: int = 0
    """Of the prompt, which did not have to be fed."""


class Job:
    """It is checked when it is made, and takes no cache memory before a batch starts it."""

    def __init__(
        self,
        runtime: Runtime,
        tokenizer: Tokenizer,
        prompt: Ids,
        settings: Settings,
        number: int = 0,
        reply: Reply | None = None,
    ) -> None:
        if len(prompt) == 0:
            raise InputError("there are no tokens to run: the prompt is empty")
        if len(prompt) > runtime.context:
            raise ContextOverflowError(f"{len(prompt)} tokens don't fit in the context of {runtime.context}")
        if settings.keep_first is not None and settings.keep_first >= runtime.context:
            raise InputError(f"keep_first must be below the context of {runtime.context}, not {settings.keep_first}")
        self.prompt, self.settings, self.output = prompt, settings, Output()
        self.error: Error | None = None
        self._runtime, self._reply = runtime, reply
        self._known = len(prompt)  # how many of the sequence's tokens are the prompt's, or have been taken
        self._decoding = False
        self._text = TextStream(tokenizer, settings.stop_strings, MARKS if reply else ())
        size = max(runtime.graph.nodes[-1].width, runtime.graph.vocabulary)
        self._constraint = next((Constraint(tokenizer, size, *given) for given in settings.constraints.items()), None)
        self._mask = self._constraint.mask_after(prompt[:0]) if self._constraint else b""
        draft = runtime.device.backend == "cpu" if settings.draft is None else settings.draft
        self._drafter = None if isinstance(draft, bool) else Drafter(draft, tokenizer)
        self._logprobs_each = 1 + min(settings.top_logprobs, size) if settings.logprobs or settings.top_logprobs else 0
        self._take_logprobs(np.empty(0, np.int32))
        biases, breakers = settings.logit_bias or {}, tuple(settings.dry_sequence_breakers)
        self._sampling: dict[str, Any] = {name: getattr(settings, name) for name in NUMBERS} | {
            "seed": secrets.randbits(64) if settings.seed is None else int(settings.seed) + number,
            "ignore_eos": settings.ignore_eos,
            "keeps_cache": settings.cache_prompt,
            "looks_up": draft is True,
            "logprobs_each": self._logprobs_each,
            "dry_breakers": tokenizer.mask_of_containing(breakers, size) if settings.dry_multiplier else None,
            "biased_tokens": as_ids(list(biases), size).tobytes() if biases else b"",
            "biases": np.array([max(bias, -1e38) for bias in biases.values()], np.float32).tobytes(),
        }
        del self._sampling["max_tokens"], self._sampling["keep_first"], self._sampling["top_logprobs"]

    @property
    def is_done(self) -> bool:
        return bool(self.output.stop_reason or self.error)

    @property
    def is_stepwise(self) -> bool:
        """Whether Python must see each token before the next is made."""
        return bool(self._constraint or self._drafter or self.settings.stop_strings)

    # The rest are called with the runtime's lock held.

    def start(self, sequence: _engine.Sequence) -> None:
        """The sequence holds the prompt."""
        self.output.cached_tokens = sequence.cached
        sequence.configure(self.settings.max_tokens, **self._sampling)

    def prepare(self, sequence: _engine.Sequence, is_alone: bool) -> None:
        if self._mask:
            sequence.allow(self._mask)
        elif self._drafter and is_alone and self._decoding:
            sequence.suggest(self._drafter.guess(sequence.tokens(0)))

    def collect(self, sequence: _engine.Sequence) -> str:
        """Adds the engine's new tokens to the output, and returns the text of the answer that they settle."""
        tokens, stop, output = sequence.tokens(self._known), sequence.stop, self.output
        if not (len(tokens) or stop):
            return ""
        if stop == "not finite":
            raise self._runtime.explain(sequence.tokens(0), 1 if self._decoding or len(tokens) else sequence.length)
        self._known, self._decoding = sequence.length, True
        if stop == "context" and self.settings.keep_first is not None:
            self._make_room(sequence, self.settings.keep_first)
            stop = None
        text, used = self._text.push(tokens, is_last=stop is not None)
        if words := 2 * self._logprobs_each:
            self._take_logprobs(sequence.logprobs(words * len(output.tokens))[: words * used])
        output.tokens = np.concatenate([output.tokens, tokens[:used]])
        stop = "stop" if self._text.stopped else stop
        if self._reply:
            text = self._reply.push(text, is_last=stop is not None)
            output.reasoning, output.tool_calls = self._reply.reasoning, self._reply.tool_calls
        output.text += text
        output.stop_reason = stop or ""
        if self._constraint and not stop:
            self._mask = self._constraint.mask_after(tokens)
        return text

    def _take_logprobs(self, pairs: Ids) -> None:
        if self._logprobs_each:
            output, pairs = self.output, pairs.reshape(-1, self._logprobs_each, 2)
            output.logprobs = _extend(output.logprobs, pairs[:, 0, 0].view(np.float32))
            if self._logprobs_each > 1:
                output.top_logprobs = _extend(output.top_logprobs, pairs[:, 1:, 0].view(np.float32))
                output.top_tokens = _extend(output.top_tokens, pairs[:, 1:, 1])

    def _make_room(self, sequence: _engine.Sequence, keep_first: int) -> None:
        """Drops the older half of what follows the first tokens. The rest are fed anew, because their cached keys and
        values depend on the dropped ones."""
        newest = sequence.tokens(sequence.length - max((self._runtime.context - keep_first) // 2, 1))
        sequence.truncate(keep_first)
        sequence.enqueue(newest)
        sequence.resume()
        self._known, self._decoding = sequence.length, False


def _extend(array: Any, more: Any) -> Any:
    return more.copy() if array is None else np.concatenate([array, more])
