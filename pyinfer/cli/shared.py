"""Options and output that several commands have in common."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..model import Model, load

MODEL_HELP = "a .gguf file, a checkpoint folder, owner/repo, or owner/repo:Q4_K_M"


def add_command(commands: Any, name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(command=run)
    return parser


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_load_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, vulkan, vulkan:1 or reference (default: auto)")
    parser.add_argument("--threads", type=int, help="CPU threads (default: one for each core)")
    parser.add_argument("--context", type=int, help="the most tokens in a sequence (default: the trained length)")


def load_model(source: str | os.PathLike[str], options: argparse.Namespace) -> Model:
    return load(source, options.device, options.threads, options.context)


def printable(text: str) -> str:
    """Text from a file or a model must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    columns = [Column(Text(title), overflow="fold") for title in header or [""] * len(cells[0])]
    table = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in cells:
        table.add_row(*row)
    console = Console()
    Console(width=console.width if console.is_terminal else 1000).print(table)
