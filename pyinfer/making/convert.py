"""Making a GGUF file from a Hugging Face checkpoint, or from another GGUF file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import models
from ..arrays import Bytes
from ..errors import InputError, ModelError
from ..gguf_file import GGUFFile
from ..weights import dequantize, quantize
from .checkpoint import Checkpoint
from .conversion import Conversion
from .mixes import Mix
from .vocabulary import vocabulary_metadata
from .writer import PendingTensor, write_gguf

VERSION = 1  # part of each cached conversion's name; raise it when the output changes
WEIGHTS_AT_ONCE = 1 << 20


def _requantized(tensor: PendingTensor, type: str) -> Iterator[Bytes]:
    row_bytes, step = replace(tensor, shape=tensor.shape[-1:]).size, max(1, WEIGHTS_AT_ONCE // tensor.shape[-1])
    for piece in tensor.pieces():
        rows = piece.reshape(-1, row_bytes)
        for first in range(0, len(rows), step):
            try:
                yield quantize(dequantize(rows[first : first + step], tensor.type), type)
            except InputError as error:
                raise ModelError(f"the tensor {tensor.name!r:.100} can't be quantized: {error}") from None


def _write(path: Path, metadata: Mapping[str, Any], tensors: list[PendingTensor], quant: str | None) -> None:
    """Without a `quant`, matrices keep their types."""
    mix = Mix(quant, {tensor.name: tensor.shape for tensor in tensors})
    for index, tensor in enumerate(tensors):
        type = mix.type_of(tensor.name) or tensor.type
        if type != tensor.type:
            tensors[index] = replace(tensor, type=type, data=partial(_requantized, tensor, type))
    write_gguf(path, {**metadata, **mix.metadata()}, tensors, "Quantizing" if quant else "Converting")


def start_conversion(checkpoint: Any) -> Conversion:
    """Needs only a `Checkpoint`'s `config` and `fail`."""
    known = {kind: name for name in models.architectures() for kind in getattr(models.find(name), "MODEL_TYPES", ())}
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in known:
        checkpoint.fail(f"the model type {kind!r} is not supported; pyinfer converts {', '.join(known)}")
    module = models.find(known[kind])
    conversion = Conversion(checkpoint, known[kind], getattr(module, "DEFAULTS", {}))
    module.convert(conversion)
    return conversion


def convert(folder: Path, path: Path, quant: str | None = None) -> None:
    checkpoint = Checkpoint(folder)
    try:
        conversion = start_conversion(checkpoint)
        architecture = conversion.architecture
        tensors = list(conversion.tensors())
        vocabulary = {tensor.name: tensor.shape[0] for tensor in tensors}["token_embd.weight"]
        metadata = {
            "general.architecture": architecture,
            **{f"{architecture}.{key}": value for key, value in conversion.settings.items()},
            **vocabulary_metadata(checkpoint, vocabulary, architecture),
        }
        _write(path, metadata, tensors, quant)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        checkpoint.fail(f"a setting or tensor is missing or invalid: {type(error).__name__}: {error}")


def requantize(source: Path, path: Path, quant: str) -> None:
    file = GGUFFile.open(source)
    file.get("general.architecture", str)
    weights = {name: file.tensor(name) for name in file.tensor_names}
    tensors = [
        PendingTensor(name, weight.type, weight.shape, partial(np.asarray, weight.blocks[None]))
        for name, weight in weights.items()
    ]
    _write(path, file.stored_metadata, tensors, quant)
