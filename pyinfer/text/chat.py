"""Chat templates. A template comes from a model file, so it runs in a sandbox."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from ..arrays import Ids
from ..errors import Error, InputError, ModelError
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Message = Mapping[str, Any]


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._mark = secrets.token_hex(16)

    @cached_property
    def _template(self) -> Template:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
        # These tags only mark the assistant's text for training.
        return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", self.source))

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

    def _render(self, messages: list[Message]) -> str:
        tokenizer = self._tokenizer
        bos, eos = ("" if token is None else tokenizer.pieces[token] for token in (tokenizer.bos_id, tokenizer.eos_id))
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, bos_token=bos, eos_token=eos)
        except Error:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise ModelError(f"the model's chat template failed: {type(error).__name__}: {error}") from None

    def encode(self, messages: Iterable[Message]) -> Ids:
        """The tokens that ask for the next reply."""
        messages = list(messages)
        if not messages or not all(_is_message(message) for message in messages):
            raise InputError(
                'messages must be a list like [{"role": "user", "content": "Hello"}], with text as content'
            )
        tokenizer = self._tokenizer
        parts = tokenizer.control_spellings.split(self._render(self._hide_control_tokens(messages)))
        restored = [self._restore_spellings(part) if isinstance(part, str) else part for part in parts if part != ""]
        if tokenizer.bos_id is not None and tokenizer.adds_bos and restored[:1] != [tokenizer.bos_id]:
            restored.insert(0, tokenizer.bos_id)
        return tokenizer.encode_parts(restored)


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
