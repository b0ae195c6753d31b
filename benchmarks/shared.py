"""What the benchmarks of the CPU and of the GPU share."""

import dataclasses
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyinfer
from pyinfer.bench import Work, bench
from pyinfer.host import default_threads
from pyinfer.making.forge import forge
from pyinfer.making.shapes import SHAPES

FIRST_TOKEN = "import sys, pyinfer; pyinfer.load(*sys.argv[1:]).generate('w1 w2', 1)"


@contextmanager
def forged(name: str, **changes: Any) -> Iterator[tuple[str, Path]]:
    """A title, and the file."""
    shape = dataclasses.replace(SHAPES[name], **changes)
    with tempfile.TemporaryDirectory() as folder:
        title = f"{name} {shape.quant}" + f", {shape.layers} layers" * ("layers" in changes)
        yield title, forge(shape, Path(folder, "forged.gguf"))


def program(folder: Path, name: str) -> str:
    return shlex.quote(str(folder / name))


def row(title: str, ours: float, *peers: float) -> None:
    cells = [f"{ours:,.1f}", *(f"{peer:,.1f} ({ours / peer:.2f}x)" for peer in peers)]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def compare(title: str, model: pyinfer.Model, works: list[Work], rounds: int, *peers: Sequence[str]) -> list[float]:
    """Each peer is its commands, of which the best counts. Prints the rows, and returns the ratios to the first."""
    results, ratios = bench(model, default_threads(), works, [one for peer in peers for one in peer], rounds), []
    for work, result in zip(works, results, strict=True):
        speeds = [max(result.peers[one] for one in peer) for peer in peers]
        row(f"{title}, {work}", result.tokens_per_second, *speeds)
        ratios += [result.tokens_per_second / speed for speed in speeds[:1]]
    return ratios


def compare_starts(title: str, path: Path, device: str, peer: str) -> None:
    """From starting a process that makes one token, to its end."""
    commands = [
        [sys.executable, "-c", FIRST_TOKEN, path, device],
        [*shlex.split(peer), "-m", path, "-p", "3", "-n", "0", "-r", "1", "--no-warmup"],
    ]

    def seconds_of(command: list[Any]) -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started

    ours, theirs = map(statistics.median, zip(*(map(seconds_of, commands) for _ in range(3)), strict=True))
    print(f"| {title}, seconds to the first token | {ours:.2f} | {theirs:.2f} ({theirs / ours:.2f}x) |", flush=True)
