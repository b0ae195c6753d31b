"""`pyinfer info` and `pyinfer devices`."""

import argparse
import math
from collections import Counter
from typing import Any

import numpy as np

from .. import hardware, models
from ..gguf_file import GGUFFile
from ..sources import find_gguf
from .shared import MODEL_HELP, add_command, add_json_option, print_json, print_table


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "info", info)
    parser.add_argument("model", help=MODEL_HELP)
    add_json_option(parser)
    add_json_option(add_command(commands, "devices", devices))


def info(options: argparse.Namespace) -> None:
    """Check and describe a model without loading its weights."""
    file = GGUFFile.open(find_gguf(options.model))
    if file.tensor_names:  # a vocabulary has none
        models.build(file)
    weights = [file.tensor(name) for name in file.tensor_names]
    types = dict(Counter(weight.type for weight in weights).most_common())
    facts = {
        "path": str(file.path),
        "architecture": file.metadata.get("general.architecture"),
        "parameters": sum(math.prod(weight.shape) for weight in weights),
        "bytes": sum(weight.blocks.nbytes for weight in weights),
        "tensors": types,
    }
    metadata = {
        key: f"[{len(value)} items]" if isinstance(value, list | np.ndarray) else value
        for key, value in file.metadata.items()
    }
    if options.json:
        print_json(facts | {"metadata": metadata})
        return
    facts["tensors"] = ", ".join(f"{count} {name}" for name, count in types.items())
    print_table(None, [(key, _brief(key, value)) for key, value in (facts | metadata).items()])


def _brief(key: str, value: object) -> str:
    if isinstance(value, str):
        return value if key == "path" or (len(value) <= 80 and "\n" not in value) else f"[{len(value)} characters]"
    return f"{value:g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def devices(options: argparse.Namespace) -> None:
    """List the devices, and say why any can't be used."""
    found = hardware.devices()
    if options.json:
        print_json(
            [{key: getattr(device, key) for key in ("name", "description", "available", "reason")} for device in found]
        )
        return
    chosen = hardware.candidates("auto")[0]
    states = [
        "used by auto" if device == chosen else "available" if device.available else device.reason for device in found
    ]
    print_table(
        ("device", "description", "state"),
        [(device.name, device.description, state) for device, state in zip(found, states, strict=True)],
    )
