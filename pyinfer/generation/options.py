"""The settings of a generation, with llama.cpp's names and meanings."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from ..errors import InputError, UnknownNameError

if TYPE_CHECKING:
    from ..model import Model

INT32_MAX = 2**31 - 1
MOST_STOPS, LONGEST_STOP = 64, 1024


def _number(default: float | None, least: float, most: float, meaning: str, kind: type = float) -> Any:
    return field(default=default, metadata={"range": (least, most), "kind": kind, "meaning": meaning})


def _whole(default: int | None, least: int, meaning: str, most: int = INT32_MAX) -> Any:
    return _number(default, least, most, meaning, int)


class UnknownOptionError(UnknownNameError, TypeError):
    """As for any keyword that a function lacks."""


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `Model.generate` and its relatives, and so of the command line and the server."""

    max_tokens: int = _whole(256, 0, "the longest reply")
    temperature: float = _number(0.8, 0, math.inf, "0 is greedy")
    top_k: int = _whole(40, 0, "0 keeps all tokens")
    top_p: float = _number(0.95, 0, 1, "1 keeps all tokens")
    min_p: float = _number(0.05, 0, 1, "0 keeps all tokens")
    typical_p: float = _number(1.0, 0, 1, "1 keeps all tokens")
    top_n_sigma: float = _number(-1.0, -1, math.inf, "keeps logits this many deviations from the best; 0 is off")
    xtc_probability: float = _number(0.0, 0, 1, "how often the likeliest tokens are excluded")
    xtc_threshold: float = _number(0.1, 0, 1, "the probability from which a token counts among them")
    mirostat: int = _whole(0, 0, "2 uses Mirostat 2 in place of the filters", 2)
    mirostat_tau: float = _number(5.0, 0, 100, "the surprise that it aims for, in bits")
    mirostat_eta: float = _number(0.1, 0, 100, "how fast it learns")
    repeat_penalty: float = _number(1.0, 0.001, 1000, "divides the logits of recent tokens")
    frequency_penalty: float = _number(0.0, -1000, 1000, "is taken off for each recent use")
    presence_penalty: float = _number(0.0, -1000, 1000, "is taken off for any recent use")
    repeat_last_n: int = _whole(64, -1, "the tokens that count as recent; -1 is all")
    dry_multiplier: float = _number(0.0, 0, 1000, "punishes going on with a repeated run; 0 is off")
    dry_base: float = _number(1.75, 1, 1000, "how that grows with the run")
    dry_allowed_length: int = _whole(2, 1, "the run from which it applies")
    dry_penalty_last_n: int = _whole(-1, -1, "how far back it looks; -1 is all the way")
    seed: int | None = _whole(None, 0, "makes sampling repeatable", 2**64 - 1)
    keep_first: int | None = _whole(None, 0, "goes on past a full context, keeping this many first tokens")
    top_logprobs: int = _whole(0, 0, "the likeliest tokens to report at each step", 100)
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    draft: bool | Model | None = None
    cache_prompt: bool = False
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name, about in NUMBERS.items():
            value, (least, most), whole = getattr(self, name), about["range"], about["kind"] is int
            fits = isinstance(value, numbers.Integral if whole else numbers.Real) and least <= value <= min(most, 1e30)
            if not (fits or (value is None and getattr(Settings, name) is None)):
                noun = "a whole number" if whole else "a finite number"
                raise InputError(f"{name} must be {noun} from {least} to {most}, not {value!r:.80}")
        if self.mirostat == 1:
            raise InputError("mirostat must be 0 or 2")
        for name, texts in {"stop": self.stop_strings, "dry_sequence_breakers": self.dry_sequence_breakers}.items():
            listed = isinstance(texts, list | tuple) and len(texts) <= MOST_STOPS
            if not (listed and all(isinstance(text, str) and 0 < len(text) <= LONGEST_STOP for text in texts)):
                raise InputError(f"{name} must list at most {MOST_STOPS} strings of 1 to {LONGEST_STOP} characters")
        biases = self.logit_bias or {}
        if not (isinstance(biases, Mapping) and all(isinstance(x, numbers.Real) and x < 1e30 for x in biases.values())):
            raise InputError("logit_bias must map token ids to numbers; minus infinity bans a token")
        if not (isinstance(self.draft, bool | None) or hasattr(self.draft, "_runtime")):
            raise InputError(f"draft must be True, False, None or a loaded model, not {self.draft!r:.80}")
        if len(self.constraints) + bool(self.ignore_eos) > 1:
            raise InputError("give only one of json_schema, regex, grammar and ignore_eos")

    @classmethod
    def of(cls, max_tokens: int, options: Mapping[str, Any]) -> Settings:
        if unknown := set(options) - set(NAMES):
            raise UnknownOptionError(min(unknown), NAMES, "option")
        return cls(max_tokens, **options)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def constraints(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("json_schema", "regex", "grammar")}
        return {name: value for name, value in given.items() if value is not None}


NAMES = [option.name for option in fields(Settings)]
NUMBERS = {option.name: option.metadata for option in fields(Settings) if option.metadata}
