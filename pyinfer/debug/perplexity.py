"""How well a model predicts a text, measured as llama.cpp's llama-perplexity does."""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import log_probabilities
from ..display import Shown, Table
from ..errors import ContextOverflowError, InputError
from ..model import Model, Prompt
from ..progress import progress
from .report import divergences

ROWS_AT_ONCE = 256  # of logits


@dataclass(frozen=True)
class Perplexity(Shown):
    perplexity: float
    standard_error: float
    tokens: int
    """That were scored."""
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None
    """From the baseline's predictions, in nats for each token."""
    top1_agreement: float | None = None

    def table(self) -> Table:
        known = [(key.replace("_", " "), value) for key, value in vars(self).items() if value is not None]
        return Table(None, [(key, f"{value:.6g}") for key, value in known])


def perplexity(model: Model, text: Prompt, chunk: int = 512, baseline: Model | None = None) -> Perplexity:
    """Cuts the text into whole chunks, and scores the second half of each, so that every token has some context.

    A text shorter than `chunk` is one chunk. With a `baseline`, it also says how far the model strays from that one.
    """
    tokens, models = model._ids(text), [model, baseline] if baseline else [model]
    if not isinstance(chunk, int) or min(chunk, len(tokens)) < 4:
        raise InputError(f"perplexity needs a text and a chunk of at least 4 tokens, not {len(tokens)} and {chunk!r}")
    chunk = min(chunk, len(tokens))
    if chunk > (context := min(each.context for each in models)):
        raise ContextOverflowError(f"a chunk of {chunk} tokens doesn't fit in the context of {context}")
    if baseline and (baseline.vocabulary != model.vocabulary or not np.array_equal(baseline._ids(text), tokens)):
        raise InputError("the models can't be compared: their vocabularies differ")
    chunks = tokens[: len(tokens) // chunk * chunk].reshape(-1, chunk)
    if isinstance(text, str) and model.tokenizer.adds_bos:
        chunks[:, 0] = tokens[0]
    losses: list[list[float]] = [[] for _ in models]
    strays, agreed = [], []
    with progress("Scoring") as report:
        for number, ids in enumerate(chunks):
            report(number / len(chunks))
            sequences = [each.sequence() for each in models]
            for sequence in sequences:
                sequence.feed(ids[: chunk // 2])
            for first in range(chunk // 2, chunk - 1, ROWS_AT_ONCE):
                part = ids[first : first + ROWS_AT_ONCE + 1]
                logits = [sequence.logits(part[:-1]) for sequence in sequences]
                for own, rows in zip(losses, logits, strict=True):
                    own.extend(-log_probabilities(rows, part[1:]))
                if baseline:
                    strays += divergences(*logits).tolist()
                    agreed += (logits[0].argmax(axis=1) == logits[1].argmax(axis=1)).tolist()
    values = [math.exp(min(float(np.mean(own)), 700)) for own in losses]
    error = values[0] * float(np.std(losses[0])) / math.sqrt(max(len(losses[0]) - 1, 1))
    against = (values[1], float(np.mean(strays)), float(np.mean(agreed))) if baseline else ()
    return Perplexity(values[0], error, len(losses[0]), *against)
