"""What must hold for every architecture, with no outside oracle: caches, state, fusion and traces."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ARCHITECTURE_SHAPES,
    feed_in_chunks,
    floats_of,
    median_error,
    resident_bytes,
    rewrite,
    some_tokens,
    tiny_shape,
)

import pyinfer
from pyinfer import models
from pyinfer.making.forge import forge, forged_tensors
from pyinfer.making.shapes import FAST_TYPES, SHAPES

LIMIT = 0.005  # for float weights
WITH_MEMORY = ["gpt-oss-20b", "gemma-4-e4b", "qwen3.5-35b-a3b"]  # windows, shared caches, recurrent state


def test_every_architecture_has_a_shape():
    assert {SHAPES[name].architecture for name in ARCHITECTURE_SHAPES} == set(models.architectures())


@pytest.mark.parametrize("name", SHAPES)
def test_a_full_size_shape_has_about_the_weights_that_its_name_says(name):
    named = {
        "phi-3-mini": 3.8e9,
        "gemma-4-e4b": 7.5e9,
        "mixtral-8x7b": 47e9,
        "smollm2-135m": 135e6,
        "qwen2-1.5b": 1.8e9,
        "llama-3.2-1b": 1.2e9,
    }
    expected = named.get(name) or 1e9 * max(
        float(word[:-1]) for word in name.split("-") if word[-1] == "b" and word[0].isdigit()
    )
    assert sum(np.prod(tensor.shape) for tensor in forged_tensors(SHAPES[name])) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("like", ARCHITECTURE_SHAPES)
def test_cpu_logits_are_the_same_bits_under_any_chunking_batch_and_trace(forged, like):
    tokens, model = some_tokens(600), pyinfer.load(forged(like=like), "cpu", threads=3)
    whole = pyinfer.load(forged(like=like), "cpu", threads=1).logits(tokens)
    logits, rows = feed_in_chunks(model, tokens, [1] * 20 + [3, 5, 227, 2, 343])
    np.testing.assert_array_equal(logits, whole[rows])
    np.testing.assert_array_equal(model.trace(tokens[:70])["logits"], whole[:70])
    outputs = model.generate_many([tokens[:length] for length in rows + 1], 1, temperature=0, ignore_eos=True)
    assert [output.tokens[0] for output in outputs] == whole[rows].argmax(axis=1).tolist()


@pytest.mark.parametrize("quant", FAST_TYPES)
def test_every_architecture_is_forged_and_runs_in_every_fast_type(tmp_path, quant):
    for like in ARCHITECTURE_SHAPES:
        path = forge(tiny_shape(like, quant=quant), tmp_path / f"{like}.gguf")
        model = pyinfer.load(path, "cpu")
        assert quant in model.graph["weight_type"]
        exact = pyinfer.load(path, "reference").logits(some_tokens(70))
        assert median_error(model.logits(some_tokens(70)), exact) < 0.06, like


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_a_windowed_layer_keeps_only_its_window(forged):
    model = pyinfer.load(forged(settings={"attention.sliding_window": 16}), "cpu")
    sequence = model.sequence()
    sequence.feed(some_tokens(2000))
    before = resident_bytes()
    sequence.feed(some_tokens(30_000))  # 31 MB of keys and values
    assert resident_bytes() - before < 8e6


@pytest.mark.parametrize("like", WITH_MEMORY)
@pytest.mark.on_gpu("slow")
def test_long_runs_batches_and_traces_match_the_reference(each_backend, forged, like):
    path, tokens = forged(like=like, quant="F16"), some_tokens(800)
    reference, model = pyinfer.load(path, "reference"), pyinfer.load(path, each_backend)
    exact, exact_trace = reference.logits(tokens), reference.trace(tokens[:64])
    logits, rows = feed_in_chunks(model, tokens, [1, 1, 64, 189, 1, 1, 513, *[1] * 30])
    assert median_error(logits, exact[rows]) < LIMIT
    for length, output in zip(
        (3, 61), model.generate_many([tokens[:3], tokens[:61]], 4, temperature=0, ignore_eos=True), strict=True
    ):
        judged = reference.logits([*tokens[:length], *output.tokens[:-1]])[-4:]
        assert (judged.max(axis=1) - judged[np.arange(4), output.tokens]).max() < 0.02
    trace = model.trace(tokens[:64])
    np.testing.assert_array_equal(trace["logits"], model.logits(tokens[:64]))
    assert [name for name in trace if not median_error(trace[name], exact_trace[name]) < LIMIT] == []


@pytest.mark.parametrize("like", WITH_MEMORY)
@pytest.mark.on_gpu("thorough")
def test_later_calls_equal_fresh_ones(each_device, forged, like):
    path, a, b = forged(like=like, quant="F16"), some_tokens(64), some_tokens(64, seed=1)
    model = pyinfer.load(path, each_device)
    for prompt in (a, a, [*a, *b], a[:1]):
        np.testing.assert_array_equal(model.logits(prompt), pyinfer.load(path, each_device).logits(prompt))


@pytest.mark.parametrize("like", WITH_MEMORY)
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_failed_feed_is_undone_though_the_state_has_moved_on(forged, tmp_path, like, device):
    table = floats_of(forged(like=like), "token_embd.weight")
    poisoned = np.where(np.arange(384)[:, None] == 2, np.nan, table)
    model = pyinfer.load(
        rewrite(
            forged(like=like), tmp_path / "bad.gguf", tensors={"token_embd.weight": poisoned, "output.weight": table}
        ),
        device,
    )
    sequence, tokens = model.sequence(), some_tokens(30)
    sequence.feed(tokens[:-1])
    with pytest.raises(pyinfer.NumericalError):
        sequence.feed([*some_tokens(600), 2])
    np.testing.assert_allclose(sequence.feed(tokens[-1:]), model.logits(tokens)[-1], atol=1e-5)


@pytest.mark.parametrize("like", ARCHITECTURE_SHAPES)
def test_a_tied_file_equals_one_with_a_copy(forged, tmp_path, like):
    path = forged(like=like, quant="F16")
    table = floats_of(path, "token_embd.weight")
    tied, copied = (
        rewrite(path, tmp_path / f"{index}.gguf", tensors={"token_embd.weight": table, "output.weight": output})
        for index, output in enumerate([None, table])
    )
    np.testing.assert_array_equal(*(pyinfer.load(file, "cpu").logits(some_tokens(9)) for file in (tied, copied)))


def test_an_architecture_from_outside_the_package(each_device, tmp_path, monkeypatch):
    def build(model: pyinfer.Builder) -> None:
        x = model.embed()
        for _ in model.blocks():
            normalized = model.norm("attn_norm", x)
            x = model.add("attn_residual", x, model.attention(normalized, model.rope()))
            x = model.add("out", x, model.feed_forward(normalized, "gelu"))
        model.logits(model.norm("output_norm", x))

    monkeypatch.setattr(models, "_registered", {})
    pyinfer.register_architecture("parallel", build)
    path, tokens = (
        forge(replace(tiny_shape(quant="F16"), architecture="parallel"), tmp_path / "parallel.gguf"),
        some_tokens(7),
    )
    trace = pyinfer.load(path, "reference").trace(tokens)
    np.testing.assert_allclose(
        trace["blk.0.ffn_up"], trace["blk.0.attn_norm"] @ floats_of(path, "blk.0.ffn_up.weight").T, atol=1e-5
    )
    assert median_error(pyinfer.load(path, each_device).logits(tokens), trace["logits"]) < LIMIT
