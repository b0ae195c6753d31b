"""Llama 1 to 3, and the many models that share its layers."""

from typing import Any

from numpy.typing import NDArray

from ..making.convert import Conversion
from ._builder import Builder

MODEL_TYPES = ("llama",)


def build(model: Builder) -> None:
    x = model.embed()
    for layer in range(model.layers):
        block = f"blk.{layer}"
        attended = model.attention(block, model.norm(f"{block}.attn_norm", x), split_halves=False)
        x = model.graph.add(f"{block}.attn_residual", x, attended)
        x = model.graph.add(f"{block}.out", x, model.feed_forward(block, model.norm(f"{block}.ffn_norm", x)))
    model.logits(model.norm("output_norm", x))


def convert(conversion: Conversion) -> None:
    conversion.require("hidden_act", "silu")

    def pair_neighbours(rows: NDArray[Any]) -> NDArray[Any]:
        """Checkpoints rotate a head's halves against each other; GGUF's llama rotates neighbours."""
        return rows.reshape(-1, 2, conversion.head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    conversion.transforms |= {"attn_q": pair_neighbours, "attn_k": pair_neighbours}
