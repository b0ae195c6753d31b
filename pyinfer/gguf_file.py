"""A GGUF file's metadata and tensors, checked as they are asked for."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _engine
from .arrays import Bytes, Floats
from .errors import ModelError, UnknownNameError
from .weights import TYPES, Weight

_TYPE_NAMES = {stored.gguf_id: stored.name for stored in TYPES.values()}
SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


def shard_names(name: str) -> list[str]:
    """The names of all of a model's shards, given any one; or just `name`."""
    shard = SHARD_NAME.fullmatch(name)
    return (
        [f"{shard['stem']}-{number + 1:05}-of-{shard['count']}.gguf" for number in range(int(shard["count"]))]
        if shard
        else [name]
    )


class GGUFFile:
    """Remembers what was read, so that a model can be refused if it has parts that nothing understood."""

    def __init__(self, path: Path, metadata: dict[str, Any], tensors: dict[str, tuple[int, Bytes | None]]) -> None:
        self.path = path
        self.stored_metadata = metadata
        """With each number in the NumPy type that the file gives it."""
        self.metadata = {
            key: value.item() if isinstance(value, np.generic) else value for key, value in metadata.items()
        }
        self._tensors = tensors
        self.unread_keys = set(metadata)
        self.unread_tensors = set(tensors)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> GGUFFile:
        """Any shard of a split model opens the whole."""
        file = cls._open_one(path)
        count = file.get("split.count", int, 1)
        if count <= 1:
            return file
        name = SHARD_NAME.fullmatch(file.path.name)
        if not name or int(name["count"]) != count:
            file.fail(f"this is one of {count} shards, so its name must end like -00001-of-{count:05}.gguf")
        first, *rest = (cls._open_one(file.path.with_name(shard)) for shard in shard_names(file.path.name))
        for number, shard in enumerate([first, *rest]):
            if shard.get("split.no", int) != number or (
                shard is not first and first._tensors.keys() & shard._tensors.keys()
            ):
                shard.fail(f"this is not shard {number + 1} of the same model")
            first._tensors |= shard._tensors
        if len(first._tensors) != first.get("split.tensors.count", int):
            first.fail(f"the shards have {len(first._tensors)} tensors, not {first.metadata['split.tensors.count']}")
        return cls(
            first.path,
            {key: value for key, value in first.stored_metadata.items() if not key.startswith("split.")},
            first._tensors,
        )

    @classmethod
    def _open_one(cls, path: str | os.PathLike[str]) -> GGUFFile:
        try:
            entries, tensors = _engine.read_gguf(os.fsencode(path))
        except ModelError as error:
            raise ModelError(f"{os.fspath(path)}: {error}") from None
        file = cls(Path(path), dict(entries), {name: (type_id, blocks) for name, type_id, blocks in tensors})
        for kind, items in (("metadata key", entries), ("tensor", tensors)):
            for name, count in Counter(item[0] for item in items).most_common(1):
                if count > 1:
                    file.fail(f"the {kind} {name!r:.100} appears twice")
        return file

    def fail(self, message: str) -> NoReturn:
        raise ModelError(f"{self.path}: {message}") from None

    def optional[T](self, key: str, kind: type[T]) -> T | None:
        self.unread_keys.discard(key)
        value: Any = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and ((isinstance(value, float) and not math.isfinite(value)) or type(value) is not kind):
            self.fail(f"the metadata {key!r} should be a valid {kind.__name__}, but is {value!r:.60}")
        return value

    def get[T](self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.optional(key, kind)
        if value is not None:
            return value
        return default if default is not None else self.fail(f"the metadata {key!r} is missing")

    def numbers(self, key: str, count: int, default: float) -> NDArray[Any]:
        values = self.optional(key, np.ndarray)
        if values is not None and len(values) != count:
            self.fail(f"the metadata {key!r} has {len(values)} items, not {count}")
        return np.full(count, default) if values is None else values

    @property
    def tensor_names(self) -> list[str]:
        return list(self._tensors)

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str) -> Weight:
        if name not in self._tensors:
            self.fail(f"the tensor {name!r} is missing")
        self.unread_tensors.discard(name)
        type_id, blocks = self._tensors[name]
        if blocks is None:
            self.fail(f"the tensor {name!r} has {_describe_type(type_id)}; pyinfer reads {', '.join(TYPES)}")
        return Weight(_TYPE_NAMES[type_id], blocks)


def _describe_type(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    names = {known.value: known.name for known in GGMLQuantizationType}
    return f"the type {names[type_id]} (id {type_id})" if type_id in names else f"the unknown type id {type_id}"


class Weights(Mapping[str, Floats]):
    """A file's tensors by name, each turned into float32 when it is asked for."""

    def __init__(self, file: GGUFFile) -> None:
        self._file = file

    def __getitem__(self, name: str) -> Floats:
        if name not in self:
            raise UnknownNameError(name, self, "tensor")
        return self._file.tensor(name).floats()

    def __contains__(self, name: Any) -> bool:
        return self._file.has_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.tensor_names)

    def __len__(self) -> int:
        return len(self._file.tensor_names)
