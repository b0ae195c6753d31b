"""Prints the CPU tables of docs/speed.md.

python benchmarks/cpu.py LLAMA_CPP_BIN IK_LLAMA_CPP_BIN [--rounds 3]

The two folders hold the peers' llama-bench and llama-batched-bench, compiled for this machine.
"""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyinfer
from pyinfer.bench import Work, bench, time_peer, time_warm
from pyinfer.host import default_threads
from pyinfer.making.forge import forge
from pyinfer.making.shapes import SHAPES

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
FIRST_TOKEN = """
import sys, pyinfer
pyinfer.load(sys.argv[1], "cpu").generate("w1 w2", 1)
"""


def row(title: str, ours: float, *peers: float) -> None:
    cells = [f"{ours:,.1f}", *(f"{peer:,.1f} ({ours / peer:.2f}x)" for peer in peers)]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def seconds_of(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("ik", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options, threads = parser.parse_args(), default_threads()
    llama_cpp = f"{shlex.quote(str(options.llama_cpp / 'llama-bench'))} -fa 1 --repack 0,1"
    ik = f"{shlex.quote(str(options.ik / 'llama-bench'))} -fa 1 -rtr"
    batched = f"{shlex.quote(str(options.llama_cpp / 'llama-batched-bench'))} -fa on"

    def compare(title: str, path: Path, works: list[Work], *peers: list[str]) -> None:
        with pyinfer.load(path, "cpu") as model:
            results = bench(model, threads, works, [setting for peer in peers for setting in peer], options.rounds)
        for work, result in zip(works, results, strict=True):
            row(f"{title}, {work}", result.tokens_per_second, *(max(map(result.peers.get, peer)) for peer in peers))

    print("| work | pyinfer | llama.cpp | ik_llama.cpp |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "forged.gguf")
        for name, changes in MODELS:
            shape = dataclasses.replace(SHAPES[name], **changes)
            works = [Work("prefill", 512), Work("decode", 64)]
            compare(f"{name} {shape.quant}", forge(shape, path), works, [llama_cpp], [f"{ik} 0", f"{ik} 1"])
        forge(dataclasses.replace(SHAPES["llama-3.2-1b"], layers=2), path)
        compare("2 layers of llama-3.2-1b", path, [Work("prefill", 512, 8192), Work("decode", 64, 8192)], [llama_cpp])
        forge("llama-3.2-1b", path)
        compare("llama-3.2-1b", path, [Work("decode", 32, sequences=8)], [batched, f"{batched} --no-repack"])
        first = [options.llama_cpp / "llama-bench", "-m", path, "-p", 3, "-n", 0, "-r", 1, "--no-warmup", "--repack", 0]
        for who, command in {"pyinfer": [sys.executable, "-c", FIRST_TOKEN, path], "llama.cpp": first}.items():
            print(f"To the first token, {who}: {statistics.median(seconds_of(*command) for _ in range(5)):.2f} s")

    with pyinfer.load(REAL_MODEL, "cpu") as model:
        plain = Work("decode", 64)
        peer = time_peer(llama_cpp, model, threads, [plain])[plain]
        for title, prompt in {"quoting": f"Repeat this text exactly: {PASSAGE}", "writing": "Tell a story."}.items():
            for draft in (False, True):

                def reply(tokens: int, prompt: str = prompt, draft: bool = draft) -> pyinfer.Output:
                    return model.chat(prompt, tokens, temperature=0, draft=draft)

                seconds = time_warm(lambda: reply(90)) - time_warm(lambda: reply(1))
                row(f"SmolLM2 {title}, draft={draft}", (len(reply(90).tokens) - 1) / seconds, peer)


if __name__ == "__main__":
    main()
