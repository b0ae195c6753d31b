"""GGUF files with real models' shapes and random weights, for benchmarks and tests.

They load in other engines too, so speed and logits can be compared on the same bytes. Their text means nothing.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import models
from ..arrays import Bytes
from ..errors import InputError
from ..gguf_file import GGUFFile
from ..models import Builder
from ..text.encoders import SPACE_MARK, Kind
from ..weights import Weight, dequantize, weight_type
from .mixes import matrix_type
from .writer import PendingTensor, write_gguf

POOL_WEIGHTS = 1 << 22  # a larger tensor repeats this many random weights, from random starts
# Gains that push one kind of activation past 65504, the largest half.
OUTLIERS = {"ffn": {"ffn_gate": 2.0**10, "ffn_up": 2.0**10}, "values": {"attn_v": 2.0**17}}


@dataclass(frozen=True)
class Shape:
    architecture: str
    quant: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    rope_base: float = 10000.0
    optional: tuple[str, ...] = ("output.weight",)
    """The endings of the optional tensors that it has."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    gains: Mapping[str, float] = field(default_factory=dict)
    """By role; they scale the weights."""

    def tiny(self) -> Shape:
        """The same features, at a size that runs in milliseconds."""
        return replace(self, layers=2, width=256, ffn=256, heads=4, kv_heads=2, head_dim=64, vocabulary=384)


SHAPES = {
    "smollm2-135m": Shape("llama", "Q8_0", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5, optional=()),
    "tinyllama-1.1b": Shape("llama", "F16", 22, 2048, 5632, 32, 4, 64, 32000, 2048),
    "llama-3.2-1b": Shape("llama", "Q4_K_M", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, optional=()),
    "llama-3.2-3b": Shape("llama", "Q4_K_M", 28, 3072, 8192, 24, 8, 128, 128256, 131072, 5e5, optional=()),
    "llama-2-7b": Shape("llama", "Q4_0", 32, 4096, 11008, 32, 32, 128, 32000, 4096),
    "llama-3.1-8b": Shape("llama", "Q4_K_M", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5),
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

    def has(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self._shape.optional)

    def weight(self, name: str, *shape: int | None) -> Weight:
        *rows, columns = self.shapes[name] = tuple(size or self._shape.vocabulary for size in shape)
        return Weight("F32", np.broadcast_to(np.ones(columns, np.float32).view(np.uint8), (*rows, 4 * columns)))


# Where a block keeps its half-precision scale, when that is not at its start.
_SCALE_OFFSETS = {"Q6_K": 208}


def random_blocks(type: str, count: int, spread: float, rng: np.random.Generator) -> Bytes:
    """`count` valid blocks, one a row, whose weights have a mean near 0 and about that standard deviation."""
    stored = weight_type(type)
    if stored.block_weights == 1:
        values = rng.standard_normal((count, 1), np.float32) * np.float32(spread)
        if type == "BF16":
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(np.float16 if type == "F16" else np.float32).view(np.uint8)
    blocks = rng.integers(0, 256, (count, stored.block_bytes), np.uint8)
    if type == "Q8_0":
        blocks[blocks == 128] = 0  # no quantizer writes -128
    if type in ("Q4_K", "Q5_K"):  # each group's minimum equals its scale, so that it is centred as a real one is
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    offset = _SCALE_OFFSETS.get(type, 0)
    factors = np.array(
        [{"Q4_K": [1, 7.5], "Q5_K": [1, 15.5]}.get(type, [1.0])]
    )  # a minimum of half the range centres them
    halves = blocks[:, offset : offset + 2 * factors.size]
    halves[:] = factors.astype(np.float16).view(np.uint8)
    scales = spread / dequantize(blocks[:1024], type).std() * rng.uniform(0.7, 1.3, (count, 1))
    halves[:] = (scales * rng.choice([-1, 1], (count, 1)) * factors).astype(np.float16).view(np.uint8)
    return blocks


def _random_data(name: str, type: str, size: tuple[int, ...], gain: float, seed: int) -> Iterator[Bytes]:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(size) == 1:
        yield rng.normal(0 if name.endswith("bias") else 1, 0.1, size).astype(np.float32).view(np.uint8)
        return
    block_weights = weight_type(type).block_weights
    left = math.prod(size) // block_weights
    pool = random_blocks(type, min(left, POOL_WEIGHTS // block_weights), gain / math.sqrt(size[-1]), rng)
    while left:
        start = 0 if left <= len(pool) else int(rng.integers(len(pool) // 2))
        yield (part := pool[start : start + left])
        left -= len(part)


def forged_tensors(shape: Shape, seed: int = 0) -> list[PendingTensor]:
    survey = _Survey(shape)
    models.find(shape.architecture).build(survey)
    tensors = []
    for name, size in survey.shapes.items():
        type = matrix_type(shape.quant, name, size, shape.layers, tied="output.weight" not in survey.shapes)
        gain = shape.gains.get(name.split(".")[-2], 1)
        tensors.append(PendingTensor(name, type, size, partial(_random_data, name, type, size, gain, seed)))
    return tensors


def forge(shape: Shape | str, path: Path, seed: int = 0) -> Path:
    if isinstance(shape, str):
        if shape not in SHAPES:
            raise InputError(f"unknown shape {shape!r}; the shapes are {', '.join(SHAPES)}")
        shape = SHAPES[shape]
    write_gguf(path, metadata_of(shape), forged_tensors(shape, seed), "Forging")
    return path
