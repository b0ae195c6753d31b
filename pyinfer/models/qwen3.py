"""Qwen 3: Qwen 2 with a norm on each query and key head."""

from ..builder import Builder
from . import qwen2

MODEL_TYPES = ("qwen3",)
convert = qwen2.convert


def build(model: Builder) -> None:
    qwen2.build(model, head_norms=True)
