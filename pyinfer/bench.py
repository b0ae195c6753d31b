"""Times pyinfer through its Python API, beside other engines on the same file."""

import json
import math
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .errors import InputError
from .graph import Graph
from .model import Model
from .progress import progress

LEAST_SECONDS = 0.3


@dataclass(frozen=True)
class Work:
    name: str
    """"prefill" or "decode"."""
    tokens: int
    depth: int = 0
    """The tokens that the sequence already holds."""
    sequences: int = 1
    """That decode together."""

    def __str__(self) -> str:
        return (
            f"{self.name} {self.tokens}"
            + f" at {self.depth}" * bool(self.depth)
            + f" x{self.sequences}" * (self.sequences > 1)
        )


@dataclass(frozen=True)
class Result:
    work: str
    tokens: int
    depth: int
    sequences: int
    tokens_per_second: float
    gigabytes_per_second: float | None
    """Of weights read, in decode."""
    teraops_per_second: float | None
    """In the layers' matrices, in prefill."""
    peers: dict[str, float]
    """Each peer's tokens a second."""


def _timer(model: Model, work: Work) -> Callable[[], object]:
    """Default sampling and every guard, but no drafts: random weights would fool them."""
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=work.depth + work.tokens + work.sequences)
    if work.name == "decode" and not work.depth:
        prompts = tokens[: work.sequences, None]
        return lambda: model.generate_many(prompts, work.tokens, seed=0, ignore_eos=True, draft=False)
    sequence, fresh = model.sequence(), tokens[work.depth : work.depth + work.tokens]
    if work.depth:
        sequence.feed(tokens[: work.depth])

    def feed() -> None:
        for part in [fresh] if work.name == "prefill" else fresh[:, None]:
            sequence.feed(part).argmax()
        sequence._state.truncate(work.depth)
        if sequence._state.cached < work.depth:
            raise InputError("this model's cache can't be wound back, so it can't be timed at a depth")

    return feed


def time_warm(run: Callable[[], object]) -> float:
    """The mean seconds of two runs or more, after a warm-up that is long enough for a GPU's clocks to rise."""

    def repeat(least: int) -> float:
        started, runs = time.perf_counter(), 0
        while runs < least or time.perf_counter() < started + LEAST_SECONDS:
            run()
            runs += 1
        return (time.perf_counter() - started) / runs

    repeat(1)
    return repeat(2)


def _run_peer(
    command: str, options: Mapping[str, object], read: Callable[[str], dict[Work, float]]
) -> dict[Work, float]:
    try:
        arguments = [*shlex.split(command), *(str(word) for option in options.items() for word in option)]
        return read(subprocess.run(arguments, capture_output=True, check=True, text=True, errors="replace").stdout)
    except subprocess.CalledProcessError as error:
        raise InputError(f"the peer {command!r} failed: {' '.join(error.stderr.splitlines()[-2:])}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the peer {command!r} did not run as llama-bench does: {error}") from None


def time_peer(command: str, model: Model, threads: int, works: Sequence[Work]) -> dict[Work, float]:
    """Runs llama.cpp's llama-bench, or a fork's; or llama-batched-bench, for sequences that decode together. Of the
    settings that `command` sweeps, each work gets its best."""
    on_gpu = model.device.startswith("vulkan")
    options = {"-m": model.path, "-t": threads, "-ngl": 999 if on_gpu else 0}
    if (together := works[0]).sequences > 1:
        options |= {"-npp": 1, "-ntg": together.tokens, "-npl": together.sequences, "--output-format": "jsonl"}
        options["-c"] = together.sequences * (together.tokens + 256)
        return _run_peer(
            command, options, lambda output: {together: json.loads(output[output.index("{") :])["speed_tg"]}
        )

    def best(output: str) -> dict[Work, float]:
        runs = json.loads(output)
        return {
            work: max(
                run["avg_ts"] for run in runs if run["n_prompt" if work.name == "prefill" else "n_gen"] == work.tokens
            )
            for work in works
        }

    # On a GPU each prefill is listed twice, because a Vulkan peer's first can be several times slower.
    prefills = ",".join(str(work.tokens) for work in works if work.name == "prefill" for _ in range(1 + on_gpu))
    decodes = ",".join(str(work.tokens) for work in works if work.name == "decode")
    options |= {"-p": prefills or 0, "-n": decodes or 0, "-r": 2, "-o": "json"}
    return _run_peer(command, options | ({"-d": works[0].depth} if works[0].depth else {}), best)


def matrix_work(graph: Graph) -> list[tuple[float, float]]:
    """For each matrix node, the bytes and the weights that one token meets."""
    shares = [
        (node.weight, node.width / math.prod(node.weight.shape[:-1]))
        for node in graph.nodes
        if node.weight and node.op in ("linear", "experts")
    ]
    return [(weight.blocks.nbytes * share, math.prod(weight.shape) * share) for weight, share in shares]


def bench(model: Model, threads: int, works: Sequence[Work], peers: Sequence[str], rounds: int) -> list[Result]:
    """Takes turns with the peers, so that a noisy machine treats all alike, and reports medians."""
    ours: dict[Work, list[float]] = {work: [] for work in works}
    theirs: dict[str, list[dict[Work, float]]] = {peer: [] for peer in peers}
    timers = {work: _timer(model, work) for work in works}
    report: Callable[[float], None]
    with progress("Timing") as report:
        for peer in peers if model.device.startswith("vulkan") else ():
            time_peer(peer, model, threads, works)  # a run in which it compiles its kernels is slow throughout
        for finished in range(rounds):
            report(finished / rounds)
            for work in works:
                ours[work].append(work.tokens * work.sequences / time_warm(timers[work]))
            for peer in peers:
                theirs[peer].append(time_peer(peer, model, threads, works))

    work_of_matrices = matrix_work(model._runtime.graph)
    decode_bytes = sum(size for size, _ in work_of_matrices)
    prefill_operations = 2 * sum(weights for _, weights in work_of_matrices[:-1])
    results = []
    for work in works:
        speed = statistics.median(ours[work])
        gigabytes = speed / work.sequences * decode_bytes / 1e9 if work.name == "decode" else None
        teraops = speed * prefill_operations / 1e12 if work.name == "prefill" else None
        peer_speeds = {peer: statistics.median(run[work] for run in theirs[peer]) for peer in peers}
        results.append(
            Result(work.name, work.tokens, work.depth, work.sequences, speed, gigabytes, teraops, peer_speeds)
        )
    return results
