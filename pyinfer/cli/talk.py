"""`pyinfer run` and `pyinfer chat`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from ..display import printable
from ..errors import InputError
from ..generation.job import Output
from ..generation.options import NUMBERS, Settings
from ..model import Model, Stream
from ..sources import HUB_NAME
from .shared import MODEL_HELP, add_command, add_json_option, add_load_options, load_model, print_json, read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {name: about for name, about in NUMBERS.items() if name != "top_logprobs"}


def add_commands(commands: Any) -> None:
    once, turns = add_command(commands, "run", run), add_command(commands, "chat", chat)
    for parser in (once, turns):
        parser.add_argument("model", nargs="?", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
        parser.add_argument("--system", help="a system message")
        add_load_options(parser)
        for name, about in SAMPLING.items():
            flag, default = f"--{name.replace('_', '-')}", getattr(Settings, name)
            parser.add_argument(
                flag, type=about["kind"], default=default, help=f"{about['meaning']} (default: {default})"
            )
        parser.add_argument("--stop", action="append", default=[], help="text that ends the reply; may be repeated")
        parser.add_argument("--json-schema", help="a JSON schema that the reply must follow")
        parser.add_argument("--regex", help="a regular expression that it must match")
        parser.add_argument("--grammar", help="a grammar that it must follow, in GBNF or Lark")
        parser.add_argument("--draft", help="a small model with the same vocabulary, whose guesses speed decoding up")
    once.add_argument("prompt", nargs="?", help="(default: standard input)")
    once.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_json_option(once)


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    sampling = {name: getattr(options, name) for name in [*SAMPLING, "stop", "json_schema", "regex", "grammar"]}
    Settings(**sampling)  # refuses bad values before a long download
    return sampling | {"draft": options.draft and load_model(options.draft, options)}


def _opening(options: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": options.system}] if options.system else []


def _show(stream: Stream, model: Model) -> Output:
    thought = 0
    for text in stream.steps():
        if fresh := stream.output.reasoning[thought:]:
            print(printable(fresh), end="", file=sys.stderr, flush=True)
            thought += len(fresh)
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    print()
    limits = {"length": "--max-tokens", "context": f"the context of {model.context} tokens"}
    if stream.output.stop_reason in limits:
        print(f"[cut off by {limits[stream.output.stop_reason]}]", file=sys.stderr)
    return stream.output


def _names_a_model(text: str) -> bool:
    with contextlib.suppress(OSError):  # a long prompt is no valid path
        return bool(Path(text).exists() or HUB_NAME.fullmatch(text) or (text.endswith(".gguf") and " " not in text))
    return False


def run(options: argparse.Namespace) -> None:
    """Answer one prompt."""
    source, prompt, sampling = options.model, options.prompt, _sampling(options)
    if prompt is None and source is not None and not _names_a_model(source):
        source, prompt = None, source
    if prompt is None:
        if sys.stdin.isatty():
            raise InputError('give a prompt: pyinfer run [MODEL] "Why is the sky blue?"')
        prompt = read_text(None)
    if not prompt.strip():
        raise InputError("the prompt is empty")
    with load_model(source or DEFAULT_MODEL, options) as model:
        if options.raw and options.system:
            raise InputError("--system needs the chat template, which --raw leaves out")
        if options.system or (model.chat_template and not options.raw):
            stream = model.chat_stream([*_opening(options), {"role": "user", "content": prompt}], **sampling)
        else:
            stream = model.stream(prompt, **sampling)
        if options.json:
            text, output = "".join(stream), stream.output
            result = {"text": text, "tokens": output.tokens.tolist(), "stop_reason": output.stop_reason}
            print_json(result | ({"reasoning": output.reasoning} if output.reasoning else {}))
        else:
            _show(stream, model)


def _fit(model: Model, messages: list[dict[str, str]], max_tokens: int) -> None:
    """Drops the oldest turns until there is room for a reply."""
    first, dropped = int(messages[0]["role"] == "system"), 0
    room = model.context - min(max_tokens, model.context // 4)
    while len(model.chat_tokens(messages)) > room and len(messages) > first + 1:
        del messages[first : first + 2]
        dropped += 1
    if dropped:
        print(
            f"[the context is full, so the oldest {'turn is' if dropped == 1 else f'{dropped} turns are'} forgotten]",
            file=sys.stderr,
        )


def chat(options: argparse.Namespace) -> None:
    """Hold a conversation."""
    sampling, messages, interactive = _sampling(options), _opening(options), sys.stdin.isatty()
    with load_model(options.model or DEFAULT_MODEL, options) as model:
        model.chat_tokens("")  # fails now if there is no template
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (gives input() line editing)
            print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
        while True:
            try:
                line = input("> " if interactive else "")
            except EOFError:
                return
            if not line.strip():
                continue
            asked = [*messages, {"role": "user", "content": line}]
            _fit(model, asked, options.max_tokens)
            stream = model.chat_stream(asked, **sampling)
            try:
                _show(stream, model)
            except KeyboardInterrupt:
                if not interactive:
                    raise
                print()
            messages = [*asked, {"role": "assistant", "content": stream.output.text}]
