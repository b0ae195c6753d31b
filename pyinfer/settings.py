"""An architecture's settings in a GGUF file. Any may be given once, or as an array with an item for each layer."""

import math
from typing import Any

import numpy as np

from .gguf_file import GGUFFile

# Keys that only repeat what the tensors say, or describe training.
HARMLESS_KEYS = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout")


class ModelSettings:
    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file = file
        self.layer: int | None = None
        """The layer that is being built."""
        self._prefix = f"{architecture}."
        self.ignore(*HARMLESS_KEYS)

    def ignore(self, *keys: str) -> None:
        self.file.unread_keys -= {self._prefix + key for key in keys}

    def given(self, key: str) -> Any:
        """The value as the file has it, or None."""
        return self.file.metadata.get(self._prefix + key)

    def setting[T](self, key: str, kind: type[T], default: T | None = None) -> T:
        values = self.given(key)
        if not isinstance(values, np.ndarray):
            return self.file.get(self._prefix + key, kind, default)
        self.ignore(key)
        layer = self.layer or 0
        if layer >= len(values) or (
            values.dtype.kind == "f" and (kind is not float or not math.isfinite(values[layer]))
        ):
            self.file.fail(f"the metadata {self._prefix + key!r} has no valid {kind.__name__} for layer {layer}")
        return kind(values[layer])  # type: ignore[call-arg]

    def count(self, key: str, default: int | None = 0, least: int = 0) -> int:
        value = self.setting(key, int, default)
        if not least <= value < 2**31:
            sign = "positive" if least else "zero or more"
            self.file.fail(f"the metadata {self._prefix + key!r} must be {sign} and under 2^31, not {value}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return self.count(key, default, least=1)

    def number(self, key: str, default: float | None = None) -> float:
        return self.setting(key, float, default)

    def refuse_unread_settings(self) -> None:
        """A setting of zero is one that is off."""
        for key in sorted(self.file.unread_keys):
            value = self.file.metadata[key]
            is_off = isinstance(value, int | float) and value == 0 and not key.endswith("causal")
            if key.startswith(self._prefix) and not is_off:
                self.file.fail(f"the setting {key!r:.100} = {value!r:.60} is not supported")
