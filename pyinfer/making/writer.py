"""Writes a GGUF file a tensor at a time. The file appears whole or not at all."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Bytes
from ..errors import ModelError
from ..files import atomically
from ..progress import progress
from ..weights import weight_type

ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBER_TYPES = {
    "uint8": 0,
    "int8": 1,
    "uint16": 2,
    "int16": 3,
    "uint32": 4,
    "int32": 5,
    "float32": 6,
    "bool": 7,
    "uint64": 10,
    "int64": 11,
    "float64": 12,
}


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


def _string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(8, "little") + encoded


def _value(value: Any) -> bytes:
    """NumPy values keep their types. Python's get 32 bits, and a lone int is unsigned if it can be."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic):
        integer = "uint32" if numbers.ndim == 0 and value >= 0 else "int32"
        numbers = np.asarray(value, {"b": "bool", "f": "float32"}.get(numbers.dtype.kind, integer))
    kind = NUMBER_TYPES[numbers.dtype.name]
    return (
        struct.pack("<IIQ", ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
    ) + numbers.tobytes()


def _header(metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]) -> Iterator[bytes]:
    """The gguf package's writer would take longer over a vocabulary than quantizing a small model takes."""
    entries = [_string(key) + _value(value) for key, value in metadata.items() if key != "general.alignment"]
    yield struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(entries))
    yield from entries
    offset = 0
    for tensor in tensors:
        fields = (len(tensor.shape), *reversed(tensor.shape), weight_type(tensor.type).gguf_id, offset)
        yield _string(tensor.name) + struct.pack(f"<I{len(tensor.shape)}QIQ", *fields)
        offset += tensor.size + -tensor.size % ALIGNMENT


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], description: str) -> None:
    total = sum(tensor.size for tensor in tensors)
    with atomically(path) as partial, progress(description) as report, partial.open("wb") as out:
        out.writelines(_header(metadata, tensors))
        for tensor in tensors:
            out.write(bytes(-out.tell() % ALIGNMENT))
            written = 0
            for piece in tensor.pieces():
                written += out.write(piece.data)
                report(min(1, out.tell() / total))
            if written != tensor.size:
                raise ModelError(
                    f"the tensor {tensor.name!r} has {written} bytes, where its shape implies {tensor.size}"
                )
        out.write(bytes(-out.tell() % ALIGNMENT))
