"""Prints the CPU tables of docs/speed.md.

python benchmarks/cpu.py LLAMA_CPP_BIN [IK_LLAMA_CPP_BIN] [--rounds 3] [--only models cases drafts width]

The folders hold the peers' programs, compiled for this machine: llama-bench of both, llama.cpp's llama-batched-bench,
and ik_llama.cpp's llama-sweep-bench.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from shared import compare, compare_starts, forged, program, row

import pyinfer
from pyinfer.bench import Work, bench, time_peer, time_warm
from pyinfer.host import default_threads
from pyinfer.making.shapes import FAST_TYPES, SHAPES

MODELS = [
    ("llama-3.2-1b", {}),
    ("llama-3.2-1b", {"quant": "Q4_0"}),
    ("qwen2-1.5b", {}),
    ("qwen3-0.6b", {}),
    ("tinyllama-1.1b", {}),
    ("gpt-oss-20b", {"layers": 4}),
]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
PASSAGE = (
    "The lighthouse stood on a low rock at the mouth of the harbour. Every evening the keeper climbed its ninety "
    "steps, trimmed the wick, and wound the clockwork that turned the lens. In winter the sea broke over the gallery, "
    "and no boat could land for weeks. He kept a log of the weather, the ships that passed, and the birds that struck "
    "the glass, and when the light was made automatic he took the log with him."
)
ARCHITECTURES = [
    *("qwen3-30b-a3b", "qwen3.5-4b", "qwen3.5-35b-a3b", "phi-3-mini"),
    *("gemma-2-9b", "gemma-3-1b", "gemma-4-26b-a4b", "talkie-13b"),
]
DEPTH = 8192
PEAK_MEMORY = """import sys, pyinfer
pyinfer.load(sys.argv[1], "cpu").generate(range(512), 8)
print(open("/proc/self/status").read())"""


def sweep_to_depth(ik: Path, path: Path) -> list[float]:
    """The speeds of prefill and of decode. Its llama-bench can't start at a depth."""
    options = f"-c {DEPTH + 512} -b 512 -ub 512 -n 32 -t {default_threads()} -fa on -rtr --output-format jsonl".split()
    printed = subprocess.check_output([ik / "llama-sweep-bench", "-m", path, *options], stderr=subprocess.STDOUT)
    last = json.loads(re.findall(rb"\{.*speed_pp.*\}", printed)[-1])
    return [last["speed_pp"], last["speed_tg"]]


def time_depth(llama_cpp: str, ik: Path | None, rounds: int) -> None:
    works = [Work("prefill", 512, DEPTH), Work("decode", 64, DEPTH)]
    with forged("llama-3.2-1b", layers=2) as (title, path), pyinfer.load(path, "cpu") as model:
        results, swept = (
            bench(model, default_threads(), works, [llama_cpp], rounds),
            sweep_to_depth(ik, path) if ik else [],
        )
    for index, result in enumerate(results):
        row(f"{title}, {works[index]}", result.tokens_per_second, result.peers[llama_cpp], *swept[index : index + 1])


def print_peak_memory(title: str, path: Path) -> None:
    status = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path], text=True)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024
    print(f"| {title}, peak MB for a file of {path.stat().st_size / 1e6:.0f} | {peak / 1e6:.0f} |", flush=True)


def time_drafts(peer: str) -> None:
    with pyinfer.load(REAL_MODEL, "cpu") as model:
        plain = Work("decode", 64)
        theirs = time_peer(peer, model, default_threads(), [plain])[plain]
        for title, prompt in {"quoting": f"Repeat this text exactly: {PASSAGE}", "writing": "Tell a story."}.items():
            for draft in (False, True):

                def reply(tokens: int, prompt: str = prompt, draft: bool = draft) -> pyinfer.Output:
                    return model.chat(prompt, tokens, temperature=0, draft=draft)

                seconds = time_warm(lambda: reply(90)) - time_warm(lambda: reply(1))
                row(f"SmolLM2 {title}, draft={draft}", (len(reply(90).tokens) - 1) / seconds, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("ik", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["models", "cases", "drafts", "width"])
    options = parser.parse_args()
    timer = f"{program(options.llama_cpp, 'llama-bench')} -fa 1 --repack"
    llama_cpp, batched = [f"{timer} 0,1"], f"{program(options.llama_cpp, 'llama-batched-bench')} -fa on"
    ik = [[f"{program(options.ik, 'llama-bench')} -fa 1 -rtr {repack}" for repack in (0, 1)]] if options.ik else []

    def time(name: str, works: list[Work], *peers: list[str], **changes: Any) -> None:
        with forged(name, **changes) as (title, path), pyinfer.load(path, "cpu") as model:
            compare(title, model, works, options.rounds, *peers)

    print("| work | pyinfer | llama.cpp | ik_llama.cpp |\n| --- | --- | --- | --- |")
    for name, changes in MODELS if "models" in options.only else []:
        time(name, [Work("prefill", 512), Work("decode", 64)], llama_cpp, *ik, **changes)
    if "cases" in options.only:
        time_depth(llama_cpp[0], options.ik, options.rounds)
        time("llama-3.2-1b", [Work("decode", 32, sequences=8)], [batched, f"{batched} --no-repack"])
        with forged("llama-3.2-1b") as (title, path):
            for repack in (0, 1):
                compare_starts(f"{title}, peer with --repack {repack}", path, "cpu", f"{timer} {repack}")
            print_peak_memory(title, path)
    if "drafts" in options.only:
        time_drafts(*llama_cpp)
    if "width" in options.only:
        brief = [Work("prefill", 64), Work("decode", 16)]
        for quant in FAST_TYPES:
            time("llama-3.2-1b", brief, llama_cpp, quant=quant, layers=4, vocabulary=8192)
        for name in ARCHITECTURES:
            time(name, brief, llama_cpp, layers=SHAPES[name].period or 4)
        time("smollm2-135m", [*(Work("prefill", tokens) for tokens in (1, 2, 4, 8, 16, 32)), *brief], llama_cpp)


if __name__ == "__main__":
    main()
