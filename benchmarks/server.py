"""Prints the server's table of docs/speed.md.

python benchmarks/server.py LLAMA_BATCHED_BENCH [DEVICE]
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import pyinfer
from pyinfer.host import default_threads
from pyinfer.making.forge import forge

PROMPT_TOKENS, NEW_TOKENS = 64, 64
OPTIONS = {"seed": 0, "ignore_eos": True, "draft": False, "cache_prompt": False}


def ask(url: str, prompt: list[int]) -> float:
    """Streams a reply, and gives the seconds to its first token."""
    body = json.dumps({"prompt": prompt, "n_predict": NEW_TOKENS, "stream": True, **OPTIONS}).encode()
    started = time.perf_counter()
    with urllib.request.urlopen(f"{url}/completion", body) as response:
        response.readline()
        first = time.perf_counter() - started
        response.read()
    return first


def peer_seconds(program: str, path: Path, clients: int, setting: str) -> tuple[float, float]:
    """In all, and to the first tokens, which it gives to all sequences at once."""
    sizes = ["-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", clients, "-c", 256 * clients, "-t", default_threads()]
    words = [program, "-m", path, "-fa", "on", setting, "--output-format", "jsonl", *sizes]
    output = subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout
    run = json.loads(output[output.index("{") :])
    return run["t"], run["t_pp"]


def main(peer: str, device: str = "cpu") -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = forge("llama-3.2-1b", Path(folder, "forged.gguf"))
        words = [sys.executable, "-m", "pyinfer", "serve", str(path), "--port", "0", "--device", device]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server, pyinfer.load(path, device) as model:
            try:
                url = server.stderr.readline().split()[-1]
                ask(url, [1])
                model.generate([1], 1)
                print(
                    "| clients | server | `generate_many` | llama.cpp | first token | llama.cpp's |\n"
                    + "| --- " * 6
                    + "|"
                )
                for clients in (1, 8, 32):
                    prompts = np.random.default_rng(clients).integers(9999, size=(clients, PROMPT_TOKENS)).tolist()
                    started = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        first = statistics.median(pool.map(ask, [url] * clients, prompts))
                    served = time.perf_counter()
                    model.generate_many(prompts, NEW_TOKENS, **OPTIONS)
                    seconds = [served - started, time.perf_counter() - served]
                    runs = [peer_seconds(peer, path, clients, setting) for setting in ("--repack", "--no-repack")]
                    speeds = (clients * NEW_TOKENS / taken for taken in [*seconds, min(runs)[0]])
                    cells = [
                        *(f"{speed:.1f}" for speed in speeds),
                        f"{first:.2f} s",
                        f"{min(t for _, t in runs):.2f} s",
                    ]
                    print(f"| {clients} | {' | '.join(cells)} |", flush=True)
            finally:
                server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
