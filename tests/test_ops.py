"""Every op, weight type and tier against `reference`."""

import numpy as np
import pytest
from helpers import FLOAT_TYPES, outside_dequantize, random_matrix, row_errors

import pyinfer
from pyinfer import hardware
from pyinfer.graph import ACTIVATIONS, Graph
from pyinfer.runtime import Runtime
from pyinfer.weights import TYPES, Weight

FLOAT32_ERROR = 1e-5
HALF_ERROR = 1.5e-3  # operands rounded to 11 bits
BYTE_ERROR = 1e-2  # normal activations rounded to 8 bits in groups of 32 lose about 0.6%


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def worst_error(device, op, *arrays, **attributes):
    exact = pyinfer.run_op(op, *arrays, device="reference", **attributes)
    return row_errors(pyinfer.run_op(op, *arrays, device=device, **attributes), exact).max()


@pytest.mark.parametrize("type", TYPES)
def test_dequantize_equals_the_gguf_package(type):
    blocks = random_matrix(type, 6, 512)
    np.testing.assert_array_equal(pyinfer.dequantize(blocks, type), outside_dequantize(blocks, type))


@pytest.mark.parametrize("type", [name for name in TYPES if name not in FLOAT_TYPES])
def test_dequantize_any_bytes(type):
    blocks = np.random.default_rng(0).integers(0, 256, (500, TYPES[type].block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        exact = outside_dequantize(blocks, type)
    finite = np.isfinite(exact).all(axis=1)
    result = pyinfer.dequantize(blocks, type)
    np.testing.assert_array_equal(result[finite], exact[finite])
    assert not np.isfinite(result[~finite]).all(axis=1).any()


def test_every_half_converts():
    halves = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(pyinfer.dequantize(halves.view(np.uint8), "F16"), halves.view(np.float16))


@pytest.mark.parametrize("type", TYPES)
def test_embed(each_backend, type):
    blocks = random_matrix(type, 45, 512)
    result = pyinfer.run_op("embed", blocks, weight_type=type, device=each_backend)
    assert row_errors(result, outside_dequantize(blocks, type)).max() < FLOAT32_ERROR


@pytest.mark.parametrize("type", TYPES)
def test_linear(each_tier, type):
    """67 tokens are a full step and a rest of 3, which take different kernels. No size fills whole tiles."""
    columns = {1: 173, 32: 352, 64: 320, 256: 768}[TYPES[type].block_weights]
    matrix, bias = random_matrix(type, 203, columns), normal(203)
    limit = BYTE_ERROR if type not in FLOAT_TYPES else FLOAT32_ERROR if each_tier == "cpu" else HALF_ERROR
    for tokens in (1, 67):
        assert worst_error(each_tier, "linear", normal(tokens, columns), matrix, bias, weight_type=type) < limit


@pytest.mark.parametrize("type", TYPES)
def test_linear_over_a_long_prompt(each_backend, type):
    """Only feeding a sequence makes steps of more than 64 tokens, and Vulkan has a kernel for those alone."""
    columns = {1: 173, 32: 352, 64: 320, 256: 768}[TYPES[type].block_weights]
    x, matrix, graph = normal(150, columns), random_matrix(type, 208, columns), Graph()
    values = graph.linear("values", graph.embed("x", Weight.of_floats(x)), Weight(type, matrix))
    silent = graph.embed("silent", Weight.of_floats(np.zeros((150, 208))))
    graph.attention("mean of all rows", silent, silent, values, head_dim=104)
    runtime = Runtime(graph, hardware.candidates(each_backend)[0], 2, 150)
    mean = runtime.feed(runtime.open(), np.arange(150, dtype=np.int32))
    assert row_errors(mean, x.mean(axis=0) @ outside_dequantize(matrix, type).T) < BYTE_ERROR


@pytest.mark.parametrize("type", ["F16", "Q4_K"])
@pytest.mark.parametrize("magnitude", [1e-20, 1e7, 1e20])
def test_linear_has_no_range_trap(each_tier, type, magnitude):
    columns = {1: 173, 256: 768}[TYPES[type].block_weights]
    x, matrix = normal(71, columns) * np.float32(magnitude), random_matrix(type, 203, columns)
    assert worst_error(each_tier, "linear", x, matrix, np.zeros(203), weight_type=type) < BYTE_ERROR


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_linear_takes_weights_beyond_the_range_of_halves(each_backend, magnitude):
    assert (
        worst_error(each_backend, "linear", normal(64, 173), normal(203, 173) * magnitude, np.zeros(203)) < HALF_ERROR
    )


@pytest.mark.parametrize("type", ["Q4_0", "Q5_0", "Q8_0"])
def test_linear_does_not_saturate_on_extreme_codes(each_cpu_tier, type):
    for fill in (0x00, 0x7F, 0x80, 0xFF):
        blocks = np.full((40, 4, TYPES[type].block_bytes), fill, np.uint8)
        blocks[..., :2] = np.array([1], np.float16).view(np.uint8)
        matrix, x = blocks.reshape(40, -1), np.repeat([[1.0], [-1.0]], 128, axis=1)
        result = pyinfer.run_op("linear", x, matrix, weight_type=type)
        np.testing.assert_allclose(result, x @ outside_dequantize(matrix, type).T, rtol=1e-6)


def test_a_swapped_nibble_exceeds_the_tolerance():
    x, matrix = normal(4, 256), random_matrix("Q4_0", 32, 256)
    exact = pyinfer.run_op("linear", x, matrix, weight_type="Q4_0", device="reference")
    matrix[:, 5] = matrix[:, 5] << 4 | matrix[:, 5] >> 4
    assert row_errors(pyinfer.run_op("linear", x, matrix, weight_type="Q4_0"), exact).min() > BYTE_ERROR


@pytest.mark.parametrize("width", [7, 300])
def test_ops_on_rows(each_tier, width):
    a, b = normal(5, width) * 30, normal(5, width, seed=1)
    assert worst_error(each_tier, "norm", a, normal(width), epsilon=0.5) < FLOAT32_ERROR
    for activation in ACTIVATIONS:
        assert worst_error(each_tier, "glu", a, 9 * b, activation=activation) < FLOAT32_ERROR
    assert worst_error(each_tier, "glu", b[:, :1], a, activation="sigmoid") < FLOAT32_ERROR
    assert worst_error(each_tier, "add", a, b, scale=0.7) < FLOAT32_ERROR
    assert worst_error(each_tier, "scale", a, scale=-0.3) < FLOAT32_ERROR
    for x in (a, b, b / 1000):
        assert worst_error(each_tier, "scale", x, cap=30) < FLOAT32_ERROR
    assert worst_error(each_tier, "slice", a, first=2, width=4) == 0


@pytest.mark.parametrize("gains", [[], [normal(24)], [normal(72)]], ids=["none", "shared", "own"])
def test_norm_of_each_head(each_tier, gains):
    assert worst_error(each_tier, "norm", normal(5, 72), *gains, head_dim=24) < FLOAT32_ERROR


def test_route_breaks_ties_by_number(each_tier):
    logits = np.vstack([normal(4, 300), np.zeros(300)])
    result, exact = (
        pyinfer.run_op("route", logits, normal(300), chosen=8, device=device) for device in (each_tier, "reference")
    )
    np.testing.assert_allclose(result, exact, rtol=FLOAT32_ERROR)
    assert result[-1, :8].tolist() == list(range(8))


@pytest.mark.parametrize("type", ["F16", "MXFP4"])
@pytest.mark.parametrize("rows_for_a_token", [1, 3])
def test_experts(each_tier, type, rows_for_a_token):
    """Expert 0 takes every token, and expert 1 none."""
    logits = normal(71, 7) + np.array([99, -99, 0, 0, 0, 0, 0])
    arrays = (
        normal(71, 96 * rows_for_a_token),
        logits,
        random_matrix(type, 7 * 45, 96).reshape(7, 45, -1),
        normal(7, 45) / 4,
    )
    assert worst_error(each_tier, "experts", *arrays, chosen=3, weight_type=type) < (
        HALF_ERROR if type == "F16" else BYTE_ERROR
    )


def test_mix(each_tier):
    assert worst_error(each_tier, "mix", normal(5, 3 * 45), normal(5, 7), chosen=3) < FLOAT32_ERROR


def test_conv(each_tier):
    assert worst_error(each_tier, "conv", normal(130, 300), normal(4, 300)) < FLOAT32_ERROR


@pytest.mark.parametrize("head_dim", [16, 128])
def test_delta(each_tier, head_dim):
    inputs = normal(130, 10 * head_dim), 4 * normal(130, 6), normal(130, 6, seed=1)
    assert (
        worst_error(each_tier, "delta", *inputs, -np.geomspace(0.01, 5, 6), normal(6), head_dim=head_dim)
        < FLOAT32_ERROR
    )


@pytest.mark.parametrize("split_halves", [False, True])
@pytest.mark.parametrize("pairs", [12, 5])
def test_rope(each_tier, split_halves, pairs):
    frequencies = 1e4 ** -np.linspace(0, 1, pairs)
    assert (
        worst_error(each_tier, "rope", normal(70, 72), frequencies, head_dim=24, split_halves=split_halves)
        < FLOAT32_ERROR
    )


def test_rope_is_exact_at_late_positions():
    assert worst_error("cpu", "rope", normal(140_000, 8), [1.0, 0.3, 0.01, 0.001], head_dim=8) < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "head_dim"),
    [(1, 4, 2, 64), (65, 3, 3, 40), (70, 9, 3, 64), (17, 2, 1, 512), (577, 8, 1, 32)],
)
def test_attention(each_tier, tokens, heads, kv_heads, head_dim):
    q, k, v = (normal(tokens, count * head_dim, seed=seed) for seed, count in enumerate((heads, kv_heads, kv_heads)))
    assert worst_error(each_tier, "attention", q, k, v, head_dim=head_dim) < HALF_ERROR


@pytest.mark.parametrize(("tokens", "window"), [(70, 1), (70, 16), (833, 300)])
def test_attention_with_a_window_a_cap_and_sinks(each_tier, tokens, window):
    q, k, v = 2 * normal(tokens, 128), normal(tokens, 64, seed=1), normal(tokens, 64, seed=2)
    assert worst_error(each_tier, "attention", q, k, v, normal(4), head_dim=32, window=window, cap=3.0) < HALF_ERROR


def test_attention_over_values_of_very_different_sizes(each_tier):
    v = normal(192, 64, seed=2) * np.random.default_rng(0).permutation(np.geomspace(1e-6, 1e6, 192))[:, None]
    assert worst_error(each_tier, "attention", normal(192, 128), normal(192, 64, seed=1), v, head_dim=64) < HALF_ERROR


def test_attention_has_no_range_trap(each_tier):
    q, k, v = normal(70, 576) * 1e-7, normal(70, 192, seed=1) * 1e7, normal(70, 192, seed=2) * 1e7
    assert worst_error(each_tier, "attention", q, k, v, head_dim=64) < HALF_ERROR


@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "cause"),
    [
        ("softmax", [normal(2, 8)], {}, "unknown op"),
        ("add", [normal(2, 8), normal(3, 8)], {}, "same tokens"),
        ("add", [normal(2, 8), normal(2, 9)], {}, "differ in width"),
        ("linear", [normal(2, 8), normal(4, 9)], {}, "doesn't fit"),
        ("norm", [normal(2, 8), normal(7)], {}, "a gain for each column"),
        ("attention", [normal(2, 12)] * 3, {"head_dim": 12}, "multiple of 8"),
        ("attention", [normal(2, 24), normal(2, 16), normal(2, 16)], {"head_dim": 8}, "multiple of the key heads"),
        ("scale", [normal(2, 8)], {"factor": 2}, "factor"),
    ],
)
def test_bad_arguments_are_named(op, arrays, attributes, cause):
    with pytest.raises(pyinfer.InputError, match=cause):
        pyinfer.run_op(op, *arrays, **attributes)
