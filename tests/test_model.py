"""Whole models: the fused kernels, the cache, traces, and the promise of the same logits."""

import gc

import numpy as np
import pytest
from helpers import feed_in_chunks, floats_of, median_error, rewrite, row_errors, some_tokens

import pyinfer

FLOAT_LIMIT = 0.005
QUANTIZED_LIMIT = 0.03  # test_oracles.py has the tighter limits, which come from llama.cpp's own error
ODD = {"width": 96, "ffn": 200, "heads": 6, "kv_heads": 2, "head_dim": 24, "vocabulary": 389}
BIASES = (
    "attn_q.bias",
    "attn_k.bias",
    "attn_v.bias",
    "attn_output.bias",
    "ffn_gate.bias",
    "ffn_up.bias",
    "ffn_down.bias",
)


def assert_close(logits, exact, limit):
    """The limit is for the median row. No single row may stand out by much."""
    errors = row_errors(logits, exact)
    assert np.median(errors) < limit
    assert errors.max() < 2 * limit


@pytest.mark.parametrize(
    ("changes", "limit"),
    [({}, QUANTIZED_LIMIT), ({"quant": "F16", "optional": BIASES, **ODD}, FLOAT_LIMIT)],
    ids=["Q4_K_M", "odd-F16-with-biases"],
)
def test_any_chunking_matches_the_reference(each_tier_for_models, forged, changes, limit):
    """The chunks cross a step, a page, and the thresholds between kernels."""
    sizes = [1, 1, 3, 7, 64, 1, 178, 1, 1, 513, 1]
    tokens = some_tokens(sum(sizes))
    exact = pyinfer.load(forged(**changes), "reference").logits(tokens)
    with pyinfer.load(forged(**changes), each_tier_for_models) as model:
        logits, rows = feed_in_chunks(model, tokens, sizes)
        assert_close(logits, exact[rows], limit)
        assert_close(model.logits(tokens[:71]), exact[:71], limit)


def test_types_may_mix_within_a_fused_kernel(each_backend, forged, tmp_path):
    names = ("blk.0.attn_k.weight", "blk.1.ffn_up.weight")
    path = rewrite(forged(), tmp_path / "mixed.gguf", tensors={name: floats_of(forged(), name) for name in names})
    tokens = some_tokens(65)
    exact = pyinfer.load(path, "reference").logits(tokens)
    assert_close(pyinfer.load(path, each_backend).logits(tokens), exact, QUANTIZED_LIMIT)


@pytest.mark.parametrize("quant", ["Q4_K_M", "F16"])
def test_cpu_logits_are_the_same_bits_under_any_threads_and_chunking(each_cpu_tier, forged, quant):
    tokens = some_tokens(600)
    whole = pyinfer.load(forged(quant=quant), "cpu", threads=1).logits(tokens)
    for threads, sizes in [(2, [1] * 20 + [3, 5, 227, 2, 343]), (3, [600]), (5, [255, 1, 1, 343])]:
        logits, rows = feed_in_chunks(pyinfer.load(forged(quant=quant), "cpu", threads=threads), tokens, sizes)
        np.testing.assert_array_equal(logits, whole[rows])


def test_runs_repeat_bit_for_bit_over_used_cache_pages(each_backend, forged):
    with pyinfer.load(forged(), each_backend) as model:
        first = model.logits(some_tokens(71))
        model.logits(some_tokens(128, seed=1))
        np.testing.assert_array_equal(model.logits(some_tokens(71)), first)


def test_sequences_keep_caches_of_their_own(each_device, forged):
    model = pyinfer.load(forged(), each_device)
    texts, sequences = [some_tokens(6, seed) for seed in range(3)], [model.sequence() for _ in range(3)]
    together = [
        [sequence.feed(text[i : i + 1]) for sequence, text in zip(sequences, texts, strict=True)] for i in range(6)
    ]
    for index, text in enumerate(texts):
        np.testing.assert_array_equal(np.array(together)[:, index], feed_in_chunks(model, text, [1] * 6)[0])
        assert len(sequences[index]) == 6


@pytest.mark.parametrize("count", [1, 71, 150])
def test_a_trace_shows_every_node_and_changes_nothing(each_backend, forged, count):
    tokens = some_tokens(count)
    exact = pyinfer.load(forged(), "reference").trace(tokens)
    with pyinfer.load(forged(), each_backend) as model:
        trace = model.trace(tokens)
        np.testing.assert_array_equal(trace["logits"], model.logits(tokens))
        for name, value in model.trace(tokens, "blk.1.ffn_[gu]*").items():
            np.testing.assert_array_equal(value, trace[name])
        assert list(trace) == list(model.graph["name"])
    for name, value in trace.items():
        assert value.dtype == np.float32
        assert median_error(value, exact[name]) < QUANTIZED_LIMIT, name


def test_nodes_mean_what_their_names_say(forged):
    trace = pyinfer.load(forged(), "reference").trace(some_tokens(5))
    for node, source in [("attn_q", "attn_norm"), ("attn_output", "attn"), ("ffn_down", "ffn_act")]:
        expected = trace[f"blk.1.{source}"] @ floats_of(forged(), f"blk.1.{node}.weight").T
        np.testing.assert_allclose(trace[f"blk.1.{node}"], expected, atol=1e-5)
    np.testing.assert_allclose(
        trace["blk.1.out"], trace["blk.0.out"] + trace["blk.1.attn_output"] + trace["blk.1.ffn_down"], atol=1e-5
    )


def test_an_unknown_node_suggests_the_nearest(model):
    with pytest.raises(pyinfer.InputError, match=r"blk\.1\.attn_norm"):
        model.trace([1], "blk.1.atn_norm")


def test_the_graph_is_a_structured_array(model):
    graph = model.graph
    assert (graph["name"][0], graph["name"][-1]) == ("token_embd", "logits")
    (row,) = graph[graph["name"] == "blk.1.attn_v"]
    assert row.item() == ("blk.1.attn_v", "linear", ("blk.1.attn_norm",), (128,), "Q6_K", "cpu")


def test_a_layer_is_five_kernels(each_backend, forged):
    model = pyinfer.load(forged(), each_backend)
    seconds = model.profile(lambda: model.logits([1]))
    roles = ["attn_q", "attn", "attn_output", "ffn_gate", "ffn_down"]
    assert [name for name in seconds if name.startswith("blk.0.")] == [f"blk.0.{role}" for role in roles]
    assert seconds["output"] > 0


def test_a_tied_file_equals_one_with_a_copy(forged, tmp_path):
    tied = forged(quant="F32", optional=())
    copied = rewrite(tied, tmp_path / "copied.gguf", tensors={"output.weight": floats_of(tied, "token_embd.weight")})
    np.testing.assert_array_equal(*(pyinfer.load(path, "cpu").logits(some_tokens(9)) for path in (tied, copied)))


def test_arrays_outlive_their_model(forged):
    with pyinfer.load(forged(), "cpu") as model:
        logits, sequence = model.logits([1, 2]), model.sequence()
        sequence.feed([1])
        expected = logits.copy()
    for use in (lambda: model.logits([1]), lambda: sequence.feed([1]), lambda: model.generate([1]), model.sequence):
        with pytest.raises(pyinfer.Error, match="closed"):
            use()
    model = sequence = None
    gc.collect()
    np.testing.assert_array_equal(logits, expected)
