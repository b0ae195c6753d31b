"""GGUF files with real models' shapes and random weights, for benchmarks and tests.

They load in other engines too, so speed and logits can be compared on the same bytes. Their text means nothing.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import models
from ..arrays import Bytes
from ..builder import Builder
from ..errors import InputError
from ..gguf_file import GGUFFile
from ..text.encoders import SPACE_MARK, Kind
from ..weights import Weight, dequantize, quantize, weight_type
from .mixes import Mix
from .shapes import SHAPES, Shape
from .writer import PendingTensor, write_gguf

POOL_WEIGHTS = 1 << 22  # a larger tensor repeats this many random weights, from random starts
# Gains that push one kind of activation past 65504, the largest half.
OUTLIERS = {
    "ffn": dict.fromkeys(["ffn_gate", "ffn_up", "ffn_gate_exps", "ffn_up_exps"], 2.0**10),
    "values": {"attn_v": 2.0**17},
}


def metadata_of(shape: Shape) -> dict[str, Any]:
    settings = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn,
        "rope.freq_base": shape.rope_base,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **shape.settings,
    }
    if shape.period:
        settings["attention.sliding_window_pattern"] = np.arange(1, shape.layers + 1) % shape.period != 0
    words = [SPACE_MARK, *(f"{SPACE_MARK}w{index}" for index in range(shape.vocabulary - 260))]
    kinds = [Kind.UNKNOWN, Kind.CONTROL, Kind.CONTROL, *[Kind.BYTE] * 256, *[Kind.NORMAL] * len(words)]
    return {
        "general.architecture": shape.architecture,
        "general.name": "random weights",
        **{f"{shape.architecture}.{key}": value for key, value in settings.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words],
        "tokenizer.ggml.scores": np.zeros(shape.vocabulary, np.float32),
        "tokenizer.ggml.token_type": np.array(kinds, np.int32),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


class _Survey(Builder):
    """Builds an architecture over no weights, to learn which tensors it asks for."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(GGUFFile(Path("forged"), metadata_of(shape), {}), shape.architecture)
        self._shape = shape
        self.shapes: dict[str, tuple[int, ...]] = {}

    def has(self, tensor: str) -> bool:
        return tensor.removeprefix("/") in self._shape.optional

    def weight(self, tensor: str, *shape: int | None) -> Weight:
        *rows, columns = self.shapes[self.name(tensor)] = tuple(size or self._shape.vocabulary for size in shape)
        return Weight("F32", np.broadcast_to(np.ones(columns, np.float32).view(np.uint8), (*rows, 4 * columns)))


def random_blocks(type: str, count: int, spread: float, rng: np.random.Generator) -> Bytes:
    """`count` valid blocks, one a row, whose weights have a mean near 0 and about that standard deviation."""
    stored = weight_type(type)
    if stored.writable:
        return quantize(rng.standard_normal((count, stored.block_weights), np.float32) * np.float32(spread), type)
    # Of random bytes, those blocks whose scales happen to come nearest.
    blocks = rng.integers(0, 256, (32 * count, stored.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        misses = np.abs(np.log(dequantize(blocks, type).std(axis=1) / spread))
    return blocks[np.sort(np.argsort(misses)[:count])]


def random_matrix(type: str, rows: int, columns: int, seed: int = 0) -> Bytes:
    """Blocks, a row of the matrix in each row. It keeps the size of what it multiplies."""
    count = rows * columns // weight_type(type).block_weights
    return random_blocks(type, count, columns**-0.5, np.random.default_rng(seed)).reshape(rows, -1)


def _vector_distribution(name: str, length: int) -> tuple[float, float]:
    """The mean and the standard deviation."""
    if "gate_inp_shexp" in name:
        return 0, length**-0.5
    if name.endswith("bias"):
        return 0, 0.1
    return -0.5 if name.endswith("ssm_a") else 1, 0.1


def _random_data(
    name: str, type: str, size: tuple[int, ...], gain: float, seed: int, pools: dict[Any, Bytes]
) -> Iterator[Bytes]:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(size) == 1 or name.endswith(("bias", "norm.weight")):
        mean, spread = _vector_distribution(name, size[0])
        yield (gain * rng.normal(mean, spread, size)).astype(np.float32).view(np.uint8)
        return
    block_weights, spread = weight_type(type).block_weights, gain / math.sqrt(size[-1])
    left, pool_blocks = math.prod(size) // block_weights, POOL_WEIGHTS // block_weights
    if left < pool_blocks // 4:
        yield random_blocks(type, left, spread, rng)
        return
    if (type, spread) not in pools:
        pools[type, spread] = random_blocks(type, pool_blocks, spread, rng)
    while left:
        yield (part := pools[type, spread][rng.integers(pool_blocks // 2) :][:left])
        left -= len(part)


def forged_tensors(shape: Shape, seed: int = 0) -> list[PendingTensor]:
    survey = _Survey(shape)
    models.find(shape.architecture).build(survey)
    mix, pools = Mix(shape.quant, survey.shapes), dict[Any, Bytes]()
    tensors = []
    for name, size in survey.shapes.items():
        type, gain = mix.type_of(name) or "F32", shape.gains.get(name.removesuffix(".weight").split(".")[-1], 1)
        tensors.append(
            PendingTensor(name, type, size, functools.partial(_random_data, name, type, size, gain, seed, pools))
        )
    return tensors


def forge(shape: Shape | str, path: Path, seed: int = 0) -> Path:
    if isinstance(shape, str):
        if shape not in SHAPES:
            raise InputError(f"unknown shape {shape!r}; the shapes are {', '.join(SHAPES)}")
        shape = SHAPES[shape]
    write_gguf(path, metadata_of(shape), forged_tensors(shape, seed), "Forging")
    return path
