"""Llama 1 to 3, Mistral and Mixtral, and the many models that share their layers."""

from typing import Any

from numpy.typing import NDArray

from ..builder import Builder
from ..making.conversion import Conversion

MODEL_TYPES = ("llama", "mistral", "mixtral")


def build(model: Builder) -> None:
    x = model.embed()
    for _ in model.blocks():
        attended = model.attention(model.norm("attn_norm", x), model.rope(split_halves=False), window=model.window())
        x = model.add("attn_residual", x, attended)
        feed_forward = model.experts if model.count("expert_count") else model.feed_forward
        x = model.add("out", x, feed_forward(model.norm("ffn_norm", x)))
    model.logits(model.norm("output_norm", x))


def convert(conversion: Conversion) -> None:
    conversion.require("hidden_act", "silu")
    conversion.copy({"attention.sliding_window": "sliding_window"})

    def pair_neighbours(rows: NDArray[Any]) -> NDArray[Any]:
        """Checkpoints rotate a head's halves against each other; GGUF's llama rotates neighbours."""
        return rows.reshape(-1, 2, conversion.head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    conversion.transforms["attn_[qk].*"] = pair_neighbours
