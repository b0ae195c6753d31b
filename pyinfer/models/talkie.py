"""Talkie: norms without gains, heads normalized after RoPE, and the embedding added again in every layer."""

from ..builder import Builder
from ..weights import Weight


def build(model: Builder) -> None:
    graph, head_dim = model.graph, model.head_dim()
    x = embedding = model.plain_norm("token_embd_norm", model.embed())
    for _ in model.blocks():
        q, k, v = model.qkv(model.plain_norm("attn_norm", x), head_dim)
        gains = Weight.of_floats(model.weight("attn_q_norm.weight", model.heads, 1).floats().repeat(head_dim))
        q = model.plain_norm("attn_q_norm", model.rotate("attn_q", q, model.rope(), head_dim), gains, head_dim)
        k = model.plain_norm("attn_k_norm", model.rotate("attn_k", k, model.rope(), head_dim), None, head_dim)
        mixed = graph.attention(model.name("attn"), q, k, v, head_dim=head_dim)
        x = model.add("attn_residual", x, model.linear("attn_output", mixed, model.width))
        x = model.add("ffn_residual", x, model.feed_forward(model.plain_norm("ffn_norm", x)))
        skip = graph.scale(model.name("embd_skip"), embedding, scale=model.scalar("layer_output_scale.weight"))
        x = model.add("out", x, skip)
    model.logits(model.plain_norm("output_norm", x), scale=model.number("logit_scale"))
