"""Times pyinfer through its Python API, beside other engines on the same file."""

from __future__ import annotations

import json
import math
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class Result:
    work: str
    tokens: int
    tokens_per_second: float
    gigabytes_per_second: float | None
    """Of weights read, in decode."""
    teraops_per_second: float | None
    """In the layers' matrices, in prefill."""
    peers: dict[str, float]
    """Each peer's tokens a second."""


def time_pyinfer(model: Model, work: Work) -> float:
    """Tokens a second, with default sampling and every guard on."""
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=work.tokens)
    started = time.perf_counter()
    if work.name == "prefill":
        model.sequence().feed(tokens)
        done = work.tokens
    else:
        done = len(model.generate(tokens[:1], work.tokens, seed=0, ignore_eos=True).tokens)
    return done / (time.perf_counter() - started)


def time_warm(model: Model, work: Work) -> float:
    """The mean of two runs or more, after a warm-up that is long enough for a GPU's clocks to rise."""

    def repeat(least: int) -> list[float]:
        speeds: list[float] = []
        until = time.perf_counter() + LEAST_SECONDS
        while len(speeds) < least or time.perf_counter() < until:
            speeds.append(time_pyinfer(model, work))
        return speeds

    repeat(1)
    return statistics.mean(repeat(2))


def time_peer(command: str, model: Model, threads: int, works: Sequence[Work]) -> dict[Work, float]:
    """Runs llama.cpp's llama-bench, or a fork's. Of the settings that `command` sweeps, each work gets its best."""
    # Each prefill is listed twice, because a Vulkan peer's first can be several times slower.
    prefills = ",".join(f"{work.tokens},{work.tokens}" for work in works if work.name == "prefill") or "0"
    decodes = ",".join(str(work.tokens) for work in works if work.name == "decode") or "0"
    options = {"-m": model.path, "-p": prefills, "-n": decodes, "-t": threads, "-r": 2, "-o": "json"}
    options["-ngl"] = 999 if model.device.startswith("vulkan") else 0
    try:
        arguments = [*shlex.split(command), *(str(word) for option in options.items() for word in option)]
        output = subprocess.run(arguments, capture_output=True, check=True, text=True, errors="replace").stdout
        speeds = [
            (Work("decode", run["n_gen"]) if run["n_gen"] else Work("prefill", run["n_prompt"]), run["avg_ts"])
            for run in json.loads(output)
        ]
        return {work: max(speed for timed, speed in speeds if timed == work) for work in works}
    except subprocess.CalledProcessError as error:
        raise InputError(f"the peer {command!r} failed: {' '.join(error.stderr.splitlines()[-2:])}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the peer {command!r} did not run as llama-bench does: {error}") from None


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
    report: Callable[[float], None]
    with progress("Timing") as report:
        for finished in range(rounds):
            report(finished / rounds)
            for work in works:
                ours[work].append(time_warm(model, work))
            for peer in peers:
                theirs[peer].append(time_peer(peer, model, threads, works))

    work_of_matrices = matrix_work(model._runtime.graph)
    decode_bytes = sum(size for size, _ in work_of_matrices)
    prefill_operations = 2 * sum(weights for _, weights in work_of_matrices[:-1])
    results = []
    for work in works:
        speed = statistics.median(ours[work])
        gigabytes = speed * decode_bytes / 1e9 if work.name == "decode" else None
        teraops = speed * prefill_operations / 1e12 if work.name == "prefill" else None
        peer_speeds = {peer: statistics.median(run[work] for run in theirs[peer]) for peer in peers}
        results.append(Result(work.name, work.tokens, speed, gigabytes, teraops, peer_speeds))
    return results
