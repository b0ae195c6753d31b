"""A small model's guesses at what a large one will say."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import Ids, common_prefix
from ..errors import InputError
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..model import Model

MOST_TOKENS = 7
LEAST_PROBABILITY = 0.5  # a draft ends with the first token of which the small model is less sure


class Drafter:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        shared = min(len(tokenizer.pieces), len(model.tokenizer.pieces))
        if tokenizer.pieces[:shared] != model.tokenizer.pieces[:shared]:
            raise InputError(f"the draft model {model.path.name} has another vocabulary")
        self._runtime = model._runtime
        self._sequence = self._runtime.open()
        weakref.finalize(self, self._runtime.forget, self._sequence.id)

    def guess(self, tokens: Ids) -> Ids:
        runtime, guessed = self._runtime, list[int]()
        if len(tokens) + MOST_TOKENS <= runtime.context and tokens.max() < runtime.graph.vocabulary:
            with runtime.lock:
                kept = common_prefix(self._sequence.tokens(0), tokens[:-1])
                self._sequence.truncate(kept)
            fresh, sure = tokens[kept:], True
            while sure and len(guessed) < MOST_TOKENS:
                logits = runtime.feed(self._sequence, fresh)
                guessed.append(int(logits.argmax()))
                fresh = np.array(guessed[-1:], np.int32)
                sure = np.exp(logits - logits[guessed[-1]]).sum() * LEAST_PROBABILITY < 1
        return np.array(guessed, np.int32)
