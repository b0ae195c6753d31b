"""How byte-level BPE vocabularies cut text into words, by the names that GGUF files use. The patterns are part of each
publisher's tokenizer definition."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Applied in turn. Each cuts out its matches, and keeps what lies between them."""
    whole_words: bool = False
    """A word that is in the vocabulary is taken whole, whatever the merges would make of it."""
    composes: bool = False
    """Text is put in Unicode's NFC form first."""
    adds_bos: bool = False
    """For files that don't say."""
    starters: str = string.ascii_letters + string.punctuation
    """A space before one of these must always start a word."""

    @cached_property
    def _cutters(self) -> list[Callable[[str], list[str]]]:
        import regex

        # A pattern that ends by taking any spaces leaves nothing between its matches.
        return [
            regex.compile(pattern).findall if pattern.endswith(r"|\s+") else regex.compile(f"({pattern})").split
            for pattern in self.patterns
        ]

    def split(self, text: str) -> list[str]:
        words = self._cutters[0](text)
        for cut in self._cutters[1:]:
            words = list(chain.from_iterable(map(cut, filter(None, words))))
        return words


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?:'(?i:s|t|re|ve|m|ll|d))"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _plain_words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_MARKED_WORDS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo": Splitting((GPT2_WORDS,)),
    "smollm starcoder refact": Splitting((r"\p{N}", GPT2_WORDS)),
    "llama-bpe llama3 llama-v3": Splitting((_plain_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
    "smaug-bpe dbrx": Splitting((_plain_words(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen": Splitting((_plain_words(r"\p{N}"),), composes=True),
    "qwen35": Splitting((_MARKED_WORDS,), composes=True),
    "tekken pixtral": Splitting((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 talkie": Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),), whole_words=True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"), starters=string.ascii_letters),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
