"""pyinfer against transformers and llama.cpp."""

import numpy as np
import pytest
from helpers import ARCHITECTURE_SHAPES, REAL_MODEL, float_twin, median_error, rewrite, some_tokens
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pyinfer
from pyinfer.making.forge import OUTLIERS

REFERENCE_LIMIT = 1e-3
TEXT = (
    "In 1859 Charles Darwin published On the Origin of Species. It argued that populations evolve over generations " * 3
)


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
@pytest.mark.parametrize("quant", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.on_gpu("thorough")
def test_forged_files_agree_with_llama_cpp(each_device, forged, llama_cpp_logits, tmp_path, quant, outliers):
    tokens, plain, path = some_tokens(70), forged(quant=quant), forged(quant=quant, gains=OUTLIERS.get(outliers, {}))
    exact_plain, exact = (
        llama_cpp_logits(float_twin(file, tmp_path / "twin.gguf"), tokens, exact=True) for file in (plain, path)
    )
    check_device(path, each_device, tokens, exact, device_limit(llama_cpp_logits(plain, tokens), exact_plain))


@pytest.mark.parametrize("like", ARCHITECTURE_SHAPES)
@pytest.mark.on_gpu("slow")
def test_each_architecture_agrees_with_llama_cpp(each_device, forged, llama_cpp_logits, tmp_path, like):
    """The prompt is longer than the window."""
    tokens, path = some_tokens(70), forged(like=like)
    exact = llama_cpp_logits(float_twin(path, tmp_path / "twin.gguf"), tokens, exact=True)
    check_device(path, each_device, tokens, exact, device_limit(llama_cpp_logits(path, tokens), exact))


@pytest.mark.parametrize("like", ["gpt-oss-20b", "gemma-3-1b", "qwen3.5-4b"])
@pytest.mark.on_gpu("thorough")
def test_widths_that_blocks_of_256_do_not_divide(each_device, forged, llama_cpp_logits, tmp_path, like):
    tokens, path = some_tokens(70), forged(like=like, width=160, ffn=352, vocabulary=389)
    exact = llama_cpp_logits(float_twin(path, tmp_path / "twin.gguf"), tokens, exact=True)
    check_device(path, each_device, tokens, exact, device_limit(llama_cpp_logits(path, tokens), exact))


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


@pytest.mark.on_gpu("thorough")
def test_the_real_model_agrees_with_transformers(each_device, real_model, llama_cpp_logits, transformers_logits):
    tokens = real_model.tokenizer.encode(TEXT)[:70]
    exact = transformers_logits(REAL_MODEL, tokens)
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
