"""gpt-oss: experts with biases and a clamped activation, attention sinks, YaRN, and a window on every other layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..builder import Builder
from ..making.conversion import Conversion
from ..making.writer import PendingTensor

MODEL_TYPES = ("gpt_oss",)


def build(model: Builder) -> None:
    x = model.embed()
    for _ in model.blocks():
        window = model.window(period=2)
        rope = model.rope(base=model.number("rope.freq_base_swa", 0.0) if window else None, rounds_ramp=False)
        x = model.add("attn_residual", x, model.attention(model.norm("attn_norm", x), rope, sinks=True, window=window))
        x = model.add(
            "out", x, model.experts(model.norm("ffn_norm", x, stored_as="post_attention_norm"), "clamped_silu")
        )
    model.logits(model.norm("output_norm", x))


def mxfp4_blocks(nibbles: NDArray[np.uint8], powers: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A checkpoint pairs neighbours in a byte; GGUF pairs a block's halves."""
    codes = np.stack([nibbles & 15, nibbles >> 4], axis=-1).reshape(*powers.shape, 32)
    return np.concatenate([powers[..., None], codes[..., :16] | codes[..., 16:] << 4], axis=-1)


def convert(conversion: Conversion) -> None:
    conversion.require("swiglu_limit", 7.0)
    conversion.require("swiglu_alpha", 1.702)
    conversion.copy_windows()
    conversion.settings["expert_feed_forward_length"] = conversion.config["intermediate_size"]
    conversion.names |= {
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "self_attn.sinks": "attn_sinks.weight",
    }
    checkpoint = conversion.checkpoint

    def experts(source: str, block: str) -> Iterator[PendingTensor]:
        """The gate's and the up matrix's rows alternate. Unquantized matrices are stored transposed."""
        roles = ["ffn_gate_exps", "ffn_up_exps"] if "gate_up" in source else ["ffn_down_exps"]
        stored, shape = checkpoint.describe(source)
        for index, role in enumerate(roles):
            own = np.s_[:, index :: len(roles)]

            def quantized(own: Any = own) -> Iterator[NDArray[Any]]:
                yield from map(
                    mxfp4_blocks,
                    checkpoint.read(source)[own],
                    checkpoint.read(source.replace("_blocks", "_scales"))[own],
                    strict=True,
                )

            def plain(own: Any = own) -> Iterator[NDArray[Any]]:
                yield from checkpoint.read(source).swapaxes(1, 2)[own]

            if source.endswith("_bias"):
                yield PendingTensor.of_floats(f"{block}{role}.bias", checkpoint.read(source)[own])
            elif source.endswith("_blocks"):
                yield PendingTensor(
                    f"{block}{role}.weight", "MXFP4", (shape[0], shape[1] // len(roles), shape[2] * 32), quantized
                )
            elif not source.endswith("_scales"):
                yield PendingTensor(
                    f"{block}{role}.weight", stored, (shape[0], shape[2] // len(roles), shape[1]), plain
                )

    conversion.handlers["mlp.experts.*"] = experts
