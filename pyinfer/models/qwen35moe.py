"""Qwen 3.5 with experts, and one more that every token shares."""

from ..builder import Builder
from ..graph import Node
from ..making.conversion import Conversion
from ..weights import Weight
from . import qwen35

MODEL_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")


def feed_forward(model: Builder, x: Node) -> Node:
    row = model.weight("ffn_gate_inp_shexp.weight", x.width)
    gate = model.graph.linear(model.name("ffn_gate_inp_shexp"), x, Weight(row.type, row.blocks[None]))
    shared = model.feed_forward(x, suffix="_shexp", width=model.size("expert_shared_feed_forward_length"))
    return model.add("ffn_sum", model.glu("ffn_shexp", gate, shared, "sigmoid"), model.experts(x))


def build(model: Builder) -> None:
    qwen35.build(model, feed_forward)


def convert(conversion: Conversion) -> None:
    qwen35.convert(conversion)
    conversion.copy({"expert_shared_feed_forward_length": "shared_expert_intermediate_size"})
    conversion.vectors.add("ffn_gate_inp_shexp.weight")
