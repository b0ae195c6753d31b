"""`pyinfer convert` and `pyinfer quantize`."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..making import convert as making
from ..making.mixes import QUANTS
from ..sources import locate
from .shared import add_command


def add_commands(commands: Any) -> None:
    converter, quantizer = add_command(commands, "convert", convert), add_command(commands, "quantize", quantize)
    converter.add_argument("model", help="a checkpoint folder, or owner/repo")
    quantizer.add_argument("model", help="a .gguf file, a checkpoint folder, or owner/repo")
    for parser in (converter, quantizer):
        parser.add_argument("output", type=Path, help="the .gguf file to write")
        parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    converter.add_argument("--quant", type=str.upper, choices=QUANTS, help="(default: the checkpoint's own type)")
    quantizer.add_argument("quant", type=str.upper, choices=QUANTS)


def _make(options: argparse.Namespace) -> None:
    output = options.output
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"can't write {output}: it must be a file in a folder that exists")
    if output.exists() and not options.overwrite:
        raise InputError(f"{output} exists; pass --overwrite to replace it")
    source, named_quant = locate(options.model)
    if source.is_dir():
        making.convert(source, output, options.quant or named_quant)
    elif options.quant:
        making.requantize(source, output, options.quant)
    else:
        raise InputError(f"{source} is not a checkpoint folder")
    print(f"{output}: {output.stat().st_size / 1e6:,.1f} MB")


def convert(options: argparse.Namespace) -> None:
    """Write a Hugging Face checkpoint as a GGUF file."""
    _make(options)


def quantize(options: argparse.Namespace) -> None:
    """Write a model again, with smaller weights."""
    _make(options)
