"""Structured output: llguidance says which tokens may come next."""

import json
import weakref
from types import SimpleNamespace
from typing import Any

from ..arrays import Ids
from ..errors import InputError
from ..text.tokenizer import Tokenizer

SPECIAL = b"\xff"  # llguidance's mark on a token that is not text
_vocabularies: weakref.WeakKeyDictionary[Tokenizer, Any] = weakref.WeakKeyDictionary()


class _Wrapper(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return list(self.tokenizer.encode_parts(["" + text], continues_text=True).tolist())  # it must refuse bytes


def _vocabulary(tokenizer: Tokenizer, size: int) -> Any:
    import llguidance

    if tokenizer not in _vocabularies:
        ends = tokenizer.end_ids.tolist()
        if not ends:
            raise InputError("structured output needs a token that ends a turn, and this vocabulary has none")
        texts = [b"" if token in ends else tokenizer.to_bytes(token) for token in range(size)]
        tokens = [text or SPECIAL + f"<{token}>".encode() for token, text in enumerate(texts)]
        wrapper = _Wrapper(tokens=tokens, eos_token_id=ends[0], bos_token_id=None, tokenizer=weakref.proxy(tokenizer))
        _vocabularies[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapper), eos_token=ends)
    return _vocabularies[tokenizer]


class Constraint:
    def __init__(self, tokenizer: Tokenizer, size: int, kind: str, source: Any) -> None:
        """`size` is the number of logits."""
        try:
            import llguidance
        except ImportError:
            raise InputError(f'{kind} needs llguidance, which comes with the "structured" extra') from None
        self._kind = kind
        try:
            if kind == "json_schema":  # with free white space, a model may never get to the end
                schema = source if isinstance(source, str) else json.dumps(source)
                grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": " ?"})
            else:
                grammar = llguidance.grammar_from("regex" if kind == "regex" else "gbnf", source)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the {kind} is invalid: {error}") from None
        self._matcher = llguidance.LLMatcher(_vocabulary(tokenizer, size), grammar, log_level=0)
        self._check("is invalid")

    def _check(self, what: str) -> None:
        if self._matcher.is_error():
            raise InputError(f"the {self._kind} {what}: {' '.join(self._matcher.get_error().split())[:300]}")

    def mask_after(self, tokens: Ids) -> bytes:
        """A bit for each token that may follow these new ones."""
        self._matcher.consume_tokens(tokens.tolist())
        mask = self._matcher.compute_bitmask()
        self._check("can't be followed any further")
        return mask
