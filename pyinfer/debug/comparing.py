"""`compare`: from two sides that disagree to the op that is to blame."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from .. import hardware, host, models
from ..arrays import Ids
from ..errors import InputError
from ..gguf_file import GGUFFile
from ..graph import Graph
from ..model import Model, Prompt
from ..runtime import MAX_ROWS, Runtime
from ..sources import find_gguf
from . import saved
from .hooks import trace_transformers
from .isolation import isolate
from .report import Report
from .trace import PROBABILITIES, Trace, take_trace

COPIES = 4  # of every value: the two sides' own, and what each makes of the other's inputs


def compare(model: Model, other: Any, tokens: Prompt | None = None, *, batch: int | None = None) -> Report:
    """Runs the tokens on both sides, and judges every node by what it makes of the same inputs.

    `other` is a device's name, a Model, a path or hub name, a Trace or its file, or a transformers model. The tokens
    are fed as a prompt, followed by one step of decoding; or else `batch` at a time. A trace brings its own tokens.
    """
    if not isinstance(model, Model):
        raise InputError(f"the first side of a comparison must be a loaded model, not {type(model).__name__}")
    if isinstance(other, str | os.PathLike) and not hardware.is_device_name(other) and saved.is_saved(other):
        other = Trace.load(other)
    runtime = model._runtime
    if isinstance(other, Trace):
        _check_trace(runtime.graph, other, None if tokens is None else model._ids(tokens))
        return _against_trace(runtime, other)
    if tokens is None:
        raise InputError("compare needs tokens, unless the other side is a trace")
    ids, steps = _plan_steps(model, model._ids(tokens), batch)
    if hasattr(other, "register_forward_hook"):
        return _against_trace(runtime, trace_transformers(other, model, ids, steps))
    with ExitStack() as stack:
        theirs = other._runtime if isinstance(other, Model) else stack.enter_context(closing(_open(runtime, other)))
        _check_graphs(runtime.graph, theirs.graph)
        return compare_runtimes(runtime, theirs, ids, steps)


def _open(runtime: Runtime, other: Any) -> Runtime:
    if hardware.is_device_name(other):
        return Runtime(runtime.graph, hardware.candidates(other)[0], runtime.threads, runtime.context)
    if not isinstance(other, str | os.PathLike):
        kinds = "a device's name, a Model, a path, a Trace or a transformers model"
        raise InputError(f"the other side must be {kinds}, not {type(other).__name__}")
    graph, _ = models.build(GGUFFile.open(find_gguf(other)), runtime.context)
    _check_graphs(runtime.graph, graph)
    on_cpu = {theirs for ours, theirs in zip(runtime.graph.nodes, graph.nodes, strict=True) if ours in runtime.on_cpu}
    return Runtime(graph, runtime.device, runtime.threads, runtime.context, on_cpu)


def _plan_steps(model: Model, tokens: Ids, batch: int | None) -> tuple[Ids, list[int]]:
    size = 4 * len(tokens) * sum(node.width for node in model._runtime.graph.nodes)
    size = COPIES * size + size * min(len(tokens), MAX_ROWS) // max(len(tokens), 1)
    if len(tokens) <= model.context and size > (free := host.free_memory()):
        raise InputError(f"comparing {len(tokens)} tokens needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
    if batch is not None:
        if not isinstance(batch, int) or batch < 1:
            raise InputError(f"batch must be a positive whole number, not {batch!r}")
        return tokens, [batch] * (len(tokens) // batch)
    if not 1 < len(tokens) < model.context:
        return tokens, []
    return np.append(tokens, tokens[-1]), [len(tokens), 1]  # decoding has kernels of its own


def _check_graphs(ours: Graph, theirs: Graph) -> None:
    def describe(graph: Graph) -> list[str]:
        return [f"{node.name} ({node.op}, {node.width} wide)" for node in graph.nodes] + ["no more nodes"]

    for mine, other in zip(describe(ours), describe(theirs), strict=False):
        if mine != other:
            raise InputError(f"the models can't be compared: where one has {mine}, the other has {other}")


def _check_trace(graph: Graph, trace: Trace, tokens: Ids | None) -> None:
    if not np.array_equal(trace.positions, np.arange(len(trace.tokens))):
        raise InputError("the trace can't be compared: it doesn't hold a sequence from its start")
    if tokens is not None and not np.array_equal(tokens, trace.tokens):
        raise InputError("the trace can't be compared: it was taken over other tokens")
    widths = {node.name: (node.width,) for node in graph.nodes}
    for name, value in trace.items():
        if not name.endswith(PROBABILITIES) and widths.get(name) != value.shape[1:]:
            raise InputError(
                f"the trace is of another model: this one has no node {name!r:.80} that is {value.shape[1]} wide"
            )


def _report(runtime: Runtime, ours: Trace, theirs: Trace, trials: Sequence[tuple[Trace, Runtime]]) -> Report:
    """Each node gets the worst of its findings, or the largest error if none is bad."""
    verdicts = [isolate(trace, judge) for trace, judge in trials]
    findings = {}
    for name in ours:
        found = [verdict[name] for verdict in verdicts if name in verdict]
        findings[name] = max(found, key=lambda finding: (max(finding.excess, 1), finding.error))
    shown = {name: finding for name, finding in findings.items() if name in theirs or finding.excess > 1}
    return Report(runtime, ours, theirs, shown)


def _against_trace(runtime: Runtime, theirs: Trace) -> Report:
    """A judge runs its ops apart, so the model also judges itself, for faults that only its fused kernels have."""
    ours = take_trace(runtime, theirs.tokens, steps=theirs.steps)
    return _report(runtime, ours, theirs, [(theirs, runtime), (ours, runtime)])


def compare_runtimes(
    first: Runtime, second: Runtime, tokens: Ids, steps: Sequence[int], guarded: bool = False
) -> Report:
    """Each side that has kernels is judged by the other."""
    ours = take_trace(first, tokens, steps=steps, guarded=guarded)
    theirs = take_trace(second, tokens, steps=() if second.device.backend == "reference" else steps)
    trials = [(trace, judge) for trace, judge in [(ours, second), (theirs, first)] if trace.device != "reference"]
    return _report(first, ours, theirs, trials or [(ours, second)])
