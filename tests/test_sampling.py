"""Each sampler against its definition, on a model whose logits are whatever the test says."""

import json
import math
import re

import numpy as np
import pytest
from helpers import floats_of, rewrite, some_tokens

import pyinfer

DRAWS = 2000
LOGITS = np.concatenate([np.full(300, -12.0), [3, 2.8, 2.1, 1.7, 1.0, 0.4, 0, -0.5, -1, -2], np.full(74, -12.0)])


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def generate(model, prompt, count, logits=LOGITS, **options):
    off = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1, "seed": 0, "ignore_eos": True}
    with model.patch({"logits": logits}):
        return model.generate(prompt, count, **off | options).tokens


def smallest_set(order, probabilities, mass):
    return order[: np.searchsorted(np.cumsum(probabilities[order]), mass) + 1]


def typical(logits, mass):
    p = softmax(logits)
    return smallest_set(np.argsort(np.abs(-np.log(p) + p @ np.log(p)), kind="stable"), p, mass)


KEPT = [
    ({"top_k": 3}, [300, 301, 302]),
    ({"top_p": 0.85}, smallest_set(np.argsort(-LOGITS), softmax(LOGITS), 0.85)),
    ({"min_p": 0.1}, np.flatnonzero(np.exp(LOGITS - 3) >= 0.1)),
    ({"typical_p": 0.4}, typical(LOGITS, 0.4)),
    ({"top_n_sigma": 0.7}, np.flatnonzero(LOGITS.max() - LOGITS <= 0.7 * LOGITS.std())),
    ({"xtc_probability": 1, "xtc_threshold": 0.12, "top_k": 6}, [302, 303, 304, 305]),
    ({"logit_bias": {300: -math.inf, 302: -math.inf}, "top_k": 3, "temperature": 0.5}, [301, 303, 304]),
]


@pytest.mark.parametrize(("options", "kept"), KEPT, ids=[next(iter(options)) for options, _ in KEPT])
def test_a_filter_keeps_its_set_in_proportion(model, options, kept):
    counts = np.bincount(generate(model, [1], DRAWS, **options), minlength=len(LOGITS))
    expected = DRAWS * softmax(LOGITS[kept] / options.get("temperature", 1))
    assert sorted(kept) == np.flatnonzero(counts).tolist()
    assert np.abs((counts[kept] - expected) / np.sqrt(expected)).max() < 4


def with_repeat_penalties(logits, history, repeat_penalty=1, frequency_penalty=0, presence_penalty=0, repeat_last_n=64):
    counts = np.bincount(history[-repeat_last_n:] if repeat_last_n > 0 else history, minlength=len(logits))
    divided = np.where(logits > 0, logits / repeat_penalty, logits * repeat_penalty)
    return np.where(counts, divided - counts * frequency_penalty - presence_penalty, logits)


def with_dry(logits, history, dry_multiplier, dry_base=1.75, dry_allowed_length=2):
    logits = logits.copy()
    for token in set(history):
        runs = [
            run
            for end in range(len(history))
            for run in range(dry_allowed_length, end + 1)
            if history[end] == token and history[end - run : end] == history[-run:]
        ]
        logits[token] -= dry_multiplier * dry_base ** (max(runs) - dry_allowed_length) if runs else 0
    return logits


@pytest.mark.parametrize(
    ("adjust", "options"),
    [
        (with_repeat_penalties, {"repeat_penalty": 1.9, "repeat_last_n": 5}),
        (with_repeat_penalties, {"frequency_penalty": 0.33, "repeat_last_n": -1}),
        (with_repeat_penalties, {"presence_penalty": 1.45, "frequency_penalty": 0.013, "repeat_last_n": 7}),
        (with_dry, {"dry_multiplier": 0.27}),
        (with_dry, {"dry_multiplier": 0.83, "dry_base": 1.2, "dry_allowed_length": 1}),
    ],
)
def test_a_penalty_follows_its_definition(model, adjust, options):
    history = [301, 300, 300]
    for _ in range(40):
        history.append(int(adjust(LOGITS, history, **options).argmax()))
    assert len(set(history)) > 3
    assert generate(model, history[:3], 40, temperature=0, **options).tolist() == history[3:]


def test_dry_spares_its_breakers(model):
    breaker = model.tokenizer.to_bytes(300).decode()
    assert set(generate(model, [1], 20, temperature=0, dry_multiplier=9, dry_sequence_breakers=[breaker])) == {300}


def test_mirostat_follows_its_definition(model):
    logits, mu, surprises = np.random.default_rng(0).normal(0, 2, 384), 2 * 3.0, []
    probabilities = softmax(logits)
    for token in generate(model, [1], 500, logits, mirostat=2, mirostat_tau=3, top_k=1):
        kept = (-np.log2(probabilities) <= mu + 1e-3) | (probabilities == probabilities.max())
        assert kept[token]
        surprises.append(-np.log2(probabilities[token] / probabilities[kept].sum()))
        mu -= 0.1 * (surprises[-1] - 3)
    assert np.mean(surprises) == pytest.approx(3, abs=0.1)


def test_top_logprobs_and_scores_are_the_log_softmax(model):
    prompt = some_tokens(5)
    out = model.generate(prompt, 300, seed=0, top_logprobs=4, repeat_penalty=2, ignore_eos=True)
    exact = np.log([softmax(row) for row in model.logits([*prompt, *out.tokens[:-1]])[4:].astype(np.float64)])
    np.testing.assert_array_equal(out.top_tokens, np.argsort(-exact)[:, :4])
    np.testing.assert_allclose(out.top_logprobs, -np.sort(-exact)[:, :4], atol=1e-5)
    for scores in (out.logprobs, model.score(prompt, out.tokens)):
        np.testing.assert_allclose(scores, exact[np.arange(300), out.tokens], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"typical_p": 2},
        {"mirostat": 1},
        {"repeat_penalty": 0},
        {"dry_base": math.nan},
        {"top_logprobs": 101},
        {"logit_bias": {1: math.nan}},
        {"dry_sequence_breakers": "abc"},
        {"regex": "("},
        {"json_schema": {"type": "nonsense"}},
        {"grammar": "root ::= missing"},
        {"temperatur": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_refused_by_name(model, options):
    with pytest.raises(pyinfer.InputError, match=next(iter(options))):
        model.generate([1], **options)


@pytest.mark.parametrize("seed", range(5))
def test_even_random_weights_follow_a_constraint(model, seed):
    def text(**constraint):
        out = model.generate([1], 200, seed=seed, temperature=2, presence_penalty=1000, **constraint)
        assert out.stop_reason == "eos"
        return out.text

    assert re.fullmatch(r"[a-f]{3}-\d é", text(regex=r"[a-f]{3}-[0-9] é"))
    assert re.fullmatch(r"(yes|no)!", text(grammar='root ::= ("yes" | "no") "!"'))
    parts = {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 3, "maximum": 9}}
    read = json.loads(
        text(
            json_schema={"type": "object", "properties": parts, "required": ["ok", "n"], "additionalProperties": False}
        )
    )
    assert isinstance(read["ok"], bool)
    assert 3 <= read["n"] <= 9


@pytest.mark.parametrize("rows", ["random", "equal", "rising"])
@pytest.mark.parametrize("vocabulary", [384, 20011])
def test_a_gpu_that_sends_only_the_best_logits_samples_the_same(vulkan, forged, tmp_path, vocabulary, rows):
    """Log-probabilities make it send them all."""
    path = forged(layers=1, quant="F32", vocabulary=vocabulary)
    output = floats_of(path, "output.weight")
    gains = {"equal": np.ones(vocabulary), "rising": np.linspace(-1, 1, vocabulary)}
    if rows in gains:
        path = rewrite(path, tmp_path / "output.gguf", tensors={"output.weight": np.outer(gains[rows], output[0])})
    with pyinfer.load(path, vulkan) as model:
        for options in ({}, {"temperature": 0}, {"top_k": 64, "top_p": 1, "min_p": 0, "temperature": 5}):
            sieved, whole = (
                model.generate_many([[5], [6]], 8, seed=1, ignore_eos=True, logprobs=logprobs, **options)
                for logprobs in (False, True)
            )
            assert [out.tokens.tolist() for out in sieved] == [out.tokens.tolist() for out in whole]
