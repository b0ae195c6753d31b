"""Tensors in their stored types."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _engine
from .arrays import Bytes, Floats
from .errors import InputError
from .host import default_threads


class WeightType(NamedTuple):
    name: str
    gguf_id: int
    block_weights: int
    block_bytes: int
    writable: bool
    repacked_bits: float
    """For each weight, in a device's memory."""


TYPES = {fields[0]: WeightType(*fields) for fields in _engine.formats()}


@functools.cache
def _load_grid(name: str) -> None:
    from gguf import quants

    codebook = getattr(quants, name)
    codebook.init_grid()
    _engine.set_grid(name, np.searchsorted(codebook.grid_map, codebook.grid).astype(np.uint8).tobytes())


def weight_type(name: str) -> WeightType:
    """Also makes the type ready for the engine to use."""
    if name not in TYPES:
        raise InputError(f"unknown weight type {name!r}; the types are {', '.join(TYPES)}")
    if name.startswith(("IQ1", "IQ2", "IQ3")):
        _load_grid("IQ1_S" if name == "IQ1_M" else name)
    return TYPES[name]


def quantize(array: ArrayLike, type: str) -> Bytes:
    """uint8 blocks of that type, with the same rows as `array`."""
    stored, weights = weight_type(type), np.asarray(array)
    if (
        weights.dtype.kind not in "fiuV"
        or weights.size == 0
        or weights.ndim == 0
        or weights.shape[-1] % stored.block_weights
    ):
        raise InputError(
            f"{type} takes numbers in rows of a multiple of {stored.block_weights}, "
            f"not {weights.dtype} {list(weights.shape)}"
        )
    with np.errstate(over="ignore"):  # the engine refuses infinities
        flat = np.require(weights, np.float32, ["C", "A"]).ravel()
    return _engine.quantize(type, flat, default_threads()).reshape(*weights.shape[:-1], -1)


def dequantize(blocks: Bytes, type: str) -> Floats:
    """The weights in `blocks`: uint8, with whole blocks along the last axis."""
    size = weight_type(type).block_bytes
    if (
        not isinstance(blocks, np.ndarray)
        or blocks.dtype != np.uint8
        or blocks.ndim == 0
        or blocks.size == 0
        or blocks.shape[-1] % size
    ):
        raise InputError(f"{type} blocks must be a uint8 array with rows of a multiple of {size} bytes")
    return _engine.dequantize(type, blocks.ravel(), default_threads()).reshape(*blocks.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Weight:
    type: str
    blocks: Bytes
    """[rows, bytes] or [experts, rows, bytes]; for one matrix that lies in evenly spaced runs, [runs, rows, bytes]."""

    @classmethod
    def of_floats(cls, values: ArrayLike) -> Weight:
        return cls("F32", np.array(values, np.float32, order="C", ndmin=1).view(np.uint8))

    @classmethod
    def quantized(cls, values: ArrayLike, type: str) -> Weight:
        return cls(type, quantize(values, type))

    @property
    def shape(self) -> tuple[int, ...]:
        stored = weight_type(self.type)
        return *self.blocks.shape[:-1], self.blocks.shape[-1] // stored.block_bytes * stored.block_weights

    def rows(self, first: int, count: int) -> Weight:
        """Those rows of each matrix, without a copy."""
        return Weight(self.type, self.blocks[..., first : first + count, :])

    def floats(self) -> Floats:
        return dequantize(self.blocks, self.type)
