"""Prints the server's table of docs/speed.md.

python benchmarks/server.py LLAMA_BATCHED_BENCH [--device vulkan --shape llama-3.1-8b --tokens 256] [--rounds 3]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from shared import forged

import pyinfer
from pyinfer.host import default_threads

PROMPT_TOKENS = 64
OPTIONS = {"seed": 0, "ignore_eos": True, "draft": False, "cache_prompt": False}


def ask(url: str, tokens: int, prompt: list[int]) -> float:
    """Streams a reply, and gives the seconds to its first token."""
    body = json.dumps({"prompt": prompt, "n_predict": tokens, "stream": True, **OPTIONS}).encode()
    started = time.perf_counter()
    with urllib.request.urlopen(f"{url}/completion", body) as response:
        response.readline()
        first = time.perf_counter() - started
        response.read()
    return first


def our_seconds(url: str, model: pyinfer.Model, clients: int, tokens: int) -> tuple[float, float, float]:
    """To a client's first token, for the server in all, and for `generate_many`."""
    prompts = np.random.default_rng(clients).integers(9999, size=(clients, PROMPT_TOKENS)).tolist()
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        first = statistics.median(pool.map(partial(ask, url, tokens), prompts))
    served = time.perf_counter()
    model.generate_many(prompts, tokens, **OPTIONS)
    return first, served - started, time.perf_counter() - served


def peer_seconds(program: str, path: Path, clients: int, tokens: int, setting: str) -> tuple[float, float]:
    """In all, and to the first tokens, which it gives to all sequences at once."""
    sizes = ["-npp", PROMPT_TOKENS, "-ntg", tokens, "-npl", clients, "-c", (tokens + 256) * clients]
    words = [program, "-m", path, "-fa", "on", setting, "--output-format", "jsonl", "-t", default_threads(), *sizes]
    output = subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout
    run = json.loads(output[output.index("{") :])
    return run["t"], run["t_pp"]


def print_table(url: str, model: pyinfer.Model, options: argparse.Namespace) -> None:
    settings = ["--repack", "--no-repack" if options.device == "cpu" else "--repack"]
    print("| clients | server | `generate_many` | llama.cpp | first token | llama.cpp's |\n" + "| --- " * 6 + "|")
    for clients in (1, 8, 32):
        # The warm-up is a whole round, and the peer runs twice: a GPU compiles more kernels as the sequences grow.
        _, *rounds = (our_seconds(url, model, clients, options.tokens) for _ in range(1 + options.rounds))
        first, *seconds = map(statistics.median, zip(*rounds, strict=True))
        runs = [peer_seconds(options.peer, model.path, clients, options.tokens, setting) for setting in settings]
        speeds = (f"{clients * options.tokens / taken:.1f}" for taken in [*seconds, min(runs)[0]])
        print(f"| {clients} | {' | '.join(speeds)} | {first:.3f} | {min(t for _, t in runs):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", default="llama-3.2-1b")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with forged(options.shape) as (_, path), pyinfer.load(path, options.device) as model:
        words = [sys.executable, "-m", "pyinfer", "serve", str(path), "--port", "0", "--device", options.device]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
            try:
                print_table(server.stderr.readline().split()[-1], model, options)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
