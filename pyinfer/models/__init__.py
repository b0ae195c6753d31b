"""Architectures. Each is a module here, named as GGUF files name it (with _ for -), or is registered from outside.

A module has `build(model: Builder)`. To convert checkpoints, it also has `MODEL_TYPES` and `convert(conversion)`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..builder import Builder
from ..gguf_file import GGUFFile
from ..graph import Graph

_registered: dict[str, SimpleNamespace] = {}


def register_architecture(name: str, build: Callable[[Builder], None]) -> None:
    """Lets `load` run files whose general.architecture is `name`."""
    _registered[name] = SimpleNamespace(build=build)


def architectures() -> list[str]:
    return sorted({module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)} | set(_registered))


def find(architecture: str) -> Any:
    return _registered.get(architecture) or importlib.import_module(f"{__name__}.{architecture.replace('-', '_')}")


def build(file: GGUFFile, context: int | None = None) -> tuple[Graph, int]:
    """The file's graph, and the context that it was trained for."""
    architecture = file.get("general.architecture", str)
    if file.get("general.type", str, "model") == "adapter":
        file.fail("this is a LoRA adapter, not a model; merge it into its base model first")
    if architecture == "clip":
        file.fail("this is a projector for images or sound (mmproj), not a language model")
    if architecture not in architectures():
        file.fail(f"the architecture {architecture!r:.60} is not supported; pyinfer runs {', '.join(architectures())}")
    builder = Builder(file, architecture, context)
    find(architecture).build(builder)
    builder.refuse_leftovers()
    return builder.graph, builder.trained_context
