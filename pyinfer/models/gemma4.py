"""Gemma 4, dense or with experts. The small ones give each layer an embedding, and share the last layers' caches."""

import numpy as np

from ..builder import Builder
from ..graph import Node
from ..making.conversion import Conversion
from ..weights import Weight
from . import gemma2

MODEL_TYPES = ("gemma4", "gemma4_text")


def attention(model: Builder, x: Node, keepers: dict[int, Node]) -> Node:
    """`keepers` has the last attention with a cache of its own, for each window."""
    window, name = model.window(), model.name("attn")
    head_dim, local_head_dim = model.head_dim(), model.head_dim("_swa")
    local = {
        "base": model.number("rope.freq_base_swa", 10000.0),
        "dimensions": model.size("rope.dimension_count_swa", local_head_dim),
    }
    rope, head_dim = (model.rope(**local, stretched=False), local_head_dim) if window else (model.rope(), head_dim)  # type: ignore[arg-type]
    shares = (model.layer or 0) >= model.layers - model.count("attention.shared_kv_layers") and window in keepers
    if model.has("attn_qkv.weight") or (model.has("attn_v.weight") and not shares):
        q, k, v = model.qkv(x, head_dim)
    else:
        q = model.linear("attn_q", x, model.heads * head_dim)
        k = v = q if shares else model.linear("attn_k", x, model.kv_heads * head_dim)
    q = model.head("attn_q", q, rope, head_dim)
    if shares:
        model.skip("attn_k.", "attn_v.", "attn_k_norm.")
        mixed = model.graph.shared_attention(name, q, keepers[window])
    else:
        k, v = model.head("attn_k", k, rope, head_dim), model.plain_norm("attn_v_norm", v, head_dim=head_dim)
        mixed = keepers[window] = model.graph.attention(name, q, k, v, head_dim=head_dim, scale=1, window=window)
    return model.linear("attn_output", mixed, model.width)


def feed_forward(model: Builder, x: Node) -> Node:
    dense = model.feed_forward(model.norm("ffn_norm", x), "gelu")
    if not model.has("ffn_gate_inp.weight"):
        return dense
    dense = model.norm("post_ffw_norm_1", dense)
    gains = Weight.of_floats(model.weight("ffn_gate_inp.scale", model.width).floats() * model.width**-0.5)
    routed = model.experts(model.norm("pre_ffw_norm_2", x), "gelu", model.plain_norm("ffn_route_norm", x, gains))
    return model.add("ffn_sum", dense, model.norm("post_ffw_norm_2", routed))


def layer_embeddings(model: Builder, x: Node, size: int) -> Node:
    graph, width = model.graph, size * model.layers
    table = model.weight("per_layer_token_embd.weight", graph.vocabulary, width)
    looked_up = graph.embed("per_layer_token_embd", table, scale=size**0.5)
    matrix = model.weight("per_layer_model_proj.weight", width, model.width)
    projected = graph.linear("per_layer_model_proj", x, matrix, scale=model.width**-0.5)
    return model.add("per_layer_embd", looked_up, model.norm("per_layer_proj_norm", projected, size), 0.5**0.5)


def build(model: Builder) -> None:
    x = model.embed(model.width**0.5)
    size = model.count("embedding_length_per_layer_input")
    embeddings = layer_embeddings(model, x, size) if size else None
    keepers: dict[int, Node] = {}
    for layer in model.blocks():
        x = gemma2.add_attention(model, x, attention(model, model.norm("attn_norm", x), keepers))
        branch = model.norm("post_ffw_norm", feed_forward(model, x))
        if embeddings:
            x = model.add("ffn_residual", x, branch)
            own = model.graph.slice(model.name("inp_embd"), embeddings, first=layer * size, width=size)
            gated = model.glu("inp_act", model.linear("inp_gate", x, size), own, "gelu")
            branch = model.norm("post_norm", model.linear("proj", gated, model.width))
        x = model.add("out", x, branch, model.scalar("layer_output_scale.weight"))
    model.logits(model.norm("output_norm", x), cap=model.number("final_logit_softcapping", 0.0))


def convert(conversion: Conversion) -> None:
    config, settings = conversion.config, conversion.settings
    conversion.require("hidden_activation", "gelu_pytorch_tanh")
    conversion.require("use_bidirectional_attention", None, "vision")
    conversion.copy_windows()
    is_local = np.array(settings["attention.sliding_window_pattern"])
    wide: dict[str, int] = next(iter((config.get("per_layer_config") or {}).values()), {})
    head_dim = wide.get("head_dim") or config.get("global_head_dim") or conversion.head_dim
    global_kv_heads = wide.get("num_key_value_heads") or (
        config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    )
    kv_heads, shared = settings["attention.head_count_kv"], config.get("num_kv_shared_layers", 0)
    is_doubled = (np.arange(len(is_local)) >= len(is_local) - shared) & config.get("use_double_wide_mlp", False)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: head_dim, f"{key}_swa": conversion.head_dim}
    settings |= {
        "attention.head_count_kv": np.where(is_local, kv_heads, global_kv_heads or kv_heads).astype(np.int32),
        "attention.shared_kv_layers": shared,
        "feed_forward_length": (config["intermediate_size"] * (1 + is_doubled)).astype(np.int32),
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),
    }
    # Global layers turn only their fastest pairs; files stop the rest by dividing their frequencies away.
    turned = int(head_dim * conversion.rope.get("partial_rotary_factor", 1)) // 2
    conversion.extra_tensors["rope_freqs.weight"] = np.where(np.arange(head_dim // 2) < turned, 1, 1e30)
    conversion.names |= {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
