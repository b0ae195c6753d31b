"""Qwen 3.5: three layers of four replace attention with the gated delta rule, whose state doesn't grow."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..builder import Builder
from ..graph import Node
from ..making.conversion import Conversion
from ..making.writer import PendingTensor
from ..weights import Weight

MODEL_TYPES = ("qwen3_5", "qwen3_5_text")


def attention(model: Builder, x: Node) -> Node:
    """In the query matrix, each head's rows are followed by those of its output's gate."""
    graph, head_dim, kv_width = model.graph, model.head_dim(), model.kv_heads * model.head_dim()
    rows = 2 * model.heads * head_dim
    if model.has("attn_qkv.weight") and not model.has("attn_q.weight"):
        merged = model.weight("attn_qkv.weight", rows + 2 * kv_width, x.width)
        matrices = [merged.rows(0, rows), merged.rows(rows, kv_width), merged.rows(rows + kv_width, kv_width)]
    else:
        matrices = [
            model.weight(f"attn_{role}.weight", size, x.width)
            for role, size in zip("qkv", (rows, kv_width, kv_width), strict=True)
        ]
    heads = Weight(matrices[0].type, matrices[0].blocks.reshape(model.heads, 2 * head_dim, -1))
    parts = {
        "attn_q": heads.rows(0, head_dim),
        "attn_k": matrices[1],
        "attn_v": matrices[2],
        "attn_gate": heads.rows(head_dim, head_dim),
    }
    q, k, v, gate = (graph.linear(model.name(role), x, matrix) for role, matrix in parts.items())
    q, k = model.head("attn_q", q, model.rope(), head_dim), model.head("attn_k", k, model.rope(), head_dim)
    mixed = graph.attention(model.name("attn"), q, k, v, head_dim=head_dim)
    return model.linear("attn_output", model.glu("attn_gated", gate, mixed, "sigmoid"), model.width)


def recurrence(model: Builder, x: Node) -> Node:
    head_dim, heads, width = (
        model.size("ssm.state_size"),
        model.size("ssm.time_step_rank"),
        model.size("ssm.inner_size"),
    )
    mixed_width = 2 * model.size("ssm.group_count") * head_dim + width
    qkv, gate = model.linears(x, {"attn_qkv": mixed_width, "attn_gate": width}, "attn_qkv_gate")
    rates, times = model.linears(x, {"ssm_beta": heads, "ssm_alpha": heads}, "ssm_beta_alpha")
    taps = model.weight("ssm_conv1d.weight", mixed_width, model.size("ssm.conv_kernel")).floats().T
    qkv = model.graph.conv(model.name("ssm_conv1d"), qkv, Weight.of_floats(taps))
    weights = model.floats("ssm_a", heads), model.floats("ssm_dt.bias", heads)
    epsilon = model.number("attention.layer_norm_rms_epsilon")
    recalled = model.graph.delta(model.name("ssm"), qkv, times, rates, *weights, head_dim=head_dim, epsilon=epsilon)
    return model.linear(
        "ssm_out", model.glu("ssm_gated", gate, model.norm("ssm_norm", recalled, head_dim)), model.width
    )


def build(model: Builder, feed_forward: Callable[[Builder, Node], Node] = Builder.feed_forward) -> None:
    model.ignore("rope.dimension_sections")  # they matter for images only
    for _ in range(min(model.count("nextn_predict_layers"), 8)):  # extra layers that only draft tokens
        model.layers -= 1
        model.skip(f"blk.{model.layers}.")
    x, period = model.embed(), model.size("full_attention_interval", 4)
    for layer in model.blocks():
        branch = (
            recurrence if model.setting("attention.recurrent_layers", bool, (layer + 1) % period != 0) else attention
        )
        x = model.add("attn_residual", x, branch(model, model.norm("attn_norm", x)))
        x = model.add("out", x, feed_forward(model, model.norm("ffn_norm", x, stored_as="post_attention_norm")))
    model.logits(model.norm("output_norm", x))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    head_dim, key_heads, heads = (
        config[f"linear_{key}"] for key in ("key_head_dim", "num_key_heads", "num_value_heads")
    )
    conversion.require("hidden_act", "silu")
    conversion.require("linear_value_head_dim", head_dim)
    conversion.settings |= {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config["layer_types"]],
        "full_attention_interval": config["layer_types"].index("full_attention") + 1,
        "rope.dimension_sections": [*conversion.rope.get("mrope_section", [11, 11, 10]), 0],
    }
    conversion.names |= {
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "post_attention_layernorm.weight": "post_attention_norm.weight",
    }

    def deal(values: NDArray[Any], size: int = head_dim) -> NDArray[Any]:
        """A checkpoint keeps the value heads of a key head together; GGUF deals them out. They are the last rows."""
        order = np.arange(heads * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()
        return np.concatenate([values[: -len(order)], values[-len(order) :][order]])

    def taps(source: str, block: str) -> Iterator[PendingTensor]:
        yield PendingTensor.of_floats(f"{block}ssm_conv1d.weight", deal(conversion.checkpoint.read(source)[:, 0]))

    conversion.handlers["linear_attn.conv1d.weight"] = taps
    conversion.transforms |= {
        "ssm_norm.weight": np.asarray,
        "*norm.weight": lambda gains: gains + 1,
        "attn_qkv.weight": deal,
        "attn_gate.weight": deal,
        "ssm_out.weight": lambda matrix: deal(matrix.T).T,
        "ssm_a": lambda logarithms: deal(-np.exp(logarithms), 1),
        "ssm_*": lambda values: deal(values, 1),
    }
