"""Options and output that several commands have in common."""

import argparse
import io
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..display import Table
from ..errors import InputError
from ..model import Model, load

MODEL_HELP = "a .gguf file, a checkpoint folder, owner/repo, or owner/repo:Q4_K_M"


def add_command(commands: Any, name: str, run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(command=run)
    return parser


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="auto, cpu, vulkan, vulkan:1, qnn or reference (default: auto)"
    )


def add_load_options(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument("--threads", type=int, help="CPU threads (default: one for each core)")
    parser.add_argument("--context", type=int, help="the most tokens in a sequence (default: the trained length)")
    parser.add_argument("--gpu-layers", type=int, help="the layers that a GPU runs (default: as many as fit)")


def load_model(source: str | os.PathLike[str], options: argparse.Namespace) -> Model:
    return load(source, options.device, options.threads, options.context, gpu_layers=options.gpu_layers)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show(table: Table) -> None:
    print(table.text(shutil.get_terminal_size().columns) if sys.stdout.isatty() else table.text())


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    show(Table(header, rows))


def read_text(path: Path | None) -> str:
    """A file, or standard input."""
    try:
        with io.TextIOWrapper(path.open("rb") if path else sys.stdin.buffer, encoding="utf-8-sig") as text:
            return text.read()
    except UnicodeError as error:
        raise InputError(f"{path or 'standard input'} is not UTF-8 text: {error}") from None
