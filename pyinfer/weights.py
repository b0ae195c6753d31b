"""Tensors in their stored types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _engine
from .arrays import Bytes, Floats
from .errors import InputError


class WeightType(NamedTuple):
    name: str
    gguf_id: int
    block_weights: int
    block_bytes: int


TYPES = {fields[0]: WeightType(*fields) for fields in _engine.formats()}


def weight_type(name: str) -> WeightType:
    if name not in TYPES:
        raise InputError(f"unknown weight type {name!r}; the types are {', '.join(TYPES)}")
    return TYPES[name]


def dequantize(blocks: Bytes, type: str) -> Floats:
    """The weights in `blocks`: uint8, with whole blocks along the last axis."""
    if not isinstance(blocks, np.ndarray) or blocks.dtype != np.uint8 or blocks.ndim == 0 or blocks.size == 0:
        raise InputError("blocks must be a uint8 array that isn't empty")
    rows = np.ascontiguousarray(blocks).reshape(-1, blocks.shape[-1])
    return _engine.dequantize(weight_type(type).name, rows).reshape(*blocks.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Weight:
    type: str
    blocks: Bytes

    @classmethod
    def of_floats(cls, values: ArrayLike) -> Weight:
        return cls("F32", np.array(values, np.float32, order="C", ndmin=1).view(np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        stored = weight_type(self.type)
        return *self.blocks.shape[:-1], self.blocks.shape[-1] // stored.block_bytes * stored.block_weights

    def floats(self) -> Floats:
        return dequantize(self.blocks, self.type)
