"""`pyinfer run` and `pyinfer chat`."""

import argparse
import contextlib
import io
import json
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
    once.add_argument("--file", type=Path, help="a UTF-8 file that holds the prompt")
    once.add_argument("--messages", type=Path, metavar="FILE", help="a JSON file with a conversation to reply to")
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
    return bool(Path(text).exists() or HUB_NAME.fullmatch(text) or (text.endswith(".gguf") and " " not in text))


def _read_messages(path: Path) -> list[Any]:
    """A list of messages, by itself or as in the body of a request."""
    try:
        read = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(messages := read.get("messages") if isinstance(read, dict) else read, list):
        raise InputError(f'{path} must hold a list like [{{"role": "user", "content": "Hello"}}]')
    return messages


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is None and file is None and sys.stdin.isatty():
        raise InputError('give a prompt: pyinfer run [MODEL] "Why is the sky blue?"')
    text = read_text(file) if prompt is None else prompt
    if not text.strip():
        raise InputError("the prompt is empty")
    return text


def run(options: argparse.Namespace) -> None:
    """Answer one prompt."""
    source, prompt, sampling = options.model, options.prompt, _sampling(options)
    if prompt is None and source is not None and not _names_a_model(source):
        source, prompt = None, source
    if sum(given is not None for given in (prompt, options.file, options.messages)) > 1:
        raise InputError("give only one of a prompt, --file and --messages")
    if (needs_template := bool(options.system or options.messages)) and options.raw:
        raise InputError("--system and --messages need the chat template, which --raw leaves out")
    if options.messages:
        messages = _read_messages(options.messages)
    else:
        messages = [{"role": "user", "content": _read_prompt(prompt, options.file)}]
    with load_model(source or DEFAULT_MODEL, options) as model:
        if needs_template or (model.chat_template and not options.raw):
            if prompt is None and not options.messages:  # editors and echo end a text with a newline
                messages[0]["content"] = messages[0]["content"].rstrip()
            stream = model.chat_stream([*_opening(options), *messages], **sampling)
        else:
            stream = model.stream(messages[0]["content"], **sampling)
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
        elif isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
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
