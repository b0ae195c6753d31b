"""Qwen 3 with experts."""

from ..builder import Builder
from ..making.conversion import Conversion
from . import qwen2

MODEL_TYPES = ("qwen3_moe",)


def build(model: Builder) -> None:
    qwen2.build(model, head_norms=True, experts=True)


def convert(conversion: Conversion) -> None:
    qwen2.convert(conversion)
    conversion.config.setdefault("norm_topk_prob", False)
    conversion.require("norm_topk_prob", True)
    conversion.require("mlp_only_layers", [], None)
    conversion.require("decoder_sparse_step", 1)
