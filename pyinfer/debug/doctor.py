"""Checks everything between a file and its text, and says what to do about the first thing that is wrong."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from .. import models, reference
from ..arrays import Ids
from ..bench import Work, bench
from ..errors import Error
from ..gguf_file import GGUFFile
from ..model import Model
from ..sources import find_gguf
from ..text.tokenizer import Tokenizer
from ..weights import dequantize
from .comparing import compare
from .isolation import row_errors
from .perplexity import perplexity
from .plots import LARGEST_HALF

TEXT = (
    "Water boils at 100 degrees Celsius and freezes at zero. When the sun goes down in the evening, the sky turns red, "
    "and after a while the first stars come out."
)
AWKWARD_TEXT = "Caf\u00e9 \u4e16\u754c \U0001f642\n\n\tx = 12345;  y"
TOKENS = 32
CLUELESS_PERPLEXITY = 1000
DOWNLOAD_AGAIN = "Download or convert the model again, and compare its checksum with the publisher's."


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "note", "fault"]
    finding: str
    next_step: str = ""


class Doctor:
    def __init__(self, source: str, load: Callable[[], Model], times: bool = False) -> None:
        self._source, self._load, self._times = source, load, times

    @cached_property
    def _file(self) -> GGUFFile:
        return GGUFFile.open(find_gguf(self._source))

    @cached_property
    def _model(self) -> Model:
        return self._load()

    @cached_property
    def _tokens(self) -> Ids:
        try:
            tokens = self._model.tokenizer.encode(TEXT)
        except Error:
            tokens = np.arange(TOKENS, dtype=np.int32) % self._model.vocabulary
        return tokens[: min(TOKENS, self._model.context)]

    def checks(self) -> Iterator[Check]:
        """Stops at a fault that the later checks would only repeat."""
        steps = [
            ("file", self._check_file, "Follow the message. If the file is damaged, download it again.", True),
            ("weights", self._check_weights, DOWNLOAD_AGAIN, True),
            ("tokenizer", self._check_tokenizer, "Convert the model again, or name a pre_tokenizer in load.", False),
            ("device", self._check_device, "Run `pyinfer devices`, or use --device cpu.", True),
            ("template", self._check_template, "Use `pyinfer run --raw`, or a file with a working template.", False),
            ("batching", self._check_batching, "Use --device cpu.", False),
            ("fp16 headroom", self._check_headroom, DOWNLOAD_AGAIN, False),
            ("prediction", self._check_prediction, DOWNLOAD_AGAIN, False),
            *[("speed", self._check_speed, "Use --device cpu.", False)] * self._times,
        ]
        for name, run, next_step, is_fatal in steps:
            try:
                state, finding, *advice = run()
            except Error as error:
                state, finding, advice = "fault", str(error), []
            yield Check(name, state, finding, advice[0] if advice else next_step if state == "fault" else "")  # type: ignore[arg-type]
            if state == "fault" and is_fatal:
                return

    def _check_file(self) -> tuple[str, ...]:
        graph, context = models.build(self._file)
        architecture = self._file.metadata["general.architecture"]
        return (
            "ok",
            f"{architecture}, {len(self._file.tensor_names)} tensors, {len(graph.nodes)} nodes, context {context}",
        )

    def _check_weights(self) -> tuple[str, ...]:
        for name in self._file.tensor_names:
            weight = self._file.tensor(name)
            rows = weight.blocks.reshape(-1, weight.blocks.shape[-1])
            step = max(1, 4 * reference.WEIGHTS_AT_ONCE // weight.shape[-1])
            is_blank = len(rows) > 1
            for first in range(0, len(rows), step):
                floats = dequantize(rows[first : first + step], weight.type)
                if not (finite := np.isfinite(floats).all(axis=1)).all():
                    return "fault", f"{name} has NaN or infinity in row {first + finite.argmin()}"
                is_blank = is_blank and not floats.any()
            if is_blank and name.endswith(".weight"):
                return "fault", f"{name} is all zeros"
        return "ok", "all are finite"

    def _check_tokenizer(self) -> tuple[str, ...]:
        tokenizer = Tokenizer(self._file)
        for text in (TEXT, AWKWARD_TEXT):
            if (back := tokenizer.decode(tokenizer.encode(text))) != text:
                return "fault", f"{text!r} comes back as {back!r}"
        if not len(tokenizer.end_ids):
            return "note", "no token ends a reply, so each runs to its limit", "Pass --stop."
        return "ok", f"{len(tokenizer)} tokens; text survives a round trip"

    def _check_template(self) -> tuple[str, ...]:
        model = self._model
        if model.chat_template is None:
            return "note", "there is none, as is usual for a base model", "Use `pyinfer run`, not `pyinfer chat`."
        turns = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(["user", "assistant", "user"])]
        prompt = model.tokenizer.decode(model.chat_tokens(turns))
        if missing := [turn["content"] for turn in turns if turn["content"] not in prompt]:
            return "fault", f"it leaves out the message {missing[0]!r}"
        return "ok", "it renders a conversation"

    def _check_kernels(self, batch: int | None) -> tuple[str, ...]:
        report = compare(self._model, "reference", self._tokens, batch=batch)
        if report.ok:
            return "ok", f"{self._model.device} agrees with reference in all {len(report.nodes)} nodes"
        finding = " ".join(report.summary().splitlines()[1:3])
        if not np.isfinite(report.traces[1]["logits"]).all():
            return "fault", f"on reference too. {finding}", DOWNLOAD_AGAIN
        command = f"pyinfer compare {shlex.quote(self._source)} --device {self._model.device} --replay bug.replay"
        return (
            "fault",
            finding,
            f"Use another device, and report the file that `{command}{' --batch 1' * bool(batch)}` writes.",
        )

    def _check_device(self) -> tuple[str, ...]:
        return self._check_kernels(None)

    def _check_batching(self) -> tuple[str, ...]:
        if (verdict := self._check_kernels(1))[0] != "ok":
            return verdict
        sequence = self._model.sequence()
        singly = np.array([sequence.feed([token]) for token in self._tokens])
        error = np.median(row_errors(singly, self._model.logits(self._tokens)))
        return "ok", f"a token at a time, the logits {f'differ by {error:.2%} from' if error else 'equal'} a batch's"

    def _check_headroom(self) -> tuple[str, ...]:
        ranges = self._model.statistics(self._tokens)
        worst = ranges[ranges["largest"].argmax()]
        finding = f"the largest value is {worst['largest']:,.0f}, in {worst['name']}"
        if worst["largest"] < LARGEST_HALF:
            return "ok", f"{finding}: {worst['largest'] / LARGEST_HALF:.1%} of the limit"
        return (
            "note",
            f"{finding}: past the limit",
            "pyinfer is safe from this, but engines that use fp16 may overflow.",
        )

    def _check_prediction(self) -> tuple[str, ...]:
        value = perplexity(self._model, self._tokens).perplexity
        finding = f"perplexity {value:,.1f} on plain English"
        if value < CLUELESS_PERPLEXITY:
            return "ok", finding
        return (
            "note",
            f"{finding}, which is high",
            "If the model should know English, compare it with its source checkpoint.",
        )

    def _check_speed(self) -> tuple[str, ...]:
        model = self._model
        works = [Work("prefill", min(128, model.context)), Work("decode", min(32, model.context))]
        results = bench(model, model._runtime.threads, works, [], 1)
        return "ok", ", ".join(f"{result.work} {result.tokens_per_second:,.1f} tokens/s" for result in results)
