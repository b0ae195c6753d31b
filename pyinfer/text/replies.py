"""Takes a chat reply apart as it arrives: reasoning, the answer, and tool calls."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from .stream import settled_length

type Tools = Sequence[Mapping[str, Any]]
"""As in OpenAI's API: {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}."""

# From each part of a reply, the marks that end it and the parts that they start.
THINKING = {
    "answer": {"<think>": "reasoning", "<|channel>thought": "reasoning"},
    "reasoning": {"</think>": "answer", "<channel|>": "answer"},
}
CALLING = {
    "answer": {"<tool_call>": "call", "[TOOL_CALLS]": "call", "<|python_tag|>": "call"},
    "call": {"</tool_call>": "answer"},
}
CHANNELS = {"header": {"<|message|>": "named"}} | {
    part: {"<|end|>": "header"} for part in ("answer", "reasoning", "call")
}
MARKS = {mark for table in (THINKING, CALLING, CHANNELS) for ends in table.values() for mark in ends}
MARKS |= {"<|channel|>", "<|constrain|>", "<|channel>"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(8)}", compare=False)


def schema_of_calls(tools: Tools, choice: str) -> dict[str, Any]:
    """Of a call of the named tool, or of any if the choice is "required"."""
    functions = [tool["function"] for tool in tools if choice in ("required", tool["function"]["name"])]
    if not functions:
        raise InputError(f'tool_choice must be "auto", "none", "required" or a given tool\'s name, not {choice!r:.80}')
    calls = []
    for number, function in enumerate(functions):
        parameters = function.get("parameters") or {"additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise InputError(f"the parameters of the tool {function['name']!r:.80} must be a JSON schema")
        own = {"$id": f"urn:tool:{number}", "type": "object", **parameters}  # the id keeps its references its own
        parts = {"name": {"const": function["name"]}, "arguments": own}
        calls.append({"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False})
    return {"anyOf": calls}


class Reply:
    def __init__(self, prompt_end: str, has_channels: bool, tools: Tools, only: str | None = None) -> None:
        """A reply that a grammar holds to one part names it in `only`, and then has no marks."""
        self._tools = {tool["function"]["name"]: tool["function"] for tool in tools}
        tables = [] if only else [CHANNELS] if has_channels else [THINKING, CALLING] if tools else [THINKING]
        self._ends = {
            part: {mark: to for table in tables for mark, to in table.get(part, {}).items()} for part in CHANNELS
        }
        opened = not only and prompt_end.rstrip().endswith(tuple(THINKING["answer"]))
        self._part = only or ("header" if has_channels else "reasoning" if opened else "answer")
        self._held = self._gathered = self._recipient = ""
        self._is_fresh, self._has_answered = opened, has_channels
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []

    def push(self, text: str, is_last: bool) -> str:
        """Returns what the text adds to the answer."""
        self._held += text
        answer = ""
        while found := [(self._held.index(mark), mark) for mark in self._ends[self._part] if mark in self._held]:
            at, mark = min(found)
            next_part = self._ends[self._part][mark]
            answer += self._take(at) + self._end_part()
            self._held = self._held[len(mark) :]
            self._start_part(next_part)
        answer += self._take(len(self._held) if is_last else settled_length(self._held, self._ends[self._part]))
        if is_last and self._part == "header" and "<|" not in self._gathered:  # the model named no channel
            return answer + self._gathered
        return answer + (self._end_part() if is_last else "")

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        text = text.lstrip() if self._is_fresh else text
        self._is_fresh &= not text
        if self._part == "answer" and self._tools and not self._has_answered and text.lstrip().startswith("{"):
            self._part = "call"  # Llama 3 calls with bare JSON
        if self._part == "answer":
            self._has_answered |= bool(text.strip())
            return text
        if self._part == "reasoning":
            self.reasoning += text
        else:
            self._gathered += text
        return ""

    def _start_part(self, part: str) -> None:
        if part == "named":
            recipient = re.search(r"to=functions\.([^\s<]+)", self._gathered)
            self._recipient = recipient[1] if recipient else ""
            part = "call" if recipient else "reasoning" if "analysis" in self._gathered else "answer"
        self._part, self._gathered, self._is_fresh = part, "", True

    def _end_part(self) -> str:
        """What is no call of a known tool after all stays in the answer."""
        if self._part != "call":
            return ""
        try:
            calls = self._read_calls(self._gathered.strip())
            are_known = all(call.name in self._tools and isinstance(call.arguments, dict) for call in calls)
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            return self._gathered
        self.tool_calls += calls if are_known else []
        return "" if calls and are_known else self._gathered

    def _read_calls(self, text: str) -> list[ToolCall]:
        if self._recipient:
            return [ToolCall(self._recipient, json.loads(text))]
        if named := re.match(r"<function=([^>]+)>", text):  # Qwen 3.5
            kinds = self._tools[named[1]].get("parameters", {}).get("properties", {})
            pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", text, re.DOTALL)
            return [
                ToolCall(
                    named[1],
                    {
                        key: x if kinds.get(key, {}).get("type", "string") == "string" else json.loads(x)
                        for key, x in pairs
                    },
                )
            ]
        read = json.loads(text)
        return [
            ToolCall(call["name"], call.get("arguments", call.get("parameters")))
            for call in (read if isinstance(read, list) else [read])
        ]
