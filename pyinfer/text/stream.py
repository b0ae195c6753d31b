"""Turns tokens into text as they arrive."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from ..arrays import Ids
from .tokenizer import Tokenizer


class TextStream:
    """Holds back half a character, and anything that may yet turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, tokens: Ids, is_last: bool) -> tuple[str, int]:
        """The text that is now settled, and how many of the tokens came up to and with a stop string."""
        for count, token in enumerate(tokens.tolist(), 1):
            self._held += self._decoder.decode(self._tokenizer.to_bytes(token))
            if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
                self.stopped = True
                return self._held[: min(found)], count
        if is_last:
            return self._held + self._decoder.decode(b"", final=True), len(tokens)
        unsettled = max(
            (size for stop in self._stops for size in range(len(stop)) if self._held.endswith(stop[:size])), default=0
        )
        settled = len(self._held) - unsettled
        text, self._held = self._held[:settled], self._held[settled:]
        return text, len(tokens)
