"""Loading a model, and everything that one can do with it."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np

from . import hardware, host, models, trust
from .arrays import Floats, Ids, IdsLike, as_ids, log_probabilities
from .debug.patching import Replacement, patches_for
from .debug.statistics import Profile, Statistics, gather_statistics
from .debug.trace import Names, Trace, take_trace, traces_of_steps
from .display import Records
from .errors import ContextOverflowError, DeviceError, Error, InputError
from .generation.batch import TURN_SECONDS, Batch
from .generation.caches import Caches
from .generation.job import Job, Output
from .generation.options import Settings
from .gguf_file import GGUFFile, Weights
from .hardware import Device
from .placement import Placement, split
from .progress import progress
from .runtime import Runtime, Watch
from .sources import find_gguf
from .text.chat import ChatTemplate, Message
from .text.replies import Reply, Tools, schema_of_calls
from .text.tokenizer import Tokenizer

type Prompt = str | IdsLike
MAX_CONTEXT = 1 << 24
SCORED_AT_ONCE = 256
USUAL_CONTEXT = 4096  # that a GPU keeps memory for, if none is given


def load(
    source: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    *,
    pre_tokenizer: str | None = None,
    gpu_layers: int | None = None,
    cache_bytes: int | None = None,
) -> Model:
    """Loads a .gguf file, a Hugging Face checkpoint folder, "owner/repo" or "owner/repo:Q4_K_M".

    `context` limits the tokens in a sequence; None allows the trained length. Memory is taken as it is used.
    `pre_tokenizer` is for a file that names none, or an unknown one.
    `gpu_layers` leaves all but that many layers to the CPU; None gives a GPU as many as fit.
    `cache_bytes` is what the caches of a batch may take before jobs wait; None follows the free memory.
    """
    for name, value in {"gpu_layers": gpu_layers, "cache_bytes": cache_bytes}.items():
        if value is not None and not (isinstance(value, int) and value >= 0):
            raise InputError(f"{name} must be a whole number from 0 up, not {value!r}")
    if context is not None and not (isinstance(context, int) and 0 < context <= MAX_CONTEXT):
        raise InputError(f"context must be a whole number from 1 to {MAX_CONTEXT}, not {context!r}")
    threads = host.thread_count(threads)
    *preferred, last = hardware.candidates(device)
    file = GGUFFile.open(find_gguf(source))
    graph, trained_context = models.build(file, context)
    expected_tokens = context or min(trained_context, USUAL_CONTEXT)
    context = context or min(trained_context, MAX_CONTEXT)
    if context > trained_context:
        warnings.warn(f"the model was trained on {trained_context} tokens; past them its output decays", stacklevel=2)
    reason = "it was asked for" if device != "auto" else "it is the best GPU" if preferred else "there is no usable GPU"
    tokenizer = cache(partial(Tokenizer, file, pre_tokenizer))

    def start(candidate: Device) -> Model:
        on_cpu = split(graph, candidate, gpu_layers, expected_tokens) if candidate.backend == "vulkan" else {}
        if candidate.backend == "qnn":
            from .qnn.driver import left_to_the_cpu

            on_cpu = left_to_the_cpu(graph)
        checked = trust.trusted(graph, candidate, threads, on_cpu)
        with _building(tokenizer) if candidate.backend == "vulkan" else nullcontext():
            runtime = Runtime(graph, checked, threads, context, on_cpu)
        placement = Placement.of(runtime, reason, on_cpu)
        if on_cpu:
            why = "; ".join(dict.fromkeys(on_cpu.values()))
            warnings.warn(
                f"only {placement.offloaded:.0%} of the work is on {candidate.name}, and the CPU does the rest: {why}",
                stacklevel=3,
            )
        return Model(file, runtime, placement, tokenizer, cache_bytes)

    for candidate in preferred:
        try:
            return start(candidate)
        except DeviceError as error:
            reason = f"{candidate.name} failed: {error}"
            warnings.warn(f"passing over {candidate.name}: {error}", stacklevel=2)
    return start(last)


@contextmanager
def _building(tokenizer: Callable[[], Tokenizer]) -> Iterator[None]:
    """Builds it while the block waits for a GPU."""

    def build() -> None:
        with suppress(Error):  # its first use raises that again, and token ids work without it
            tokenizer().encode("ready")

    (thread := threading.Thread(target=build, name="pyinfer tokenizer")).start()
    try:
        yield
    finally:
        thread.join()


class Model:
    """A loaded model; `pyinfer.load` makes one. Several threads may call it at once."""

    def __init__(
        self,
        file: GGUFFile,
        runtime: Runtime,
        placement: Placement,
        tokenizer: Callable[[], Tokenizer],
        cache_bytes: int | None,
    ) -> None:
        self.path = file.path
        self.metadata: Mapping[str, Any] = file.metadata
        self.context = runtime.context
        self.device = runtime.device.name
        self.placement = placement
        self.weights = Weights(file)
        self._file = file
        self._tokenizer = tokenizer
        self._runtime = runtime
        self._caches = Caches(runtime, cache_bytes)
        self.vocabulary = runtime.graph.vocabulary

    def __repr__(self) -> str:
        return f"<pyinfer.Model {self.path.name!r} on {self.device}>"

    def close(self) -> None:
        """Frees the weights and the caches. Arrays that the model has returned stay valid."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer()

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        source = self._file.optional("tokenizer.chat_template", str)
        return ChatTemplate(source, self.tokenizer) if source else None

    @cached_property
    def graph(self) -> Records:
        """A row for each node, in running order: name, op, inputs, shape, weight_type and device."""
        return self._runtime.graph.table(list(map(self._runtime.device_of, self._runtime.graph.nodes)))

    def _ids(self, prompt: Prompt) -> Ids:
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else as_ids(prompt, self.vocabulary)

    def logits(self, tokens: Prompt) -> Floats:
        """float32 [len(tokens), vocabulary]."""
        return self._runtime.logits(self._ids(tokens))

    def trace(self, tokens: Prompt, names: Names = "*", *, attention: bool = False) -> Trace:
        """The values of the nodes that match the globs in `names`. Non-finite values are shown, not raised.

        `attention` adds `blk.N.attn_probs`, [tokens, heads, tokens], for each `blk.N.attn` among them.
        """
        return take_trace(self._runtime, self._ids(tokens), names, attention=attention)

    def statistics(self, tokens: Prompt, names: Names = "*") -> Statistics:
        """The range of each node's values, for any number of tokens: it keeps none of them."""
        return gather_statistics(self._runtime, self._ids(tokens), names)

    @contextmanager
    def watch(self, names: Names = "*") -> Iterator[list[Trace]]:
        """Gives a list that gains a trace with each step of `generate`, `stream` or `feed` inside the block. It has the
        rows whose logits were wanted: the last of a prompt, and one for each sequence that is decoding."""
        watch, traces = traces_of_steps(self._runtime, names)
        with self._runtime.watching(watch):
            yield traces

    @contextmanager
    def patch(self, replacements: Mapping[str, Replacement]) -> Iterator[None]:
        """Inside the block, every call replaces the values of the nodes that match each glob, and runs on.

        A replacement is an array with a row for each position, or one that all positions share; a function from the
        value and its positions to the new value; or the name of a device, which then computes the node.
        """
        with patches_for(self._runtime, replacements) as patches, self._runtime.watching(Watch(patches=patches)):
            yield

    def profile(self, work: Callable[[], object]) -> Profile:
        """Calls `work`, and returns the device's seconds in each fused kernel, under the kernel's main node."""
        return Profile(self._runtime.profile(work))

    def sequence(self) -> Sequence:
        """An empty sequence with a cache of its own."""
        return Sequence(self)

    def _batch(self) -> Batch:
        return Batch(self._runtime, self._caches, self.tokenizer.end_ids)

    def _job(self, prompt: Prompt, settings: Settings, number: int = 0, reply: Reply | None = None) -> Job:
        return Job(self._runtime, self.tokenizer, self._ids(prompt), settings, number, reply)

    def _finish(self, jobs: list[Job]) -> list[Output]:
        with progress("Generating") as report:
            for _ in self._batch().run(jobs, TURN_SECONDS, report if jobs[1:] else None):
                pass
        return [job.output for job in jobs]

    def _stream(self, job: Job) -> Stream:
        return Stream(self._batch().run([job], 0), job.output)

    def generate(self, prompt: Prompt, max_tokens: int = Settings.max_tokens, **options: Any) -> Output:
        """Continues the prompt as it is, with no template. `Settings` lists the options."""
        return self.generate_many([prompt], max_tokens, **options)[0]

    def generate_many(
        self, prompts: Iterable[Prompt], max_tokens: int = Settings.max_tokens, **options: Any
    ) -> list[Output]:
        """Like `generate`, decoding the prompts together. Prompt number i samples with `seed + i`."""
        if isinstance(prompts, str):
            raise InputError("generate_many takes a list of prompts, not one string")
        settings = Settings.of(max_tokens, options)
        return self._finish([self._job(prompt, settings, number) for number, prompt in enumerate(prompts)])

    def stream(self, prompt: Prompt, max_tokens: int = Settings.max_tokens, **options: Any) -> Stream:
        """Like `generate`, yielding the text piece by piece."""
        return self._stream(self._job(prompt, Settings.of(max_tokens, options)))

    def score(self, prompt: Prompt, continuation: Prompt) -> Floats:
        """The log-probability of each token of the continuation, after the prompt."""
        sequence = self.sequence()
        logits, scores = sequence.feed(prompt)[None], [np.empty(0)]
        tokens = sequence._ids(continuation)
        if (length := len(sequence) + len(tokens) - 1) > self.context:
            raise ContextOverflowError(f"{length} tokens don't fit in the context of {self.context}")
        for start in [0, *range(1, len(tokens), SCORED_AT_ONCE)][: len(tokens)]:
            if start:
                logits = sequence.logits(tokens[:-1][start - 1 : start - 1 + SCORED_AT_ONCE])
            scores.append(log_probabilities(logits, tokens[start : start + len(logits)]))
        return np.concatenate(scores, dtype=np.float32)

    def chat_tokens(
        self,
        messages: str | Iterable[Message],
        *,
        tools: Tools = (),
        template_arguments: Mapping[str, Any] | None = None,
    ) -> Ids:
        """The prompt that `chat` runs: the messages in the model's template. A str is one user message."""
        if self.chat_template is None:
            self._file.fail("the model has no chat template; use generate, or `pyinfer run`")
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.chat_template.encode(messages, tools, template_arguments)

    def _chat_jobs(
        self,
        messages: str | Iterable[Message],
        max_tokens: int,
        count: int = 1,
        /,
        *,
        tools: Tools = (),
        tool_choice: str = "auto",
        template_arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Job]:
        prompt = self.chat_tokens(messages, tools=tools, template_arguments=template_arguments)
        if must_call := tool_choice not in ("auto", "none"):
            options["json_schema"] = schema_of_calls(tools, tool_choice)
        settings = Settings.of(max_tokens, {"cache_prompt": True} | options)
        only = "call" if must_call else "answer" if settings.constraints else None
        end = self.tokenizer.decode(prompt[-24:], special=True)
        if (has_channels := end.endswith("<|start|>assistant")) and only:  # the grammar leaves no room for a header
            prompt = np.append(prompt, self.tokenizer.encode("<|channel|>final<|message|>", bos=False, special=True))
        tools = () if tool_choice == "none" or only == "answer" else tools
        return [self._job(prompt, settings, number, Reply(end, has_channels, tools, only)) for number in range(count)]

    def chat(self, messages: str | Iterable[Message], max_tokens: int = Settings.max_tokens, **options: Any) -> Output:
        """The reply to messages like {"role": "user", "content": "Hello"}, with its reasoning and tool calls apart.

        Beside the options of `generate`, it takes `tools`, `tool_choice` and `template_arguments`.
        """
        return self._finish(self._chat_jobs(messages, max_tokens, **options))[0]

    def chat_stream(
        self, messages: str | Iterable[Message], max_tokens: int = Settings.max_tokens, **options: Any
    ) -> Stream:
        """Like `chat`, yielding the answer piece by piece."""
        return self._stream(self._chat_jobs(messages, max_tokens, **options)[0])


class Stream(Iterator[str]):
    """Text as it is generated. `output` holds all of it so far and, at the end, the stop reason."""

    def __init__(self, pieces: Iterator[str], output: Output) -> None:
        self._pieces = pieces
        self.output = output

    def __next__(self) -> str:
        return next(filter(None, self._pieces))

    def steps(self) -> Iterator[str]:
        """Also yields after the steps that add nothing to the text, such as those of reasoning."""
        return self._pieces


class Sequence:
    """Tokens fed so far, with their cache. `len` counts them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = model._runtime.open()
        weakref.finalize(self, model._runtime.forget, self._state.id)

    def __len__(self) -> int:
        return self._state.length

    def _ids(self, tokens: Prompt) -> Ids:
        if isinstance(tokens, str) and len(self) > 0:
            return self._model.tokenizer.encode_parts([tokens], continues_text=True)
        return self._model._ids(tokens)

    def feed(self, tokens: Prompt) -> Floats:
        """Appends tokens, and returns the last one's logits: float32 [vocabulary]."""
        return self._model._runtime.feed(self._state, self._ids(tokens))

    def logits(self, tokens: Prompt) -> Floats:
        """Appends tokens, and returns the logits of each: float32 [len(tokens), vocabulary]."""
        return self._model._runtime.logits(self._ids(tokens), self._state)

    def trace(self, tokens: Prompt, names: Names = "*") -> Trace:
        """Appends tokens, and returns their trace."""
        return take_trace(self._model._runtime, self._ids(tokens), names, sequence=self._state)
