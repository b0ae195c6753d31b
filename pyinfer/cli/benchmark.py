"""`pyinfer bench`."""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from .. import host
from ..bench import Result, Work, bench
from ..errors import InputError
from ..making.forge import forge
from ..making.shapes import SHAPES
from .shared import MODEL_HELP, add_command, add_json_option, add_load_options, load_model, print_json, print_table


def _counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",") if int(count) > 0]


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "bench", run)
    parser.add_argument("model", help=f"{MODEL_HELP}; or a shape to forge with random weights: {', '.join(SHAPES)}")
    parser.add_argument("--quant", help="the weight type or mix of a forged model (default: the shape's usual one)")
    parser.add_argument("--prefill", type=_counts, default="512", help="prompt lengths, 0 for none (default: 512)")
    parser.add_argument("--decode", type=_counts, default="128", help="tokens to generate, 0 for none (default: 128)")
    parser.add_argument("--depth", type=int, default=0, help="tokens that are already in the sequence (default: 0)")
    parser.add_argument(
        "--sequences",
        type=int,
        default=1,
        help="time only decode, of this many together; a peer is then llama-batched-bench",
    )
    parser.add_argument("--layers", type=int, help="of a forged model (default: the shape's own)")
    parser.add_argument("--rounds", type=int, default=3, help="timings to take the median of (default: 3)")
    parser.add_argument(
        "--peer", action="append", default=[], help='a llama-bench command to time too, such as "llama-bench -fa 0,1"'
    )
    add_load_options(parser)
    add_json_option(parser)


def _row(result: Result) -> list[str]:
    rate = (
        f"{result.gigabytes_per_second:,.1f} GB/s"
        if result.gigabytes_per_second
        else f"{result.teraops_per_second:,.2f} TOP/s"
    )
    row = [
        str(Work(result.work, result.tokens, result.depth, result.sequences)),
        f"{result.tokens_per_second:,.1f}",
        rate,
    ]
    for speed in result.peers.values():
        row += [f"{speed:,.1f}", f"{result.tokens_per_second / speed:.2f}x"]
    return row


def run(options: argparse.Namespace) -> None:
    """Time prefill and decode, beside other engines if given."""
    together = options.sequences > 1
    if options.depth < 0 or options.sequences < 1 or (together and (options.depth or len(options.decode) != 1)):
        raise InputError("--sequences goes with one --decode length and no --depth, and neither may be negative")
    names = ["decode"] if together else ["prefill", "decode"]
    works = [
        Work(name, tokens, options.depth, options.sequences) for name in names for tokens in getattr(options, name)
    ]
    if not works or options.rounds < 1:
        raise InputError("there is nothing to time: give a length to --prefill or --decode, and at least one round")
    if (options.quant or options.layers) and options.model not in SHAPES:
        raise InputError(f"--quant and --layers apply to a forged shape: {', '.join(SHAPES)}")
    peers = list(dict.fromkeys(options.peer))
    with tempfile.TemporaryDirectory() as folder:
        source = title = options.model
        if shape := SHAPES.get(options.model):
            shape = dataclasses.replace(
                shape, quant=options.quant or shape.quant, layers=max(options.layers or shape.layers, 1)
            )
            source, title = forge(shape, Path(folder, "forged.gguf")), f"{options.model} {shape.quant} (forged)"
        with load_model(source, options) as model:
            threads = host.thread_count(options.threads)
            results = bench(model, threads, works, peers, options.rounds)
    if options.json:
        print_json(
            {
                "model": title,
                "device": model.device,
                "threads": threads,
                "results": [dataclasses.asdict(result) for result in results],
            }
        )
        return
    print(f"{title} on {model.device} ({model.placement.kernels} kernels, {threads} threads)")
    peer_titles = [heading for number in range(len(peers)) for heading in (f"peer {number + 1} tokens/s", "ratio")]
    print_table(["work", "tokens/s", "rate", *peer_titles], map(_row, results))
    for number, peer in enumerate(peers):
        print(f"peer {number + 1}: {peer}")
