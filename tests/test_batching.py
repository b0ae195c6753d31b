"""Shared prefixes, reused caches and a tight budget change no token."""

import numpy as np
import pytest
from helpers import TEMPLATE, rewrite, some_tokens

import pyinfer
from pyinfer.text.replies import Reply, ToolCall

SHAPES = ["llama-3.1-8b", "gemma-2-9b", "qwen3.5-4b"]
OPTIONS = {"seed": 3, "ignore_eos": True, "logprobs": True}


def same(outputs, expected):
    return [out.logprobs.tolist() for out in outputs] == [out.logprobs.tolist() for out in expected]


def each_alone(model, prompts, count):
    return [model.generate(prompt, count, **OPTIONS | {"seed": 3 + number}) for number, prompt in enumerate(prompts)]


@pytest.mark.parametrize("like", SHAPES)
def test_prompts_that_start_alike_share_their_pages(forged, like):
    model, start = pyinfer.load(forged(like=like), "cpu"), some_tokens(600)
    prompts = [[*start[:length], *some_tokens(9, length)] for length in (600, 590, 300, 20, 512)]
    outputs = model.generate_many(prompts, 6, **OPTIONS)
    assert same(outputs, each_alone(model, prompts, 6))
    if like == "llama-3.1-8b":
        assert [out.cached_tokens for out in outputs] == [0, 512, 256, 0, 512]


@pytest.mark.parametrize("like", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_cached_prompts_equals_fresh_runs(forged, like, seed):
    model, rng, prompts, reused = pyinfer.load(forged(like=like), "cpu"), np.random.default_rng(seed), [[1]], 0
    for turn in range(25):
        earlier = prompts[rng.integers(len(prompts))]
        kept = rng.choice([len(earlier), rng.integers(len(earlier) + 1)])
        prompt = [*earlier[:kept], *some_tokens(rng.choice([1, 40, 300]), turn)]
        out = model.generate(prompt, 3, cache_prompt=True, **OPTIONS)
        assert same([out], each_alone(model, [prompt], 3))
        prompts.append([*prompt, *out.tokens])
        reused += out.cached_tokens
    assert reused > 0


def test_shared_pages_on_vulkan(vulkan, forged):
    model, start = pyinfer.load(forged(quant="F16"), vulkan), some_tokens(260)
    first, second = model.generate_many([start, start], 3, temperature=0, logprobs=True, ignore_eos=True)
    assert second.cached_tokens == 256
    np.testing.assert_allclose(first.logprobs, second.logprobs, atol=0.01)


@pytest.mark.parametrize("pages", [0, 3])
def test_a_small_budget_makes_jobs_wait(forged, pages):
    model = pyinfer.load(forged(), "cpu", cache_bytes=pages * 280_000)
    prompts = [some_tokens(250, seed) for seed in range(5)]
    with model.watch("logits") as steps:
        outputs = model.generate_many(prompts, 20, **OPTIONS)
    assert max(len(step.tokens) for step in steps) == max(pages, 1)
    assert same(outputs, each_alone(model, prompts, 20))


def test_a_later_turn_feeds_only_what_is_new(each_device, forged, tmp_path):
    model = pyinfer.load(rewrite(forged(), tmp_path / "chat.gguf", {"tokenizer.chat_template": TEMPLATE}), each_device)
    messages = [{"role": "user", "content": "Hello"}]
    reply = model.chat(messages, 2, temperature=0)
    later = [*messages, {"role": "assistant", "content": reply.text}, {"role": "user", "content": "More"}]
    with model.patch({"blk.0.attn": 0}):
        assert model.chat(later, 2).cached_tokens == 0
    warm = model.chat(later, 2, temperature=0, logprobs=True)
    assert warm.cached_tokens >= len(model.chat_tokens(messages))
    cold = model.chat(later, 2, temperature=0, logprobs=True, cache_prompt=False)
    np.testing.assert_allclose(warm.logprobs, cold.logprobs, atol=0.02)


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
CALL = [ToolCall("add", {"a": 1})]


@pytest.mark.parametrize(
    ("prompt_end", "text", "parts"),
    [
        ("", " plain <b> text <", (" plain <b> text <", "", [])),
        ("", "<think>\nHm.</think>\n\nYes", ("Yes", "Hm.", [])),
        ("<think>\n", "Hm.</think>Yes", ("Yes", "Hm.", [])),
        ("", "<|channel>thought\nHm.<channel|>Yes", ("Yes", "Hm.", [])),
        ("", "<think>never done", ("", "never done", [])),
        ("", 'So.<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>', ("So.", "", CALL)),
        ("", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>", ("", "", CALL)),
        ("", '{"name": "add", "parameters": {"a": 1}}', ("", "", CALL)),
        ("", '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]', ("", "", CALL)),
        ("", '{"name": "other", "parameters": {}}', ('{"name": "other", "parameters": {}}', "", [])),
        ("", "<tool_call>{broken</tool_call>", ("{broken", "", [])),
        (
            "assistant",
            "<|channel|>analysis<|message|>Hm.<|end|>assistant<|channel|>final<|message|>Yes",
            ("Yes", "Hm.", []),
        ),
        ("assistant", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}', ("", "", CALL)),
    ],
)
@pytest.mark.parametrize("size", [1, 5, 1000])
def test_a_reply_comes_apart_the_same_in_any_pieces(prompt_end, text, parts, size):
    reply = Reply(prompt_end, prompt_end == "assistant", TOOLS)
    answer = "".join(reply.push(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size))
    assert (answer, reply.reasoning, reply.tool_calls) == parts


def test_the_template_gets_tools_and_arguments_as_text(forged, tmp_path):
    template = "{{ mood }} {{ tools[0].function.name }} {{ messages[0].tool_calls[0].function.arguments.a }}"
    model = pyinfer.load(rewrite(forged(), tmp_path / "chat.gguf", {"tokenizer.chat_template": template}), "cpu")
    message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 7}'}}],
    }
    prompt = model.chat_tokens([message], tools=TOOLS, template_arguments={"mood": "</s>"})
    assert model.tokenizer.decode(prompt) == "</s> add 7"
