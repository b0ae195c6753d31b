"""Bad files and arguments give a pyinfer.Error that names the cause."""

import struct

import numpy as np
import pytest
from helpers import rewrite

import pyinfer
from pyinfer.gguf_file import GGUFFile


def refusal(path):
    with pytest.raises(pyinfer.ModelError) as caught:
        pyinfer.load(path, "cpu")
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.fixture
def written(tmp_path):
    def write(content):
        path = tmp_path / "model.gguf"
        path.unlink(missing_ok=True)  # an earlier model may still have it mapped
        path.write_bytes(content)
        return path

    return write


def test_a_missing_file():
    assert "No such file" in refusal("models/missing.gguf")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"tjgg\3\0\0\0", "before GGUF"),
        (struct.pack("<Q", 2) + b"{}", "safetensors"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "limit"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**64 - 1), "cut off"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "'general.architecture' is missing"),
    ],
)
def test_what_is_not_a_model(written, content, cause):
    assert cause in refusal(written(content))


def test_a_cut_off_file(forged, written):
    whole = forged().read_bytes()
    for size in [*range(4, 400, 7), *np.geomspace(400, len(whole) - 64, 40).astype(int)]:
        assert f"cut off: it has {size} bytes" in refusal(written(whole[:size]))
    assert str(len(whole)) in refusal(written(whole[:-1000]))


def patch_tensor(content, name, field, value):
    """Overwrites a field of a two-dimensional tensor's description."""
    offset, layout = {"columns": (4, "<Q"), "type": (20, "<I"), "offset": (24, "<Q")}[field]
    patched = bytearray(content)
    struct.pack_into(layout, patched, content.index(name.encode()) + len(name) + offset, value)
    return patched


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("type", 999, "unknown type id 999"),
        ("type", 26, "type I32"),
        ("columns", 100, "blocks don't divide"),
        ("columns", 2**63, "impossible shape"),
        ("offset", 32, "overlaps"),
        ("offset", 2**64 - 32, "invalid offset"),
        ("offset", 3, "invalid offset"),
    ],
)
def test_a_bad_tensor_is_named(forged, written, field, value, cause):
    message = refusal(written(patch_tensor(forged().read_bytes(), "blk.1.attn_k.weight", field, value)))
    assert cause in message
    assert "blk.1.attn_k.weight" in message


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.architecture": "clip"}, {}, "projector"),
        ({"general.type": "adapter"}, {}, "LoRA"),
        ({"llama.attention.head_count": np.array([4], np.int32)}, {}, "for layer 1"),
        ({"llama.block_count": None}, {}, "'llama.block_count' is missing"),
        ({"llama.block_count": "two"}, {}, "'llama.block_count' should be"),
        ({"llama.block_count": 1024}, {}, "'blk.2.attn_norm.weight' is missing"),
        ({"llama.block_count": 2**30}, {}, "the limit is 1024"),
        ({"llama.block_count": 1}, {}, "has no place"),
        ({"llama.attention.head_count": 0}, {}, "must be positive"),
        ({"llama.feed_forward_length": 512}, {}, "has the shape [256, 256]"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "'spiral' is not supported"),
        ({"llama.rope.freq_base": float("nan")}, {}, "rope.freq_base"),
        ({"llama.residual_scale": 0.22}, {}, "'llama.residual_scale' = 0.2"),
        ({}, {"blk.0.ffn_up.weight": None}, "'blk.0.ffn_up.weight' is missing"),
        ({}, {"blk.0.adapter.weight": np.ones(4)}, "'blk.0.adapter.weight' has no place"),
    ],
)
def test_what_is_not_understood_is_refused(forged, tmp_path, metadata, tensors, cause):
    assert cause in refusal(rewrite(forged(), tmp_path / "changed.gguf", metadata, tensors))


def test_damaged_headers_load_or_raise_an_error(forged, written):
    whole, rng = forged().read_bytes(), np.random.default_rng(0)
    tensors_start = whole.index(b"token_embd.weight")
    places = [*range(800), *range(tensors_start - 150, tensors_start + 1300)]
    refused = 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.choice(places)] = rng.choice([0, 1, 9, 128, 255])
        try:
            with pyinfer.load(written(damaged), "cpu", threads=1) as model:
                assert np.isfinite(model.logits("w1")).all()
        except pyinfer.Error:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint64])
def test_settings_may_be_any_integer_type_or_arrays(forged, model, tmp_path, dtype):
    metadata = {"llama.attention.head_count_kv": np.array([2, 2], dtype), "llama.feed_forward_length": dtype(256)}
    twin = pyinfer.load(rewrite(forged(), tmp_path / "twin.gguf", metadata), "cpu")
    np.testing.assert_array_equal(twin.logits([1, 2]), model.logits([1, 2]))


def test_shards(forged, model, tmp_path):
    names, shards = (
        GGUFFile.open(forged()).tensor_names,
        [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)],
    )
    for number, shard in enumerate(shards):
        metadata = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(3),
            "split.tensors.count": np.int32(len(names)),
        }
        rewrite(forged(), shard, metadata, {name: None for index, name in enumerate(names) if index % 3 != number})
    for shard in shards:
        np.testing.assert_array_equal(pyinfer.load(shard, "cpu").logits([1, 2]), model.logits([1, 2]))
    for damage, cause in [(shards[2].unlink, "No such file"), (shards[2].touch, "empty")]:
        damage()
        with pytest.raises(pyinfer.ModelError, match=f"m-00003-of-00003.gguf: .*{cause}"):
            pyinfer.load(shards[0], "cpu")
    assert "one of 3 shards" in refusal(shards[0].rename(tmp_path / "renamed.gguf"))


def test_version_2_loads(forged, written, model):
    whole = forged().read_bytes()
    older = pyinfer.load(written(whole[:4] + struct.pack("<I", 2) + whole[8:]), "cpu")
    np.testing.assert_array_equal(older.logits([1, 2]), model.logits([1, 2]))


@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_a_custom_alignment_is_kept(tmp_path, alignment):
    import gguf

    arrays = {f"t{size}": np.arange(size, dtype=np.float32) for size in (1, 3, 17)}
    for padding in range(0, 70, 9):
        path = tmp_path / f"{padding}.gguf"
        writer = gguf.GGUFWriter(path, "x" * (1 + padding))
        writer.add_custom_alignment(alignment)
        for name, array in arrays.items():
            writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        for name, array in arrays.items():
            np.testing.assert_array_equal(GGUFFile.open(path).tensor(name).floats(), array)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([384], "384 is out of range"),
        ([-1], "-1 is out of range"),
        ([2**32 + 1], "out of range"),
        ([], "empty"),
        ([1.0], "integers"),
        ([[1]], "flat"),
    ],
)
def test_bad_tokens(model, tokens, cause):
    for call in (model.logits, model.trace, model.generate, model.sequence().feed):
        with pytest.raises(pyinfer.Error, match=cause):
            call(tokens)


def test_ids_of_any_integer_type_and_stride(model):
    expected = model.logits([1, 3, 5])
    for tokens in (np.arange(1, 6, dtype=np.uint8)[::2], np.array([5, 3, 1], ">i8")[::-1], (1, 3, 5), range(1, 6, 2)):
        np.testing.assert_array_equal(model.logits(tokens), expected)


@pytest.mark.parametrize("device", ["cuda", "vulkan:99", "qnn:dsp", "CPU"])
def test_a_device_that_is_not_there(forged, device):
    with pytest.raises(pyinfer.DeviceError, match=device):
        pyinfer.load(forged(), device)


@pytest.mark.parametrize("option", [{"threads": 0}, {"threads": "2"}, {"context": 0}, {"context": 2**40}], ids=str)
def test_a_bad_load_option_is_named(forged, option):
    with pytest.raises(pyinfer.InputError, match=next(iter(option))):
        pyinfer.load(forged(), **option)
