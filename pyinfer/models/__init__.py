"""Architectures. Each is a module here, found by the name that GGUF files give it."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from ..gguf_file import GGUFFile
from ..graph import Graph
from ._builder import Builder

__all__ = ["Builder", "architectures", "build", "find"]


def architectures() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def find(architecture: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{architecture}")


def build(file: GGUFFile) -> tuple[Graph, int]:
    """The file's graph, and the context that it was trained for."""
    architecture = file.get("general.architecture", str)
    if architecture not in architectures():
        file.fail(f"the architecture {architecture!r:.60} is not supported; pyinfer runs {', '.join(architectures())}")
    builder = Builder(file, architecture)
    context = builder.size("context_length")
    find(architecture).build(builder)
    builder.refuse_leftovers()
    return builder.graph, context
