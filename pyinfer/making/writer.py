"""Writes a GGUF file a tensor at a time. The file appears whole or not at all."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Bytes
from ..progress import progress
from ..weights import weight_type


@dataclass(frozen=True)
class PendingTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    data: Callable[[], Iterable[NDArray[Any]]]
    """Gives the tensor in pieces, when its turn comes: arrays of any shape, whose bytes are the stored ones."""

    @classmethod
    def of_floats(cls, name: str, values: NDArray[Any]) -> PendingTensor:
        floats = values.astype(np.float32)
        return cls(name, "F32", values.shape, lambda: [floats])

    def pieces(self) -> Iterator[Bytes]:
        return (piece.ravel().view(np.uint8) for piece in self.data())

    @property
    def size(self) -> int:
        stored = weight_type(self.type)
        return math.prod(self.shape) // stored.block_weights * stored.block_bytes


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Gives a temporary path, which takes the place of `path` if nothing goes wrong."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _typed(value: Any) -> tuple[Any, Any, Any]:
    """A value, its GGUF type, and its items' type. NumPy values keep theirs; a Python int is unsigned if it can be."""
    from gguf import GGUFValueType

    if isinstance(value, np.ndarray | np.generic):
        kind = GGUFValueType[value.dtype.name.upper()]
        return (value.tolist(), GGUFValueType.ARRAY, kind) if value.ndim else (value.item(), kind, None)
    return value, GGUFValueType.UINT32 if type(value) is int and value >= 0 else GGUFValueType.get_type(value), None


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], description: str) -> None:
    from gguf import GGMLQuantizationType, GGUFWriter

    with atomically(path) as partial, progress(description) as report:
        with closing(GGUFWriter(partial, metadata["general.architecture"])) as writer:
            for key, value in metadata.items():
                is_empty = isinstance(value, list | np.ndarray) and len(value) == 0
                if key not in ("general.architecture", "general.alignment") and not is_empty:
                    writer.add_key_value(key, *_typed(value))
            for tensor in tensors:
                stored = GGMLQuantizationType(weight_type(tensor.type).gguf_id)
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, stored)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        total = sum(tensor.size for tensor in tensors)
        with partial.open("ab") as out:
            for tensor in tensors:
                writer.write_padding(out, out.tell())
                for piece in tensor.pieces():
                    out.write(piece.data)
                    report(min(1, out.tell() / total))
            writer.write_padding(out, out.tell())
