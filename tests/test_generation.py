import numpy as np
import pytest
from helpers import rewrite, some_tokens

import pyinfer


def test_greedy_follows_the_logits(each_device, forged):
    model = pyinfer.load(forged(), each_device)
    output = model.generate([1, 7], 12, temperature=0, ignore_eos=True)
    sequence, expected = model.sequence(), []
    for _ in range(12):
        expected.append(int(sequence.feed(expected[-1:] or [1, 7]).argmax()))
    assert (output.tokens.tolist(), output.stop_reason) == (expected, "length")


def expected_distribution(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    shares = np.exp(logits[order] - logits.max(), dtype=np.float64)
    shares /= shares.sum()
    kept = order[(np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])]
    result = np.zeros(len(logits))
    result[kept] = np.exp((logits[kept] - logits.max()) / temperature)
    return result / result.sum()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0.8, 40, 0.95, 0.05), (0.5, 5, 1, 0), (1, 0, 0.2, 0), (2, 0, 1, 0.3), (0.3, 0, 1, 0), (1, 1000, 0.6, 0.2)],
)
def test_samples_follow_the_filtered_distribution(model, temperature, top_k, top_p, min_p):
    draws, options = 3000, {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    expected = draws * expected_distribution(model.logits([9])[0], **options)
    outputs = model.generate_many([[9]] * draws, 1, seed=1, ignore_eos=True, **options)
    counts = np.bincount([output.tokens[0] for output in outputs], minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    assert counts[expected > 15].min() > 0
    common = expected > 5
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}])
def test_the_narrowest_filters_are_greedy(model, options):
    assert model.generate([9], 10, **options).tokens.tolist() == model.generate([9], 10, temperature=0).tokens.tolist()


def test_logprobs_are_the_log_softmax_of_the_row_before(model):
    output = model.generate([1, 9], 12, seed=0, logprobs=True, ignore_eos=True)
    logits = model.logits([1, 9, *output.tokens])[1:-1].astype(np.float64)
    expected = logits[np.arange(12), output.tokens] - np.log(np.exp(logits).sum(axis=1))
    np.testing.assert_allclose(output.logprobs, expected, rtol=1e-5)
    assert model.generate([1, 9], 1).logprobs is None


def test_seeds(model):
    def sample(seed):
        return model.generate([9], 20, seed=seed, ignore_eos=True).tokens.tolist()

    assert sample(3) == sample(3) != sample(4)
    assert sample(None) != sample(None)


def test_a_batch_gives_what_each_prompt_gives_alone(model):
    """More prompts than decode at once, and one that is longer than a step."""
    prompts = [some_tokens(700 if seed == 5 else 1 + seed % 9, seed) for seed in range(70)]
    outputs = model.generate_many(prompts, 15, seed=100)
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        alone = model.generate(prompt, 15, seed=100 + index)
        assert (output.tokens.tolist(), output.text, output.stop_reason) == (
            alone.tokens.tolist(),
            alone.text,
            alone.stop_reason,
        )
    assert model.generate_many([]) == []


@pytest.mark.parametrize("count", [3, 20])
def test_a_batch_is_right_on_every_device(each_device, forged, count):
    path = forged(quant="F32")
    prompts = [some_tokens(1 + 3 * seed, seed) for seed in range(count)]
    outputs = pyinfer.load(path, each_device).generate_many(prompts, 5, temperature=0, ignore_eos=True)
    judge = pyinfer.load(path, "reference")
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = judge.logits([*prompt, *output.tokens[:-1]])[-5:]
        assert (logits.max(axis=1) - logits[np.arange(5), output.tokens]).max() < 0.02


def test_an_end_token_stops_generation(model, forged, tmp_path):
    tokens = model.generate([9], 8, temperature=0, ignore_eos=True).tokens.tolist()
    path = rewrite(forged(), tmp_path / "eot.gguf", {"tokenizer.ggml.eot_token_id": tokens[4]})
    with pyinfer.load(path, "cpu") as ending:
        output = ending.generate([9], 8, temperature=0)
        assert (output.tokens.tolist(), output.stop_reason) == (tokens[: tokens.index(tokens[4])], "eos")
        assert ending.generate([9], 8, temperature=0, ignore_eos=True).tokens.tolist() == tokens


@pytest.mark.parametrize("spelling", ["<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>"])
def test_an_end_of_turn_token_stops_generation_though_the_file_does_not_name_it(model, forged, tmp_path, spelling):
    (first,) = model.generate([9], 1, temperature=0).tokens
    pieces, kinds = list(model.tokenizer.pieces), model.metadata["tokenizer.ggml.token_type"].copy()
    pieces[first], kinds[first] = spelling, 3
    path = rewrite(
        forged(), tmp_path / "turn.gguf", {"tokenizer.ggml.tokens": pieces, "tokenizer.ggml.token_type": kinds}
    )
    assert pyinfer.load(path, "cpu").generate([9], 5, temperature=0).stop_reason == "eos"


def test_the_context_is_filled_but_never_cut(forged):
    model = pyinfer.load(forged(), "cpu", context=20)
    for length, room in [(5, 16), (19, 2), (20, 1)]:
        output = model.generate(some_tokens(length), ignore_eos=True)
        assert (len(output.tokens), output.stop_reason) == (room, "context")
    for call in (model.generate, model.logits, model.trace, model.stream, model.sequence().feed):
        with pytest.raises(pyinfer.ContextOverflowError, match=r"21 tokens.*context of 20"):
            call(some_tokens(21))


def test_no_tokens_may_be_asked_for(model):
    output = model.generate([9], 0)
    assert (output.text, len(output.tokens), output.stop_reason) == ("", 0, "length")


def test_the_stream_joins_to_the_whole(model):
    """Random weights pick many byte tokens, so characters are split and broken."""
    for seed in range(10):
        stream = model.stream("w1", 60, seed=seed)
        output = model.generate("w1", 60, seed=seed)
        assert (
            "".join(stream)
            == output.text
            == b"".join(map(model.tokenizer.to_bytes, output.tokens)).decode(errors="replace")
        )
        assert stream.output.stop_reason == output.stop_reason


def test_a_stop_string_over_several_tokens(model):
    text = model.generate("w1", 60, seed=0, ignore_eos=True).text
    stop = text[25:34]
    output = model.generate("w1", 60, seed=0, ignore_eos=True, stop=["never", stop])
    assert (output.text, output.stop_reason) == (text[: text.index(stop)], "stop")
    assert "".join(model.stream("w1", 60, seed=0, ignore_eos=True, stop=stop)) == output.text
    assert model.generate("w1", 60, seed=0, ignore_eos=True, stop=text[-2:] + "never").text == text


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": 2},
        {"min_p": -1},
        {"seed": -1},
        {"max_tokens": None},
        {"stop": [""]},
    ],
    ids=str,
)
def test_a_bad_option_is_named(model, option):
    with pytest.raises(pyinfer.InputError, match=next(iter(option))):
        model.generate([9], **option)


@pytest.mark.parametrize("like", ["llama-3.2-1b", "gemma-2-9b", "gpt-oss-20b", "qwen3.5-4b"])
@pytest.mark.parametrize("temperature", [0, 0.2])
def test_drafts_change_no_token(forged, like, temperature):
    model, prompt = pyinfer.load(forged(like=like), "cpu", context=290), [*some_tokens(9)] * 4
    options = {"temperature": temperature, "seed": 1, "ignore_eos": True, "logprobs": True, "keep_first": 3}
    plain = model.generate(prompt, 300, draft=False, **options)
    for draft in (True, model, pyinfer.load(forged(layers=1), "cpu")):
        drafted = model.generate(prompt, 300, draft=draft, **options)
        np.testing.assert_array_equal(drafted.tokens, plain.tokens)
        np.testing.assert_array_equal(drafted.logprobs, plain.logprobs)


def test_drafts_give_several_tokens_in_a_step(each_device, forged):
    model = pyinfer.load(forged(like="llama-3.2-1b", gains={"token_embd": 30.0}), each_device)  # it repeats itself
    pieces = {draft: list(model.stream([300], 24, temperature=0, draft=draft)) for draft in (False, True, model)}
    assert len({"".join(each) for each in pieces.values()}) == 1
    assert max(len(pieces[True]), len(pieces[model])) < 12 < len(pieces[False])


def test_a_draft_model_needs_the_same_vocabulary(model, real_model):
    with pytest.raises(pyinfer.InputError, match="another vocabulary"):
        model.generate([1], draft=real_model)
