"""The container of saved traces and replays: safetensors, whose metadata names the format and holds JSON facts."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import Error, InputError
from ..files import atomically

VERSION = 1
MOST_HEADER_BYTES = 16 << 20
type Arrays = dict[str, NDArray[Any]]


def save(path: str | os.PathLike[str], kind: str, arrays: Arrays, facts: Mapping[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    metadata = {"format": f"pyinfer {kind}", "version": str(VERSION), "facts": json.dumps(facts)}
    try:
        with atomically(Path(path)) as partial:
            save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial, metadata)
    except (SafetensorError, OSError) as error:
        raise InputError(f"can't write {os.fspath(path)}: {error}") from None


def is_saved(path: str | os.PathLike[str]) -> bool:
    """Whether this is such a file, as opposed to a model."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(10)[8:] == b'{"'


@contextmanager
def reading(path: str | os.PathLike[str], kind: str) -> Iterator[tuple[Arrays, Any]]:
    """Gives the arrays and the facts. Whatever the block trips over in them is reported as damage to the file."""
    from safetensors import SafetensorError, safe_open

    try:
        if np.fromfile(path, "<u8", 1).sum() > MOST_HEADER_BYTES:
            raise InputError(
                f"it is another kind of file, or its header passes the limit of {MOST_HEADER_BYTES >> 20} MiB"
            )
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"pyinfer {kind}":
                raise InputError("it is another kind of file")
            if metadata["version"] != str(VERSION):
                raise InputError(f"it has version {metadata['version']!r:.20} of the format; upgrade pyinfer")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        yield arrays, json.loads(metadata["facts"])
    except (
        SafetensorError,
        Error,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"can't read {os.fspath(path)} as a pyinfer {kind}: {cause}") from None
