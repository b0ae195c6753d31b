"""Chat templates. A template comes from a model file, so it runs in a sandbox."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from ..arrays import Ids
from ..errors import InputError, ModelError
from .rendering import RefusalError, TemplateError, render, to_json
from .replies import Tools
from .tokenizer import Tokenizer

LONGEST_TEMPLATE = 1 << 18
type Message = Mapping[str, Any]
TOOLS_PREFACE = (
    "These functions are at hand:\n{}\n"
    'To call one, reply with <tool_call>{{"name": NAME, "arguments": OBJECT}}</tool_call>\n\n'
)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._mark = secrets.token_hex(16)

    def _hide_control_tokens(self, value: Any) -> Any:
        """Swaps their spellings for marks, so that only the template's own can become tokens."""
        if isinstance(value, str):
            parts = self._tokenizer.control_spellings.split(value)
            return "".join(part if isinstance(part, str) else f"{self._mark}.{part}." for part in parts)
        if isinstance(value, Mapping):
            return {self._hide_control_tokens(key): self._hide_control_tokens(item) for key, item in value.items()}
        return [self._hide_control_tokens(item) for item in value] if isinstance(value, list | tuple) else value

    def _restore_spellings(self, text: str) -> str:
        return re.sub(rf"{self._mark}\.(\d+)\.", lambda match: self._tokenizer.pieces[int(match[1])], text)

    def _render(self, given: dict[str, Any]) -> str:
        tokenizer = self._tokenizer
        bos, eos = ("" if token is None else tokenizer.pieces[token] for token in (tokenizer.bos_id, tokenizer.eos_id))
        if len(self.source) > LONGEST_TEMPLATE:
            raise ModelError(f"the model's chat template passes the limit of {LONGEST_TEMPLATE} characters")
        try:
            return render(self.source, given | {"add_generation_prompt": True, "bos_token": bos, "eos_token": eos})
        except RefusalError as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None
        except TemplateError as error:
            raise ModelError(f"the model's chat template failed: {error}") from None

    def encode(self, messages: Iterable[Message], tools: Tools = (), arguments: Mapping[str, Any] | None = None) -> Ids:
        """The tokens that ask for the next reply. `arguments` are further variables for the template."""
        messages = list(messages)
        if not messages or not all(map(_is_message, messages)):
            raise InputError(
                'messages must be a list like [{"role": "user", "content": "Hello"}], with text as content'
            )
        if not (isinstance(tools, list | tuple) and all(map(_names_a_function, tools))):
            raise InputError('tools must be a list like [{"type": "function", "function": {"name": "f", ...}}]')
        if not isinstance(arguments or {}, Mapping):
            raise InputError("the template's arguments must be a mapping")
        messages = [_as_templates_expect(message) for message in messages]
        given = {**(arguments or {}), "messages": messages} | ({"tools": tools} if tools else {})
        if not re.search(r"\btools\b", self.source):
            given["messages"] = _with_tools_as_text(messages, tools)
        tokenizer = self._tokenizer
        parts = tokenizer.control_spellings.split(self._render(self._hide_control_tokens(given)))
        restored = [self._restore_spellings(part) if isinstance(part, str) else part for part in parts if part != ""]
        if tokenizer.bos_id is not None and tokenizer.adds_bos and restored[:1] != [tokenizer.bos_id]:
            restored.insert(0, tokenizer.bos_id)
        return tokenizer.encode_parts(restored)


def _names_a_function(item: object) -> bool:
    function = item.get("function") if isinstance(item, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _is_message(message: object) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    calls = message.get("tool_calls") or []
    has_text = isinstance(message.get("content"), str) or (message.get("content") is None and bool(calls))
    return has_text and isinstance(calls, list | tuple) and all(map(_names_a_function, calls))


def _as_templates_expect(message: Message) -> Message:
    """OpenAI's API carries a call's arguments as JSON text, and lets a message with calls have no content."""
    calls = []
    for call in message.get("tool_calls") or []:
        arguments = call["function"].get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise InputError(f"the arguments of a tool call are not JSON: {error}") from None
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    own = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    return {"content": ""} | own | ({"tool_calls": calls} if calls else {})


def _with_tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    """For a template that knows nothing of tools, which would otherwise drop them without a word."""
    plain: list[Message] = []
    for message in messages:
        calls = (f"<tool_call>{to_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
        if message["role"] == "tool":
            plain.append({"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"})
        else:
            plain.append({**message, "content": message["content"] + "".join(calls)})
    if tools:
        listed = "\n".join(to_json(tool["function"]) for tool in tools)
        plain[0] = {**plain[0], "content": TOOLS_PREFACE.format(listed) + plain[0]["content"]}
    return plain
