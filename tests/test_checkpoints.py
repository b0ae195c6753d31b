"""Small random checkpoints of every architecture, converted, against transformers and llama.cpp."""

import json

import numpy as np
import pytest
from helpers import median_error, outside_dequantize, some_tokens
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import pyinfer
from pyinfer.gguf_file import GGUFFile
from pyinfer.sources import find_gguf

LIMIT = 1e-3
SIZES = {
    "vocab_size": 384,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ALTERNATING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = {"query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0, **ALTERNATING}
GEMMA4 = {**ALTERNATING, "global_head_dim": 64, "vocab_size_per_layer_input": 384, "final_logit_softcapping": 3.0}
DELTA = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
PHI_FACTORS = {"long_factor": list(np.linspace(1, 30, 12)), "short_factor": list(np.linspace(1, 2, 12))}


def rope(kind, trained=32, **settings):
    parameters = {"rope_type": kind, "rope_theta": 500.0, "original_max_position_embeddings": trained, **settings}
    return {"rope_parameters": parameters, "max_position_embeddings": 16384}


ROPES = {
    "llama3": ("llama", rope("llama3", 2048, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "linear": ("llama", rope("linear", factor=4.0)),
    "yarn": ("qwen2", rope("yarn", 1024, factor=16.0) | {"head_dim": 24}),
    "longrope": ("phi3", rope("longrope", **PHI_FACTORS) | {"head_dim": 24, "original_max_position_embeddings": 32}),
}
CASES = {
    **ROPES,
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 32}),
    "phi3 with a window": ("phi3", {"head_dim": 24, "sliding_window": 16}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": ALTERNATING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gpt-oss": ("gpt_oss", {**ALTERNATING, "num_local_experts": 5, "num_experts_per_tok": 2}),
}
WINDOWS_THAT_LLAMA_CPP_IGNORES = ("mistral", "phi3 with a window")


def toy_tokenizer(model_type):
    if not model_type.startswith("gemma"):
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ã©"]
        tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ã", "©")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return tokenizer
    pieces = [
        "<pad>",
        "<bos>",
        "<eos>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "\u2581",
        "a",
        "b",
        "ab",
        "\u2581ab",
    ]
    tokenizer = Tokenizer(
        models.BPE(
            {piece: index for index, piece in enumerate(pieces)}, [("a", "b"), ("\u2581", "ab")], byte_fallback=True
        )
    )
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


@pytest.fixture
def checkpoint(oracle, tmp_path):
    def make(model_type, settings, dtype="float32", **saving):
        torch, transformers = oracle("torch"), oracle("transformers")
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **SIZES | settings)
        )
        for name, tensor in model.state_dict().items():
            is_gain = "norm" in name or "scal" in name
            mean = 0.4 if "q_norm" in name else 1.0 if is_gain else -2.0 if "A_log" in name else 0.0
            torch.nn.init.normal_(tensor, mean, 0.1 if tensor.ndim > 1 or is_gain else 0.5)
        model.to(getattr(torch, dtype)).save_pretrained(tmp_path, **saving)
        toy_tokenizer(model_type).save(str(tmp_path / "tokenizer.json"))
        return tmp_path

    return make


@pytest.mark.parametrize("case", CASES)
def test_a_converted_checkpoint_agrees_with_both_oracles(checkpoint, transformers_logits, llama_cpp_logits, case):
    folder, tokens = checkpoint(*CASES[case]), some_tokens(100)
    with pyinfer.load(folder, "reference") as model:
        logits = model.logits(tokens)
        assert (
            model.tokenizer.encode("a é ab\nb", bos=False).tolist()
            == toy_tokenizer(CASES[case][0]).encode("a é ab\nb").ids
        )
    assert median_error(logits, transformers_logits(folder, tokens)) < LIMIT
    seen = 16 if case in WINDOWS_THAT_LLAMA_CPP_IGNORES else len(tokens)
    assert median_error(logits[:seen], llama_cpp_logits(model.path, tokens[:seen], exact=True)) < LIMIT


@pytest.mark.parametrize("case", ROPES)
@pytest.mark.slow
def test_rope_scaling_holds_past_position_8192(checkpoint, transformers_logits, case):
    model_type, settings = ROPES[case]
    folder, tokens = (
        checkpoint(model_type, settings | {"num_hidden_layers": 1}),
        some_tokens(8300),
    )
    assert (
        median_error(pyinfer.load(folder, "cpu").logits(tokens)[8192:], transformers_logits(folder, tokens)[8192:])
        < 2 * LIMIT
    )


def test_longrope_uses_its_short_table_in_a_short_context(checkpoint, transformers_logits):
    folder, tokens = checkpoint(*ROPES["longrope"]), some_tokens(30)
    assert (
        median_error(pyinfer.load(folder, "reference", context=32).logits(tokens), transformers_logits(folder, tokens))
        < LIMIT
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sharded_checkpoint_keeps_its_type(checkpoint, transformers_logits, dtype):
    folder, tokens = checkpoint("llama", {}, dtype, max_shard_size="100KB"), some_tokens(20)
    assert len(list(folder.glob("*.safetensors"))) > 1
    with pyinfer.load(folder, "reference") as model:
        assert model.graph["weight_type"][0] == {"float16": "F16", "bfloat16": "BF16"}[dtype]
        assert median_error(model.logits(tokens), transformers_logits(folder, tokens)) < LIMIT


def test_the_text_model_is_taken_out_of_one_with_a_vision_tower(checkpoint):
    folder = checkpoint(*CASES["gemma3"])
    expected = pyinfer.load(folder, "cpu").logits([5, 6])
    tensors = {f"language_model.{name}": tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.patches.weight": np.ones(3)}, folder / "model.safetensors")
    config = {"model_type": "gemma3", "text_config": json.loads((folder / "config.json").read_bytes())}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    np.testing.assert_array_equal(pyinfer.load(folder, "cpu").logits([5, 6]), expected)


def test_mxfp4_experts_convert_as_transformers_reads_them(checkpoint, oracle):
    torch, folder, rng = oracle("torch"), checkpoint(*CASES["gpt-oss"]), np.random.default_rng(0)
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.experts.gate_up_proj"
    nibbles, powers = rng.integers(0, 256, (5, 320, 3, 16), np.uint8), rng.integers(118, 124, (5, 320, 3), np.uint8)
    del tensors[name]
    save_file(tensors | {f"{name}_blocks": nibbles, f"{name}_scales": powers}, folder / "model.safetensors")
    theirs = convert_moe_packed_tensors(torch.tensor(nibbles), torch.tensor(powers), dtype=torch.float32).numpy()
    for index, role in enumerate(["gate", "up"]):
        ours = GGUFFile.open(find_gguf(folder)).tensor(f"blk.0.ffn_{role}_exps.weight")
        np.testing.assert_array_equal(outside_dequantize(ours.blocks, ours.type), theirs[..., index::2].swapaxes(1, 2))
