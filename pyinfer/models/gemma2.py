"""Gemma 2: norms after each branch, soft caps, and a window on every other layer."""

from ..builder import Builder
from ..graph import Node
from ..making.conversion import Conversion

MODEL_TYPES = ("gemma2",)
LARGEST_LAYERS = {"gemma2": 46, "gemma3": 62}


def query_size(architecture: str, layers: int, width: int, heads: int, head_dim: int) -> int:
    """What scores are scaled by. Files don't store it, and only the 27B models don't use the head's size."""
    return width // heads if layers == LARGEST_LAYERS[architecture] else head_dim


def add_attention(model: Builder, x: Node, attended: Node) -> Node:
    return model.add("attn_residual", x, model.norm("post_attention_norm", attended))


def add_feed_forward(model: Builder, x: Node) -> Node:
    return model.add("out", x, model.norm("post_ffw_norm", model.feed_forward(model.norm("ffn_norm", x), "gelu")))


def build(model: Builder) -> None:
    x = model.embed(model.width**0.5)
    scale = query_size("gemma2", model.layers, model.width, model.heads, model.head_dim()) ** -0.5
    cap = model.number("attn_logit_softcapping", 50.0)
    for _ in model.blocks():
        window = model.window(period=2, default=4096)
        rope = model.rope(base=model.number("rope.freq_base_swa", 0.0) if window else None)
        x = add_attention(
            model, x, model.attention(model.norm("attn_norm", x), rope, scale=scale, window=window, cap=cap)
        )
        x = add_feed_forward(model, x)
    model.logits(model.norm("output_norm", x), cap=model.number("final_logit_softcapping", 30.0))


def convert_shared(conversion: Conversion) -> None:
    config = conversion.config
    sizes = (config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    conversion.require("query_pre_attn_scalar", query_size(conversion.architecture, *sizes, conversion.head_dim))  # type: ignore[call-arg]
    conversion.require("hidden_activation", "gelu_pytorch_tanh", None)
    conversion.copy_windows()
    conversion.settings["final_logit_softcapping"] = float(config.get("final_logit_softcapping") or 0)
    conversion.transforms["*norm.weight"] = lambda gains: gains + 1


def convert(conversion: Conversion) -> None:
    convert_shared(conversion)
    conversion.settings["attn_logit_softcapping"] = float(conversion.config.get("attn_logit_softcapping") or 0)
