"""Prints the GPU tables of docs/speed.md, and draws its chart.

python benchmarks/gpu.py LLAMA_CPP_BIN [--rounds 3] [--chart docs/gpu.png] [--only seven cases width types]

The folder holds llama-bench and llama-batched-bench, with the Vulkan back end. TMPDIR needs 20 GB.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

from shared import compare, compare_starts, forged, program

import pyinfer
from pyinfer import hardware
from pyinfer.bench import Work
from pyinfer.making.shapes import FAST_TYPES

SEVEN = ["llama-3.1-8b", "llama-2-7b", "gemma-2-9b", "gpt-oss-20b", "qwen2-1.5b", "llama-3.2-1b", "tinyllama-1.1b"]
CASES = ["llama-3.1-8b", "llama-3.2-1b"]
WIDTH = ["qwen3-30b-a3b", "gemma-3-1b", "qwen3.5-4b", "gemma-4-e4b", "talkie-13b"]
USUAL = [Work("decode", 128), Work("prefill", 512)]
LONG = Work("prefill", 4096)
SHORT = [Work("prefill", tokens) for tokens in (2, 4, 5, 8, 16, 17, 32, 33, 64, 128)]
FILL_THE_CONTEXT = "import sys, pyinfer; pyinfer.load(sys.argv[1], 'vulkan').generate([1] * 2040, 8, ignore_eos=True)"


def peak_megabytes(command: list[Any]) -> float:
    """By how much the device's free memory falls while the command runs."""
    device = hardware.candidates("vulkan")[0]
    before = least = device.free_memory()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least = min(least, device.free_memory())
            time.sleep(0.002)
    return (before - least) / 1e6


def compare_memory(title: str, path: Path, peer: str) -> None:
    ours = peak_megabytes([sys.executable, "-c", FILL_THE_CONTEXT, path])
    theirs = peak_megabytes([*shlex.split(peer), "-m", path, "-p", "2048", "-n", "0", "-r", "1"])
    print(f"| {title}, MB at 2,048 tokens | {ours:,.0f} | {theirs:,.0f} ({ours / max(theirs, 1):.2f}x) |", flush=True)


def draw(ratios: dict[str, list[float]], card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for number, work in enumerate([*USUAL, LONG]):
        places = [model + 0.27 * (number - 1) for model in range(len(ratios))]
        axes.bar_label(
            axes.bar(places, [own[number] for own in ratios.values()], 0.27, label=str(work)), fmt="%.1f", size=8
        )
    axes.set_xticks(range(len(ratios)), [title.replace(" ", "\n") for title in ratios], size=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.margins(y=0.2)
    axes.set(title=card, ylabel="times llama.cpp's speed on Vulkan")
    axes.legend(ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def time_the_seven(peer: str, rounds: int) -> dict[str, list[float]]:
    ratios = {}
    for name in SEVEN:
        with forged(name) as (title, path):
            with warnings.catch_warnings(action="ignore"), pyinfer.load(path, "vulkan", context=LONG.tokens) as model:
                ratios[title] = compare(title, model, USUAL, rounds, [peer])
                ratios[title] += compare(title, model, [LONG], rounds, [f"{peer} -ub 2048"])
            compare_memory(title, path, peer)
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    print("| geometric means | |", ", ".join(f"{mean:.2f}x" for mean in means), "|")
    return ratios


def time_cases(peer: str, batched: str, rounds: int) -> None:
    for name in CASES:
        with forged(name) as (title, path):
            with pyinfer.load(path, "vulkan") as model:
                compare(title, model, SHORT, rounds, [peer])
                if name == "llama-3.1-8b":
                    compare(title, model, [Work("decode", 128, 8192)], rounds, [peer])
                    for sequences in (4, 16, 32):
                        compare(title, model, [Work("decode", 64, sequences=sequences)], rounds, [batched])
            compare_starts(title, path, "vulkan", peer)
            with patch.dict(os.environ, PYINFER_VULKAN_TIER="portable"), pyinfer.load(path, "vulkan") as model:
                compare(f"{title}, portable tier", model, USUAL, rounds)


def time_usual(name: str, peers: list[list[str]], rounds: int, **changes: Any) -> None:
    with forged(name, **changes) as (title, path), pyinfer.load(path, "vulkan") as model:
        compare(title, model, USUAL, rounds, *peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--only", nargs="+", default=["seven", "cases", "width", "types"])
    options = parser.parse_args()
    peer = f"{program(options.llama_cpp, 'llama-bench')} -fa 1"

    print("| work | pyinfer | llama.cpp |\n| --- | --- | --- |")
    if "seven" in options.only:
        ratios = time_the_seven(peer, options.rounds)
        if options.chart:
            draw(ratios, hardware.candidates("vulkan")[0].description.partition(" (")[0], options.chart)
    if "cases" in options.only:
        time_cases(peer, f"{program(options.llama_cpp, 'llama-batched-bench')} -fa on", options.rounds)
    for name in WIDTH if "width" in options.only else []:
        time_usual(name, [] if name.startswith("talkie") else [[peer]], options.rounds)  # which is too new for it
    for quant in FAST_TYPES if "types" in options.only else []:
        time_usual("llama-3.2-1b", [[peer]], options.rounds, quant=quant)


if __name__ == "__main__":
    main()
