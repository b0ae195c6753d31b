"""Turns the bodies of requests into jobs. Any of `Settings` may be given by its own name."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..generation.job import Job
from ..generation.options import INT32_MAX, NAMES, Settings
from ..model import Model

type Body = Mapping[str, Any]
MOST_CHOICES = 128  # over all the prompts of a request


def field[T](body: Any, name: str, kind: type[T], default: Any = ...) -> T:
    value = body.get(name, default) if isinstance(body, Mapping) else ...
    if value is not default and isinstance(value, kind):
        return value
    if value is ... or value is not default:
        nouns: dict[type, str] = {
            str: "a string",
            int: "a whole number",
            bool: "true or false",
            list: "a list",
            dict: "an object",
        }
        raise InputError(f"{name} must be {nouns[kind]}")
    return default  # type: ignore[no-any-return]


def _biases(given: Any) -> dict[int, Any]:
    """OpenAI's API has an object, and llama-server also pairs, in which false bans a token."""
    try:
        return {int(token): -math.inf if bias is False else bias for token, bias in dict(given).items()}
    except TypeError, ValueError, OverflowError:
        raise InputError("logit_bias must map token ids to numbers") from None


def _format(body: Body) -> dict[str, Any]:
    wanted = field(body, "response_format", dict, {"type": "text"})
    if wanted.get("type") == "json_schema":
        return {"json_schema": field(field(wanted, "json_schema", dict), "schema", dict, {})}
    if wanted.get("type") not in ("text", "json_object"):
        raise InputError("the type of response_format must be text, json_object or json_schema")
    return {"json_schema": wanted.get("schema") or {"type": "object"}} if wanted["type"] == "json_object" else {}


def _options(body: Body, default_length: int) -> tuple[int, dict[str, Any]]:
    options = {"cache_prompt": True} | {name: body[name] for name in NAMES if name in body} | _format(body)
    options = {name: value for name, value in options.items() if (name, value) not in [("seed", -1), ("grammar", "")]}
    options["logit_bias"] = _biases(body.get("logit_bias", {}))
    for name in ("ignore_eos", "cache_prompt", "draft"):
        field(body, name, bool, False)
    length = options.pop("max_tokens", body.get("n_predict", default_length))
    length = body.get("max_completion_tokens", length)
    return INT32_MAX if length == -1 else length, options


def _count(body: Body, prompts: int = 1) -> int:
    count = field(body, "n", int, 1)
    if not 1 <= count * prompts <= MOST_CHOICES:
        raise InputError(f"n, times the number of prompts, must be from 1 to {MOST_CHOICES}")
    return count


def _as_text(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    if isinstance(parts := message.get("content"), list):
        if not all(field(part, "type", str) == "text" for part in parts):
            raise InputError("only text is supported in messages")
        message = message | {"content": "".join(field(part, "text", str) for part in parts)}
    return message | {"role": "system"} if message.get("role") == "developer" else message


def chat_jobs(model: Model, body: Body) -> list[Job]:
    length, options = _options(body, INT32_MAX)
    choice = body.get("tool_choice", "auto")
    effort = {"reasoning_effort": body["reasoning_effort"]} if "reasoning_effort" in body else {}
    return model._chat_jobs(
        list(map(_as_text, field(body, "messages", list))),
        length,
        _count(body),
        tools=field(body, "tools", list, []),
        tool_choice=choice if isinstance(choice, str) else field(field(choice, "function", dict), "name", str),
        template_arguments=effort | field(body, "chat_template_kwargs", dict, {}),
        **options,
    )


def completion_jobs(model: Model, body: Body, default_length: int) -> list[Job]:
    for name in ("echo", "suffix"):
        if body.get(name):
            raise InputError(f"{name} is not supported")
    length, options = _options(body, default_length)
    if (top := body.get("n_probs") or body.get("logprobs", False)) is not False:
        options |= {"logprobs": True, "top_logprobs": top}
    prompt, settings = body.get("prompt", ""), Settings.of(length, options)
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    count = _count(body, len(prompts))
    return [model._job(ids, settings, number) for ids in map(model._ids, prompts) for number in range(count)]
