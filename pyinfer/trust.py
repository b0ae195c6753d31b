"""The trust check: a device's kernels must agree with the CPU before a model is given to them."""

import hashlib
import itertools
import json
import math
import warnings
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from . import device_cache, hardware
from .arrays import Floats
from .errors import KernelError
from .graph import MATRIX_OPS, Graph, Node
from .hardware import Device
from .probe import DISTINCT_TOKENS, Specimen, build_probe, build_sieve_probe, is_huge, specimens_of
from .runtime import Runtime, Watch
from .weights import TYPES

# Between them, these steps meet each kernel. The last has a long history.
STEPS = {"vulkan": (1, 2, 3, 9, 20, 100, 200, 400, 1), "qnn": (1, 128, 1)}
TOGETHER = 3  # sequences that then decode in one step
SIEVED_TOKENS = 8
# A row's relative error may be the second, plus the first for each quantized matrix on its way, whose input both
# sides round to 8 bits.
QUANTIZED_LIMIT, FLOAT_LIMIT = 0.022, 0.005
ELEMENT_LIMIT = 12  # times as large, for one element against its row


def _limit(node: Node) -> float:
    rounds = node.weight and node.op in MATRIX_OPS and TYPES[node.weight.type].block_weights > 1
    return max(map(_limit, node.sources), default=FLOAT_LIMIT) + (QUANTIZED_LIMIT if rounds else 0)


def _agrees(node: Node, value: Floats, exact: Floats, tokens: np.ndarray, rounding: float) -> bool:
    limit = _limit(node) + 4 * rounding
    if node.op == "route":
        half = node.width // 2
        return np.array_equal(value[:, :half], exact[:, :half]) and np.allclose(value, exact, FLOAT_LIMIT, 1e-6)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.einsum("ij,ij->i", exact, exact) / node.width)
        for alike in (is_huge(tokens), ~is_huge(tokens)):  # a narrow row may be near zero by chance
            sizes[alike] = np.maximum(sizes[alike], np.median(sizes[alike]) if alike.any() else 0)
        errors = np.abs(value - exact)
        rows_agree = np.sqrt(np.einsum("ij,ij->i", errors, errors) / node.width) <= limit * sizes
        peaks = np.maximum(exact.max(axis=1), -exact.min(axis=1))
        return bool(rows_agree.all() and (errors.max(axis=1) <= limit * (ELEMENT_LIMIT * sizes + peaks)).all())


def _decode_together(runtime: Runtime, tokens: np.ndarray, nodes: Sequence[int]) -> list[Floats]:
    """The values at positions 1 to TOGETHER, each from a sequence of its own."""
    sequences, values = [runtime.open() for _ in range(TOGETHER)], list[Floats]()
    for position, sequence in enumerate(sequences, 1):
        runtime.evaluate(tokens[:position], nodes, sequence=sequence)
        sequence.enqueue(tokens[position : position + 1])
        sequence.configure(1)
    with runtime.watching(Watch(nodes, lambda _, step: values.extend(step), rows=TOGETHER, kept_rows=TOGETHER)):
        runtime.generate(sequences, np.empty(0, np.int32), 0)
    return values


def _sieve_agrees(device: Device, width: int, threads: int) -> bool:
    """Whether sampling gives the same tokens with log-probabilities, which take whole rows of logits."""
    drawn = []
    with closing(Runtime(build_sieve_probe(width), device, threads, SIEVED_TOKENS + 1)) as runtime:
        for logprobs in (0, 1):
            sequences = [runtime.open(np.array([first % width], np.int32)) for first in range(TOGETHER)]
            for seed, sequence in enumerate(sequences):
                sequence.configure(SIEVED_TOKENS, temperature=9.0, top_k=64, seed=seed, logprobs_each=logprobs)
            runtime.generate(sequences, np.empty(0, np.int32), math.inf)
            drawn.append([sequence.tokens(0).tolist() for sequence in sequences])
    return drawn[0] == drawn[1]


class _Examiner:
    """Finds which specimens a device gets wrong. It runs only those on which it has no verdict yet."""

    def __init__(self, device: Device, specimens: Sequence[Specimen], logits: int, threads: int) -> None:
        self._device, self._specimens, self._logits, self._threads = device, specimens, logits, threads
        self._tokens = np.arange(sum(STEPS[device.backend]), dtype=np.int32) % DISTINCT_TOKENS
        self._exact: dict[Specimen, list[Floats]] = {}
        self._entry = device_cache.Entry(device, "verdicts")
        self._verdicts: dict[str, bool] = json.loads(self._entry.read() or b"{}")

    def failures(self, avoided: Sequence[str]) -> list[str]:
        device, known = replace(self._device, avoided=tuple(avoided)), len(self._verdicts)

        def key_of(signature: object) -> str:
            return hashlib.sha256(repr([signature, *avoided]).encode()).hexdigest()

        names = {key_of(specimen.signature): specimen.kernel.name for specimen in self._specimens}
        if unknown := [one for one in self._specimens if key_of(one.signature) not in self._verdicts]:
            verdicts = self._examine(device, unknown)
            self._verdicts |= {key_of(one.signature): verdict for one, verdict in zip(unknown, verdicts, strict=True)}
        if "sieve" in device.fast_kernels and "sieve" not in avoided:
            names[key := key_of(self._logits)] = "sampling"
            if key not in self._verdicts:
                try:
                    self._verdicts[key] = _sieve_agrees(device, self._logits, self._threads)
                except KernelError:
                    self._verdicts[key] = False
        if len(self._verdicts) > known:
            self._entry.write(json.dumps(self._verdicts).encode())
        return [name for key, name in names.items() if not self._verdicts[key]]

    def _run_on_cpu(self, specimens: Sequence[Specimen], rows: int) -> None:
        """Tokens repeat, so kernels that have no history need to see each only once."""
        if specimens:
            graph, outputs = build_probe(specimens)
            with closing(Runtime(graph, hardware.candidates("cpu")[0], self._threads, rows)) as cpu:
                values = iter(cpu.evaluate(self._tokens[:rows], list(itertools.chain(*outputs))))
            self._exact |= {one: [next(values) for _ in own] for one, own in zip(specimens, outputs, strict=True)}

    def _examine(self, device: Device, specimens: Sequence[Specimen]) -> list[bool]:
        tokens, (graph, outputs) = self._tokens, build_probe(specimens)
        fresh = [specimen for specimen in specimens if specimen not in self._exact]
        self._run_on_cpu([specimen for specimen in fresh if specimen.has_history], len(tokens))
        self._run_on_cpu([specimen for specimen in fresh if not specimen.has_history], DISTINCT_TOKENS)
        nodes = list(itertools.chain(*outputs))
        try:
            with closing(Runtime(graph, device, self._threads, len(tokens))) as suspect:
                runs = [
                    suspect.evaluate(tokens, nodes, STEPS[device.backend]),
                    _decode_together(suspect, tokens, nodes),
                ]
        except KernelError:
            return [len(specimens) > 1 and self._examine(device, [specimen])[0] for specimen in specimens]
        positions = np.concatenate([np.arange(len(tokens)), np.arange(1, TOGETHER + 1)])
        values = {index: parts for index, *parts in zip(nodes, *runs, strict=True)}
        return [
            all(
                _agrees(
                    graph.nodes[index],
                    np.vstack(values[index]),
                    exact[positions % len(exact)],
                    tokens[positions],
                    device.rounding,
                )
                for index, exact in zip(own, self._exact[specimen], strict=True)
            )
            for specimen, own in zip(specimens, outputs, strict=True)
        ]


def trusted(graph: Graph, device: Device, threads: int, on_cpu: Collection[Node]) -> Device:
    """The device, told to avoid any fast kernel that gets this graph wrong. Raises if that doesn't cure it."""
    if device.backend in ("cpu", "reference"):
        return device
    examiner = _Examiner(device, specimens_of(graph, on_cpu), graph.nodes[-1].width, threads)
    if not (wrong := examiner.failures([])):
        return device
    if incurable := examiner.failures(device.fast_kernels):
        raise KernelError(
            f"{device.name} computes {', '.join(incurable)} wrongly, even with its portable kernels; "
            f"update its driver, or see `pyinfer conformance --device {device.name}`"
        )
    avoided = list(device.fast_kernels)
    for shader in device.fast_kernels:
        if not examiner.failures([name for name in avoided if name != shader]):
            avoided.remove(shader)
    message = f"{device.name} gets {wrong[0]} wrong with the fast kernel {' and '.join(avoided)}"
    warnings.warn(f"{message}; a slower, portable kernel takes its place", stacklevel=4)
    return replace(device, avoided=tuple(avoided))
