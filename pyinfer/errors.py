"""Everything that pyinfer raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of all of pyinfer's errors."""


class InputError(Error, ValueError):
    """An argument is invalid: a token id out of range, an empty prompt, a closed model."""


class UnknownNameError(InputError, KeyError):
    """No node or tensor has that name. The message suggests the nearest that do."""

    def __init__(self, name: object, names: Iterable[str] = (), kind: str = "node") -> None:
        super().__init__(name, difflib.get_close_matches(str(name), list(names), cutoff=0), kind)

    def __str__(self) -> str:
        name, nearest, kind = self.args
        return f"no {kind} matches {name!r}; the nearest are {', '.join(nearest)}"


class ModelError(Error):
    """A model can't be found, is damaged, or uses something that pyinfer doesn't understand."""


class DeviceError(Error):
    """A device is missing, is out of memory, or has failed."""


class KernelError(DeviceError):
    """A device works, but can't compile one of its kernels, or computes it wrongly."""


class ContextOverflowError(Error):
    """The tokens don't fit in the model's context."""


class NumericalError(Error):
    """A value became NaN or infinite. `node`, `position` and `device` say where it first happened."""

    def __init__(self, message: str, node: str = "", position: int = -1, device: str = "") -> None:
        super().__init__(message)
        self.node = node
        self.position = position
        self.device = device
