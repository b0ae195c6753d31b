"""`pyinfer serve` on loopback, driven by OpenAI's own client."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from helpers import REAL_MODEL, TEMPLATE, floats_of, rewrite
from servers import serving

import pyinfer

BAD_TOKEN, CONTEXT = 383, 600
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "w1", "n_predict": -1, "ignore_eos": True, "keep_first": 1}


@pytest.fixture(scope="module")
def path(forged, tmp_path_factory):
    table, output = floats_of(forged(), "token_embd.weight"), floats_of(forged(), "output.weight")
    table[BAD_TOKEN], output[BAD_TOKEN] = np.nan, 0
    tensors = {"token_embd.weight": table, "output.weight": output}
    return rewrite(
        forged(), tmp_path_factory.mktemp("served") / "tiny.gguf", {"tokenizer.chat_template": TEMPLATE}, tensors
    )


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--context", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def local(path):
    return pyinfer.load(path, "cpu", context=CONTEXT)


def test_choices_with_logprobs_whole_and_streamed(server, local):
    ask = {"model": "any", "messages": HELLO, "max_tokens": 12, "seed": 5, "n": 3, "logprobs": True, "top_logprobs": 2}
    expected = [local.chat(HELLO, 12, seed=5 + number, top_logprobs=2) for number in range(3)]
    whole = server.client().chat.completions.create(**ask)
    chunks = list(server.client().chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    for choice, out in zip(whole.choices, expected, strict=True):
        pieces = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert choice.message.content == out.text == "".join(piece.delta.content for piece in pieces)
        assert (choice.finish_reason, pieces[-1].finish_reason, pieces[0].delta.role) == (
            "length",
            "length",
            "assistant",
        )
        assert [row for piece in pieces for row in piece.logprobs.content] == choice.logprobs.content
        assert [row.logprob for row in choice.logprobs.content] == out.logprobs.tolist()
        assert [
            [top.logprob for top in row.top_logprobs] for row in choice.logprobs.content
        ] == out.top_logprobs.tolist()
    for usage in (whole.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(local.chat_tokens(HELLO)), 36)


def test_the_other_endpoints(server, local):
    out = local.generate("w1 w2", 16, temperature=0, top_logprobs=1)
    both = server.client().completions.create(model="any", prompt=["w1 w2", "w3"], temperature=0, logprobs=1)
    assert (both.choices[0].text, both.choices[0].logprobs.token_logprobs) == (out.text, out.logprobs.tolist())
    assert both.choices[1].text == local.generate("w3", 16, temperature=0).text
    _, said = server.call("/completion", {"prompt": "w1 w2", "n_predict": 16, "temperature": 0, "seed": -1})
    assert (said["content"], said["tokens"], said["stop_type"]) == (out.text, out.tokens.tolist(), "limit")
    assert server.call("/tokenize", {"content": "é</s>", "add_special": True})[1]["tokens"] == [1, 259, 198, 172, 2]
    assert [model.id for model in server.client().models.list()] == ["tiny"]
    assert server.call("/health") == (200, {"status": "ok"})
    assert server.metric("generated_tokens_total") >= 48


def test_a_schema_and_a_forced_tool_call(server):
    schema = {
        "type": "object",
        "properties": {"sure": {"type": "boolean"}},
        "required": ["sure"],
        "additionalProperties": False,
    }
    create, tools = (
        server.client().chat.completions.create,
        [{"type": "function", "function": {"name": "vote", "parameters": schema}}],
    )
    shaped = create(
        model="any",
        messages=HELLO,
        response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
    )
    assert list(json.loads(shaped.choices[0].message.content)) == ["sure"]
    (choice,) = create(model="any", messages=HELLO, tools=tools, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, list(json.loads(call.function.arguments))) == (
        "tool_calls",
        "vote",
        ["sure"],
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "counted"}]}
    named = {"type": "function", "function": {"name": "vote"}}
    chunks = create(model="any", messages=[*HELLO, choice.message, result], tools=tools, tool_choice=named, stream=True)
    assert [call.function.name for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []] == ["vote"]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 9, "repeat_penalty": 1.3}])
def test_every_front_end_gives_the_same_tokens(server, local, path, command, sampling):
    prompt = "w7 " * 90 + str(sampling)
    expected = local.generate(prompt, 24, **sampling).tokens.tolist()
    flags = [word for name, value in sampling.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert (
        json.loads(command("run", path, prompt, "--raw", "--json", "--max-tokens", 24, *flags)[0])["tokens"] == expected
    )
    ask = {"prompt": prompt, "n_predict": 24, **sampling}
    cold, warm = (server.call("/completion", ask)[1] for _ in range(2))
    with ThreadPoolExecutor(16) as clients:
        others = [ask | {"prompt": prompt[: 20 * n + 5], "seed": n} for n in range(15)]
        among = list(clients.map(lambda body: server.call("/completion", body)[1], [*others[:8], ask, *others[8:]]))[8]
    assert cold["tokens"] == warm["tokens"] == among["tokens"] == expected
    assert warm["tokens_cached"] == warm["tokens_evaluated"] - 1 > cold["tokens_cached"]


def test_errors_have_openais_shape_and_spare_other_requests(server):
    create = server.client().completions.create
    with pytest.raises(openai.BadRequestError) as caught:
        create(model="any", prompt=[5] * (CONTEXT + 1), stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="top_p"):
        create(model="any", prompt="w1", top_p=7)
    with server.hanging_up(ENDLESS | {"logit_bias": [[BAD_TOKEN, False]]}):
        server.await_jobs(1)
        with pytest.raises(openai.InternalServerError, match=r"token_embd .* position 1"):
            create(model="any", prompt=[5, BAD_TOKEN])
        with pytest.raises(openai.APIError, match="token_embd"):
            list(create(model="any", prompt=[5], logit_bias={str(BAD_TOKEN): 100}, stream=True))
        assert server.metric("running_jobs") == 1
    server.await_jobs(0)


MALFORMED = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe\xfd",
    b"[" * 5000,
    b'{"prompt": "\\ud800", "messages": [{"role": "user", "content": "\\ud800"}]}',
    *({"prompt": value, "messages": value} for value in (7, [], [[]], [1.5], [{}], [-1], [10**30], [{"role": 1}])),
    *(
        {"prompt": "w1", "messages": HELLO, name: value}
        for name in ("n", "stream", "stop", "seed", "max_tokens", "logit_bias", "response_format", "draft", "grammar")
        for value in (-2, [[]], {"x": {}})
    ),
]


@pytest.mark.parametrize("endpoint", ["/completion", "/v1/chat/completions"])
def test_a_malformed_body_is_a_400(server, endpoint):
    for body in MALFORMED:
        status, said = server.call(endpoint, body)
        assert (status, said["error"]["type"]) == (400, "invalid_request_error"), body


def test_limits(server):
    assert server.call("/tokenize", {"content": "x" * (8 << 20)})[0] == 413
    with contextlib.ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(server.hanging_up(ENDLESS | {"n": 128, "logit_bias": [[BAD_TOKEN, False]]}))
        server.await_jobs(1024)
        assert server.call("/completion", {"prompt": "w1"})[0] == 429
    server.await_jobs(0)


def test_who_may_call(server, path, command):
    for headers in ({"Host": "example.com"}, {"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "["}):
        assert server.call("/v1/models", **headers)[0] == 403
    assert server.call("/v1/models", Host="localhost:1", Origin="http://[::1]:3000")[0] == 200
    assert "needs an API key" in command("serve", path, "--host", "0.0.0.0", status=1, PYINFER_API_KEY="")[1]
    with serving(path, "--api-key", "secret") as locked:
        with pytest.raises(openai.AuthenticationError):
            locked.client("guess").models.list()
        assert (locked.call("/metrics")[0], locked.call("/health")[0]) == (401, 200)
        assert locked.call("/metrics", Host="localhost/health?")[0] in (400, 401)
        assert locked.client("secret").models.list().data


def test_a_soak_gives_no_wrong_answer_and_holds_no_memory(server, local):
    prompts = [f"w{number} " * (1 + 7 * number) for number in range(12)]
    banned = {BAD_TOKEN: -100}
    expected = [local.generate(prompt, 8, seed=1, logit_bias=banned).tokens.tolist() for prompt in prompts]

    def one(number):
        if number % 5 == 3:
            with server.hanging_up(ENDLESS | {"stream": number % 2 == 0}):
                time.sleep(number % 3 / 200)
            return True
        if number % 5 == 4:
            return server.call("/completion", MALFORMED[number % len(MALFORMED)])[0] == 400
        ask = {"prompt": prompts[number % 12], "n_predict": 8, "seed": 1, "logit_bias": banned}
        return server.call("/completion", ask)[1]["tokens"] == expected[number % 12]

    sizes = []
    with ThreadPoolExecutor(12) as clients:
        for numbers in (range(500), range(500, 2000)):
            assert all(clients.map(one, numbers))
            server.await_jobs(0)
            sizes.append(server.process.memory_info().rss)
    assert sizes[1] - sizes[0] < 30e6


def test_the_real_model(real_model):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    with serving(REAL_MODEL) as running:
        create = running.client().chat.completions.create
        (choice,) = create(model="any", messages=question, temperature=0).choices
        assert (choice.message.content, choice.finish_reason) == (real_model.chat(question, temperature=0).text, "stop")
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        assert (
            "Paris"
            in json.loads(
                create(model="any", messages=question, temperature=0, response_format=wanted).choices[0].message.content
            )["city"]
        )
