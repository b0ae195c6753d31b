"""Qwen 2 and 2.5."""

from ..builder import Builder
from ..making.conversion import Conversion

MODEL_TYPES = ("qwen2",)


def build(model: Builder, head_norms: bool = False, experts: bool = False) -> None:
    x = model.embed()
    for _ in model.blocks():
        x = model.add(
            "attn_residual", x, model.attention(model.norm("attn_norm", x), model.rope(), head_norms=head_norms)
        )
        feed_forward = model.experts if experts else model.feed_forward
        x = model.add("out", x, feed_forward(model.norm("ffn_norm", x)))
    model.logits(model.norm("output_norm", x))


def convert(conversion: Conversion) -> None:
    conversion.require("hidden_act", "silu")
    conversion.require("use_sliding_window", False)
