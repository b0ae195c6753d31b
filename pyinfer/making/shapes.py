"""The shapes of real models, for the forge."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

TIED = ()
UNTIED = ("output.weight",)
QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
TINY_SETTINGS = {
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_feed_forward_length": 256,
    "expert_shared_feed_forward_length": 256,
    "attention.sliding_window": 16,
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 32,
    "rope.dimension_count": 32,
    "rope.dimension_count_swa": 32,
    "full_attention_interval": 2,
    "ssm.state_size": 64,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
}

FAST_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905


@dataclass(frozen=True)
class Shape:
    architecture: str
    quant: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    rope_base: float = 10000.0
    optional: tuple[str, ...] = UNTIED
    """The endings of the optional tensors that it has."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    period: int = 0
    """If set, the last layer of each run of this many has no window, and the file lists which do."""
    gains: Mapping[str, float] = field(default_factory=dict)
    """By role; they scale the weights."""

    def tiny(self) -> Shape:
        """The same features, at a size that runs in milliseconds."""
        settings = {key: value and TINY_SETTINGS.get(key, value) for key, value in self.settings.items()}
        sizes: dict[str, Any] = {
            "width": 256,
            "ffn": 256,
            "heads": 4,
            "kv_heads": 4 if self.architecture == "talkie" else 2,
            "head_dim": 64,
            "vocabulary": 384,
        }
        return replace(
            self,
            layers=4 if settings.get("attention.shared_kv_layers") else 2,
            period=min(self.period, 2),
            settings=settings,
            **sizes,
        )


def _experts(count: int, used: int, width: int) -> dict[str, int]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def _qwen35(heads: int) -> dict[str, Any]:
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": heads, "inner_size": 128 * heads}
    rope = {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return {f"ssm.{key}": value for key, value in ssm.items()} | rope | {"full_attention_interval": 4}


def _gemma4(window: int, shared_layers: int, layer_embedding: int) -> dict[str, Any]:
    local = dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], 256)
    return local | {
        "attention.sliding_window": window,
        "attention.shared_kv_layers": shared_layers,
        "embedding_length_per_layer_input": layer_embedding,
        "final_logit_softcapping": 30.0,
    }


_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
_YARN |= {"rope.scaling.yarn_truncate": True}  # unlike the real model, so that llama.cpp gives the same logits
_OSS_BIASES = (
    *QKV_BIASES,
    *(f"{role}.bias" for role in ("attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")),
)
_GEMMA4_TENSORS = ("attn_v.weight", "rope_freqs.weight", "layer_output_scale.weight")
_GEMMA4_EXPERTS = ("ffn_gate_inp.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale")
_GEMMA4_GAINS = {"attn_q_norm": 0.125}  # its scores have no scale of their own
_TALKIE_TENSORS = (*UNTIED, "attn_output.scale", "ffn_down.scale", "layer_output_scale.weight")

# fmt: off
SHAPES = {
    "smollm2-135m": Shape("llama", "Q8_0", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5, TIED),
    "tinyllama-1.1b": Shape("llama", "F16", 22, 2048, 5632, 32, 4, 64, 32000, 2048),
    "llama-3.2-1b": Shape("llama", "Q4_K_M", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, TIED),
    "llama-2-7b": Shape("llama", "Q4_0", 32, 4096, 11008, 32, 32, 128, 32000, 4096),
    "llama-3.1-8b": Shape("llama", "Q4_K_M", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5),
    "mixtral-8x7b": Shape("llama", "Q4_K_M", 32, 4096, 14336, 32, 8, 128, 32000, 32768, 1e6, UNTIED,
                          {"expert_count": 8, "expert_used_count": 2}),
    "qwen2-1.5b": Shape("qwen2", "Q4_K_M", 28, 1536, 8960, 12, 2, 128, 151936, 131072, 1e6, UNTIED + QKV_BIASES),
    "qwen3-0.6b": Shape("qwen3", "Q8_0", 28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e6, TIED),
    "qwen3-30b-a3b": Shape("qwen3moe", "Q4_K_M", 48, 2048, 6144, 32, 4, 128, 151936, 40960, 1e6, UNTIED,
                           _experts(128, 8, 768)),
    "qwen3.5-4b": Shape("qwen35", "Q4_K_M", 32, 2560, 9216, 16, 4, 256, 248320, 262144, 1e7, TIED, _qwen35(32)),
    "qwen3.5-35b-a3b": Shape("qwen35moe", "Q4_K_M", 40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, UNTIED,
                             _qwen35(32) | _experts(256, 8, 512) | {"expert_shared_feed_forward_length": 512}),
    "phi-3-mini": Shape("phi3", "Q4_K_M", 32, 3072, 8192, 32, 32, 96, 32064, 4096, 1e4, (*UNTIED, "attn_qkv.weight")),
    "gemma-2-9b": Shape("gemma2", "Q5_K_M", 42, 3584, 14336, 16, 8, 256, 256000, 8192, 1e4, TIED,
                        {"attention.sliding_window": 4096} | _CAPS),
    "gemma-3-1b": Shape("gemma3", "Q8_0", 26, 1152, 6912, 4, 1, 256, 262144, 32768, 1e6, TIED,
                        {"attention.sliding_window": 512}, period=6),
    "gemma-4-e4b": Shape("gemma4", "Q4_K_M", 42, 2560, 10240, 8, 2, 512, 262144, 131072, 1e6, _GEMMA4_TENSORS,
                         _gemma4(512, 18, 256), period=6, gains=_GEMMA4_GAINS),
    "gemma-4-26b-a4b": Shape("gemma4", "Q4_K_M", 30, 2816, 2112, 16, 8, 512, 262144, 262144, 1e6,
                             _GEMMA4_TENSORS + _GEMMA4_EXPERTS,
                             _gemma4(1024, 0, 0) | _experts(128, 8, 704), period=6, gains=_GEMMA4_GAINS),
    "gpt-oss-20b": Shape("gpt-oss", "MXFP4", 24, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, UNTIED + _OSS_BIASES,
                         {"attention.sliding_window": 128} | _experts(32, 4, 2880) | _YARN),
    "talkie-13b": Shape("talkie", "Q8_0", 40, 5120, 13696, 40, 40, 128, 65536, 2048, 1e6, _TALKIE_TENSORS,
                        {"logit_scale": 0.5}),
}
# fmt: on
