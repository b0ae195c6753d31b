"""pyinfer against transformers and llama.cpp."""

import json

import numpy as np
import pytest
from helpers import REAL_MODEL, float_twin, median_error, rewrite, some_tokens
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers

import pyinfer
from pyinfer.making.forge import OUTLIERS
from pyinfer.weights import TYPES

REFERENCE_LIMIT = 1e-3
TEXT = (
    "In 1859 Charles Darwin published On the Origin of Species. It argued that populations evolve over generations " * 3
)


@pytest.fixture(scope="module")
def llama_cpp_logits(oracle):
    def run(path, tokens, exact=False):
        """`exact` keeps the cache in float32; given float32 weights, nothing is then rounded."""
        options = {"type_k": 0, "type_v": 0, "flash_attn": False} if exact else {"flash_attn": True}
        peer = oracle("llama_cpp").Llama(
            str(path),
            n_ctx=len(tokens) + 256,
            n_batch=16,
            n_threads=2,
            n_threads_batch=2,
            logits_all=True,
            verbose=False,
            **options,
        )
        peer.eval(list(map(int, tokens)))
        return np.array(peer.scores[: len(tokens)])

    return run


def device_limit(peer_logits, exact):
    """A device may be a quarter further from the exact logits than llama.cpp's CPU back end is, or within 1%."""
    return max(0.01, 1.25 * median_error(peer_logits, exact))


def check_device(path, device, tokens, exact, limit):
    with pyinfer.load(path, device) as model:
        limit = REFERENCE_LIMIT if device == "reference" else limit
        assert median_error(model.logits(tokens), exact) < limit
        sequence = model.sequence()
        assert median_error([sequence.feed([token]) for token in tokens], exact) < limit


@pytest.mark.parametrize("outliers", [None, *OUTLIERS])
@pytest.mark.parametrize("quant", TYPES)
def test_forged_files_agree_with_llama_cpp(each_device, forged, llama_cpp_logits, tmp_path, quant, outliers):
    tokens, plain, path = some_tokens(70), forged(quant=quant), forged(quant=quant, gains=OUTLIERS.get(outliers, {}))
    exact_plain, exact = (
        llama_cpp_logits(float_twin(file, tmp_path / "twin.gguf"), tokens, exact=True) for file in (plain, path)
    )
    check_device(path, each_device, tokens, exact, device_limit(llama_cpp_logits(plain, tokens), exact_plain))


@pytest.mark.parametrize("outliers", OUTLIERS)
def test_the_outliers_pass_the_range_of_halves(forged, outliers):
    trace = pyinfer.load(forged(gains=OUTLIERS[outliers]), "reference").trace(some_tokens(8))
    assert np.abs(trace["blk.0.ffn_act" if outliers == "ffn" else "blk.0.attn_v"]).max() > 65504


def test_a_wrong_rope_base_exceeds_the_limit(forged, llama_cpp_logits, tmp_path):
    tokens, path = some_tokens(70), forged(quant="F32")
    wrong = rewrite(path, tmp_path / "wrong.gguf", {"llama.rope.freq_base": 4e5})
    assert (
        median_error(pyinfer.load(wrong, "reference").logits(tokens), llama_cpp_logits(path, tokens, exact=True)) > 0.01
    )


def transformers_logits(oracle, source, tokens):
    torch = oracle("torch")
    model = oracle("transformers").AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(np.array([tokens], np.int64))).logits[0].numpy()


def test_the_real_model_agrees_with_transformers(each_device, oracle, real_model, llama_cpp_logits):
    tokens = real_model.tokenizer.encode(TEXT)[:70]
    exact = transformers_logits(oracle, REAL_MODEL, tokens)
    limit = (
        REFERENCE_LIMIT
        if each_device == "reference"
        else device_limit(llama_cpp_logits(real_model.path, tokens), exact)
    )
    with pyinfer.load(REAL_MODEL, each_device) as model:
        assert median_error(model.logits(tokens), exact) < limit


def test_the_real_models_chat_prompt_equals_transformers(oracle, real_model):
    messages = [
        {"role": role, "content": f" {role} said:\n\n12 é "} for role in ("system", "user", "assistant", "user")
    ]
    theirs = oracle("transformers").AutoTokenizer.from_pretrained(REAL_MODEL)
    prompt = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert (
        real_model.chat_tokens(messages).tolist()
        == Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json")).encode(prompt).ids
    )


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        ("float32", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
        ("float16", {"rope_parameters": {"rope_theta": 500.0, **LLAMA3_ROPE}, "tie_word_embeddings": True}),
        ("bfloat16", {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 4.0}}),
    ],
)
def test_a_converted_checkpoint_agrees_with_transformers(oracle, tmp_path, dtype, config):
    torch, transformers = oracle("torch"), oracle("transformers")
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 384,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **config))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2 if parameter.ndim == 2 else 1)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size="100KB")
    tokenizer = Tokenizer(
        models.BPE(
            {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ã©"])},
            [("Ã", "©")],
        )
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert json.loads((tmp_path / "model.safetensors.index.json").read_bytes())["weight_map"]

    tokens = some_tokens(100)
    with pyinfer.load(tmp_path, "reference") as converted:
        assert median_error(converted.logits(tokens), transformers_logits(oracle, tmp_path, tokens)) < REFERENCE_LIMIT
        assert converted.tokenizer.encode("a é").tolist() == tokenizer.encode("a é").ids
