"""Gemma 3: Gemma 2 with norms on the heads in place of the soft cap, and a window on five layers of six."""

from ..builder import Builder
from ..making.conversion import Conversion
from . import gemma2

MODEL_TYPES = ("gemma3", "gemma3_text")
# What the checkpoints with a vision tower leave out.
DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "query_pre_attn_scalar": 256,
}


def build(model: Builder) -> None:
    x = model.embed(model.width**0.5)
    scale = gemma2.query_size("gemma3", model.layers, model.width, model.heads, model.head_dim()) ** -0.5
    local_base = model.number("rope.freq_base_swa", 10000.0)
    for _ in model.blocks():
        window = model.window(period=6)
        rope = model.rope(base=local_base, stretched=False) if window else model.rope()
        attended = model.attention(model.norm("attn_norm", x), rope, head_norms=True, scale=scale, window=window)
        x = gemma2.add_feed_forward(model, gemma2.add_attention(model, x, attended))
    model.logits(model.norm("output_norm", x), cap=model.number("final_logit_softcapping", 0.0))


def convert(conversion: Conversion) -> None:
    gemma2.convert_shared(conversion)
    conversion.require("attn_logit_softcapping", None)
    conversion.require("use_bidirectional_attention", False, None)
    conversion.copy({"rope.freq_base_swa": "rope_local_base_freq"}, float)
    if "layer_types" not in conversion.config:
        conversion.copy({"attention.sliding_window_pattern": "sliding_window_pattern"})
