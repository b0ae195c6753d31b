"""The conformance suite on every tier, and what only single ops can show."""

import numpy as np
import pytest
from helpers import FLOAT_TYPES, outside_dequantize, row_errors

import pyinfer
from pyinfer.making.forge import random_matrix
from pyinfer.testing.conformance import BYTE_ERROR, FLOAT32_ERROR, normal, op_cases
from pyinfer.weights import TYPES


def worst_error(device, op, *arrays, **attributes):
    exact = pyinfer.run_op(op, *arrays, device="reference", **attributes)
    return row_errors(pyinfer.run_op(op, *arrays, device=device, **attributes), exact).max()


@pytest.mark.parametrize("case", op_cases(), ids=lambda case: case.name)
def test_conformance(each_tier, case):
    fault = case.fault_on(each_tier)
    assert not fault, fault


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


@pytest.mark.parametrize(("type", "limit"), [("F32", FLOAT32_ERROR), ("F16", 2.0**-12), ("BF16", 2.0**-12)])
def test_the_cpu_loses_less_than_rounding_to_halves_would(each_cpu_tier, type, limit):
    matrix = random_matrix(type, 203, 173)
    assert worst_error("cpu", "linear", normal(67, 173), matrix, weight_type=type) < limit


def test_sums_of_16_bit_products_do_not_overflow(each_cpu_tier):
    x = np.vstack([np.ones(384), -np.ones(384), np.eye(384)[5], np.sign(normal(384))])
    result = pyinfer.run_op("linear", x, pyinfer.quantize(x, "F16"), weight_type="F16")
    np.testing.assert_allclose(result, x @ x.T, rtol=1e-3, atol=0.01)


@pytest.mark.parametrize(("type", "scale_at"), [("Q4_0", 0), ("Q5_0", 0), ("Q6_K", 208), ("Q8_0", 0)])
def test_linear_does_not_saturate_on_extreme_codes(each_cpu_tier, type, scale_at):
    for fill in (0x00, 0x7F, 0x80, 0xFF):
        blocks = np.full((40, 4, TYPES[type].block_bytes), fill, np.uint8)
        blocks[..., scale_at : scale_at + 2] = np.array([1], np.float16).view(np.uint8)
        matrix = blocks.reshape(40, -1)
        x = np.tile([[1.0], [-1.0]], (25, 4 * TYPES[type].block_weights))  # fills large tiles, and leaves a small one
        result = pyinfer.run_op("linear", x, matrix, weight_type=type)
        np.testing.assert_allclose(result, x @ outside_dequantize(matrix, type).T, rtol=1e-6)


@pytest.mark.parametrize("type", TYPES)
def test_a_token_gets_the_same_bits_alone_and_among_many(each_cpu_tier, type):
    x, matrix = normal(55, 768), random_matrix(type, 40, 768)
    alone = [pyinfer.run_op("linear", row[None], matrix, weight_type=type)[0] for row in x[::9]]
    np.testing.assert_array_equal(pyinfer.run_op("linear", x, matrix, weight_type=type)[::9], alone)


def test_a_swapped_nibble_exceeds_the_tolerance():
    x, matrix = normal(4, 256), random_matrix("Q4_0", 32, 256)
    exact = pyinfer.run_op("linear", x, matrix, weight_type="Q4_0", device="reference")
    matrix[:, 5] = matrix[:, 5] << 4 | matrix[:, 5] >> 4
    assert row_errors(pyinfer.run_op("linear", x, matrix, weight_type="Q4_0"), exact).min() > BYTE_ERROR


def test_route_breaks_ties_by_number(each_tier):
    assert pyinfer.run_op("route", np.zeros((1, 300)), chosen=8, device=each_tier)[0, :8].tolist() == list(range(8))


def test_rope_is_exact_at_late_positions():
    assert worst_error("cpu", "rope", normal(140_000, 8), [1.0, 0.3, 0.01, 0.001], head_dim=8) < FLOAT32_ERROR


def test_a_graph_runs_on_the_callers_arrays(each_device):
    graph, x, matrix = pyinfer.Graph(), normal(5, 64), normal(8, 64)
    normalized = graph.norm("norm", graph.input("x", x), epsilon=0)
    graph.linear("y", normalized, pyinfer.Weight.quantized(matrix, "F16"))
    trace = pyinfer.run_graph(graph, each_device)
    assert list(trace) == ["x", "norm", "y"]
    assert row_errors(trace["y"], x / np.sqrt(np.mean(x * x, axis=1, keepdims=True)) @ matrix.T).max() < 1e-3
    with pytest.raises(pyinfer.InputError, match="of_floats"):
        graph.norm("again", normalized, np.ones(64))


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
