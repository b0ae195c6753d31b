"""Phi 3, 3.5 and 4, whose files merge the attention matrices, and the gate with the up matrix."""

from ..builder import Builder
from ..making.conversion import Conversion

MODEL_TYPES = ("phi3",)


def build(model: Builder) -> None:
    x = model.embed()
    for _ in model.blocks():
        x = model.add(
            "attn_residual", x, model.attention(model.norm("attn_norm", x), model.rope(), window=model.window())
        )
        x = model.add("out", x, model.feed_forward(model.norm("ffn_norm", x), merged=True))
    model.logits(model.norm("output_norm", x))


def convert(conversion: Conversion) -> None:
    conversion.require("hidden_act", "silu")
    conversion.settings["attention.sliding_window"] = conversion.config.get("sliding_window") or 0
