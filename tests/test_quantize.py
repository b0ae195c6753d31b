"""Quantizing arrays and files."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest
from helpers import floats_of, median_error, outside_dequantize, rewrite, some_tokens

import pyinfer
from pyinfer.cli import main
from pyinfer.gguf_file import GGUFFile
from pyinfer.making.mixes import QUANTS
from pyinfer.weights import TYPES

WRITABLE = [name for name, stored in TYPES.items() if stored.writable]


def test_every_type_of_the_gguf_package_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} <= set(TYPES)


def round_trip(weights, type):
    return outside_dequantize(pyinfer.quantize(weights, type), type)


@pytest.fixture(scope="module")
def llama_cpp_round_trip(oracle):
    """Through the function that llama-quantize calls."""
    library = ctypes.CDLL(str(next(Path(oracle("llama_cpp").__file__).parent.glob("lib/*ggml-base*"))))

    def run(weights, type):
        stored, (rows, columns) = TYPES[type], weights.shape
        blocks = np.empty((rows, columns // stored.block_weights * stored.block_bytes), np.uint8)
        sizes = map(ctypes.c_int64, (0, rows, columns))
        library.ggml_quantize_chunk(stored.gguf_id, weights.ctypes, blocks.ctypes, *sizes, None)
        return outside_dequantize(blocks, type)

    return run


@pytest.mark.parametrize("type", WRITABLE)
def test_the_error_on_real_weights_is_no_worse_than_llama_cpps(real_model, llama_cpp_round_trip, type):
    for name in ("blk.0.ffn_down.weight", "blk.15.attn_q.weight", "blk.29.attn_v.weight"):
        weights = floats_of(real_model.path, name).reshape(-1, 256)
        assert np.linalg.norm(round_trip(weights, type) - weights) <= np.linalg.norm(
            llama_cpp_round_trip(weights, type) - weights
        )


@pytest.mark.parametrize("type", WRITABLE)
def test_flat_lopsided_and_tiny_rows(type):
    rows = np.array(
        [np.zeros(256), np.ones(256), -np.ones(256), np.linspace(3, 4, 256), np.eye(256)[7] * -5, np.full(256, 1e-40)]
    )
    assert np.abs(round_trip(rows, type) - rows).max() <= (1 if type == "MXFP4" else 0.7)  # it has 4 and 6, but no 5
    assert not round_trip(rows, type)[0].any()


def test_rows_are_kept():
    blocks = pyinfer.quantize(np.ones((2, 3, 512))[:, ::-1], "Q4_K")
    assert (blocks.dtype, blocks.shape, pyinfer.dequantize(blocks, "Q4_K").shape) == (
        np.uint8,
        (2, 3, 288),
        (2, 3, 512),
    )


def test_a_large_array_equals_its_rows():
    weights = np.random.default_rng(0).standard_normal((2200, 8000), np.float32)
    blocks = pyinfer.quantize(weights, "Q8_0")
    np.testing.assert_array_equal(blocks, [pyinfer.quantize(row, "Q8_0") for row in weights])
    np.testing.assert_array_equal(pyinfer.dequantize(blocks, "Q8_0"), outside_dequantize(blocks, "Q8_0"))


def test_halves_round_as_numpy_does():
    weights = (np.random.default_rng(0).standard_normal(100_000) * np.geomspace(1e-9, 1e4, 100_000)).astype(np.float32)
    np.testing.assert_array_equal(pyinfer.quantize(weights, "F16").view(np.float16), weights.astype(np.float16))


@pytest.mark.parametrize(
    ("weights", "type", "cause"),
    [
        (np.ones(100), "Q4_K", "multiple of 256"),
        (np.full(32, np.nan), "Q8_0", "not finite"),
        ([1e5], "F16", "too large"),
        (np.full(32, 1e9), "Q4_0", "too large"),
        (np.ones(256), "IQ2_XS", "not written"),
        (np.ones(32), "Q9", "unknown weight type"),
        (["a"] * 32, "Q8_0", "numbers"),
    ],
)
def test_what_cannot_be_quantized_is_named(weights, type, cause):
    with pytest.raises(pyinfer.InputError, match=cause):
        pyinfer.quantize(weights, type)


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("like", ["llama-3.1-8b", "qwen3.5-35b-a3b"])
def test_llama_cpp_runs_a_quantized_file(forged, llama_cpp_logits, tmp_path, like, quant):
    source, target, tokens = forged(like=like, quant="F32", ffn=352), tmp_path / "small.gguf", some_tokens(20)
    assert main(["quantize", str(source), str(target), quant.lower()]) == 0
    file = GGUFFile.open(target)
    assert quant.removesuffix("_M") in {file.tensor(name).type for name in file.tensor_names}
    logits = pyinfer.load(target, "reference").logits(tokens)
    assert median_error(llama_cpp_logits(target, tokens), logits) < 0.06
    assert (
        max(
            median_error(floats_of(target, name).ravel(), floats_of(source, name).ravel()) for name in file.tensor_names
        )
        < 0.15
    )


def test_metadata_keeps_its_types(forged, tmp_path):
    extra = {
        "a": np.int16(-3),
        "b": np.uint64(2**40),
        "c": np.float64(0.1),
        "d": np.array([1, 2], np.uint8),
        "e": ["é"],
    }
    source = rewrite(forged(), tmp_path / "source.gguf", extra)
    assert main(["quantize", str(source), str(tmp_path / "small.gguf"), "Q8_0"]) == 0
    assert repr({key: GGUFFile.open(tmp_path / "small.gguf").stored_metadata[key] for key in extra}) == repr(extra)


def test_nothing_is_overwritten_unasked_or_by_a_failure(forged, tmp_path, capsys):
    bad = rewrite(forged(), tmp_path / "bad.gguf", tensors={"output.weight": np.full((384, 256), np.inf)})
    target = tmp_path / "kept.gguf"
    target.write_bytes(b"precious")
    assert main(["quantize", str(forged()), str(target), "Q8_0"]) == 1
    assert main(["quantize", str(bad), str(target), "Q8_0", "--overwrite"]) == 1
    unasked, failed = capsys.readouterr().err.splitlines()
    assert "--overwrite" in unasked
    assert "'output.weight'" in failed
    assert (target.read_bytes(), len(list(tmp_path.iterdir()))) == (b"precious", 2)
    assert main(["quantize", str(forged()), str(target), "Q8_0", "--overwrite"]) == 0


def test_the_real_model_still_answers_when_quantized(real_model, tmp_path):
    assert (
        main(["convert", "HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "small.gguf"), "--quant", "Q4_K_M"]) == 0
    )
    with pyinfer.load(tmp_path / "small.gguf", "cpu") as model:
        assert "Paris" in model.chat("What is the capital of France?", temperature=0).text
