"""Everything that pyinfer raises."""

from __future__ import annotations


class Error(Exception):
    """The base of all of pyinfer's errors."""


class InputError(Error, ValueError):
    """An argument is invalid: a token id out of range, an empty prompt, a closed model."""


class ModelError(Error):
    """A model can't be found, is damaged, or uses something that pyinfer doesn't understand."""


class DeviceError(Error):
    """A device is missing, is out of memory, or has failed."""


class ContextOverflowError(Error):
    """The tokens don't fit in the model's context."""


class NumericalError(Error):
    """A value became NaN or infinite. `node`, `position` and `device` say where it first happened."""

    def __init__(self, message: str, node: str = "", position: int = -1, device: str = "") -> None:
        super().__init__(message)
        self.node = node
        self.position = position
        self.device = device
