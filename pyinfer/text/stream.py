"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Iterable, Sequence

from ..arrays import Ids
from .tokenizer import Tokenizer


def settled_length(text: str, awaited: Iterable[str]) -> int:
    """How much of the text can't be the start of any of those strings."""
    sizes = (size for one in awaited for size in range(1, min(len(one), len(text) + 1)) if text.endswith(one[:size]))
    return len(text) - max(sizes, default=0)


class TextStream:
    """Holds back half a character, and anything that may yet turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], marks: Collection[str] = ()) -> None:
        """Of the control tokens, only the `marks` are spelled out."""
        self._marks = marks
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, tokens: Ids, is_last: bool) -> tuple[str, int]:
        """The text that is now settled, and how many of the tokens came up to and with a stop string."""
        for count, token in enumerate(tokens.tolist(), 1):
            is_mark = token < len(self._tokenizer) and self._tokenizer.pieces[token] in self._marks
            self._held += self._decoder.decode(self._tokenizer.to_bytes(token, special=is_mark))
            if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
                self.stopped = True
                return self._held[: min(found)], count
        if is_last:
            return self._held + self._decoder.decode(b"", final=True), len(tokens)
        settled = settled_length(self._held, self._stops)
        text, self._held = self._held[:settled], self._held[settled:]
        return text, len(tokens)
