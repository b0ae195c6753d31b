"""What a comparison found."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Floats
from ..display import Records, Shown, Table
from ..errors import InputError, UnknownNameError
from ..graph import Node
from ..runtime import Kernel, Runtime
from . import plots
from .isolation import Finding, row_errors
from .trace import Trace

if TYPE_CHECKING:
    from .replay import Replay

COLUMNS = [
    ("name", "U64"),
    ("op", "U16"),
    ("types", "U24"),
    ("accumulated", "f4"),
    ("isolated", "f4"),
    ("excess", "f4"),
    ("position", "i4"),
    ("ok", "?"),
]
ROWS_SHOWN = 10
ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Flip:
    """The two sides chose different experts for a token, each rightly from its own logits."""

    node: str
    position: int
    margin: float
    """Between the logits of the last expert chosen and the first one left out."""


def log_softmax(logits: Floats) -> Any:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64))


def divergences(logits: Floats, baseline: Floats) -> Any:
    """For each row, the KL divergence of the first distribution from the baseline's, in nats."""
    parts = []
    with np.errstate(all="ignore"):
        for first in range(0, len(logits), ROWS_AT_ONCE):
            ours, theirs = (log_softmax(x[first : first + ROWS_AT_ONCE].astype(np.float64)) for x in (logits, baseline))
            parts.append(np.maximum(np.sum(np.exp(theirs) * (theirs - ours), axis=-1), 0))
    return np.concatenate(parts)


def _route_of(node: Node) -> Node | None:
    """The route whose slots the node's columns are divided among."""
    if node.op == "glu":
        return _route_of(node.inputs[1])
    return node if node.op == "route" else node.inputs[1] if node.op == "experts" else None


def _in_expert_order(node: Node, trace: Trace) -> Floats:
    """Experts with nearly equal logits may swap slots, which changes nothing."""
    route, value = _route_of(node), trace[node.name]
    if route is None or route.name not in trace:
        return value
    order = np.argsort(trace[route.name][:, : route.width // 2])
    slots = value[:, route.width // 2 :] if node is route else value
    return np.take_along_axis(slots.reshape(*order.shape, -1), order[..., None], axis=1).reshape(len(value), -1)


def _flips(node: Node, ours: Trace, theirs: Trace) -> list[Flip]:
    chosen = node.width // 2
    differ = (np.sort(ours[node.name][:, :chosen]) != np.sort(theirs[node.name][:, :chosen])).any(axis=1)
    ranked = -np.sort(-ours[node.inputs[0].name])
    margins = {int(row): float(ranked[row, chosen - 1] - ranked[row, chosen]) for row in np.flatnonzero(differ)}
    return [Flip(node.name, row, margin) for row, margin in margins.items() if math.isfinite(margin)]


class Report(Shown):
    """`nodes` has a row for each node: its errors in the worst token, and `excess`, the worst element's isolated error
    over its tolerance. `position` is the first token past the tolerance, or else the nearest to it."""

    def __init__(self, runtime: Runtime, ours: Trace, theirs: Trace, findings: Mapping[str, Finding]) -> None:
        self.traces = ours, theirs
        self.tokens = ours.tokens
        self._runtime, self._findings = runtime, findings
        nodes = [node for node in runtime.graph.nodes if node.name in findings]
        self.nodes = np.array([self._row(node) for node in nodes], COLUMNS).view(Records)
        self.bad: list[str] = self.nodes["name"][~self.nodes["ok"]].tolist()
        self.ok = not self.bad
        self.first_bad = self.bad[0] if self.bad else None
        routes = [node for node in nodes if node.op == "route" and node.name in theirs and node.name not in self.bad]
        self.flips = [flip for node in routes for flip in _flips(node, ours, theirs)]
        self.kl_divergence = self.top1_agreement = math.nan
        if "logits" in theirs:
            self.kl_divergence = float(divergences(ours["logits"], theirs["logits"]).mean())
            self.top1_agreement = float(np.mean(ours["logits"].argmax(axis=1) == theirs["logits"].argmax(axis=1)))

    def _row(self, node: Node) -> tuple[Any, ...]:
        finding, accumulated = self._findings[node.name], math.nan
        if node.name in self.traces[1]:
            accumulated = row_errors(*(_in_expert_order(node, trace) for trace in self.traces)).max()
        types = dict.fromkeys(filter(None, (trace.origin.weight_types.get(node.name) for trace in self.traces)))
        excess = min(finding.excess, 1e30) if math.isfinite(finding.excess) else finding.excess
        errors = (min(accumulated, 1e30), min(finding.error, 1e30), excess)
        return node.name, node.op, " / ".join(types), *errors, finding.position, finding.excess <= 1

    def _finding(self, name: str | None) -> tuple[str, Finding]:
        name = name or self.first_bad or str(self.nodes["name"][self.nodes["excess"].argmax()])
        if name not in self._findings:
            raise UnknownNameError(name, self._findings)
        return name, self._findings[name]

    def _kernel(self, name: str) -> Kernel:
        return next(kernel for kernel in self._runtime.kernels if any(node.name == name for node in kernel.members))

    @property
    def kernel(self) -> list[str]:
        """The members of the fused kernel that `first_bad` is part of."""
        return [node.name for node in self._kernel(self.first_bad).members] if self.first_bad else []

    def summary(self) -> str:
        ours, theirs = self.traces
        subject = f"{ours.device} against {theirs.device}, over {len(self.tokens)} tokens"
        lines = [f"OK: all {len(self.nodes)} nodes are within their tolerance ({subject})."]
        if self.first_bad:
            _, finding = self._finding(None)
            fault = "is NaN or infinite"
            if math.isfinite(finding.excess):
                fault = f"is off by {finding.error:.2%}, with an element at {finding.excess:.3g} times its tolerance,"
            lines = [
                f"BAD: {len(self.bad)} of {len(self.nodes)} nodes are past their tolerance ({subject}).",
                f"The first is {self.first_bad}: given the same inputs, it {fault} from position {finding.position}.",
            ]
            if len(self.kernel) > 1:
                lines.append(
                    f"It runs in the fused kernel {self._kernel(self.first_bad).name}: {', '.join(self.kernel)}."
                )
        if math.isfinite(self.kl_divergence):
            lines.append(f"Logits: KL divergence {self.kl_divergence:.3g}, top-1 agreement {self.top1_agreement:.1%}.")
        if self.flips and self.ok:
            first = self.flips[0]
            lines.append(
                f"{len(self.flips)} near ties in expert routing flipped, the first in {first.node} at position "
                f"{first.position} (margin {first.margin:.2g}). That is no fault, but it raises the accumulated errors."
            )
        return "\n".join(lines)

    def table(self) -> Table:
        """The first bad nodes, or else those with the largest isolated errors."""
        worst = np.flatnonzero(~self.nodes["ok"]) if self.bad else np.argsort(-self.nodes["isolated"], kind="stable")
        table: Table = self.nodes[worst[:ROWS_SHOWN]].table(self.summary())
        return table

    def __repr__(self) -> str:
        return f"<pyinfer.Report: {f'first_bad={self.first_bad!r}' if self.first_bad else 'ok'}>"

    def as_json(self) -> dict[str, Any]:
        """Numbers that are not finite become None."""

        def plain(value: Any) -> Any:
            return None if isinstance(value, float) and not math.isfinite(value) else value

        facts = {
            key: plain(getattr(self, key)) for key in ("ok", "first_bad", "kernel", "kl_divergence", "top1_agreement")
        }
        names = [name for name, _ in COLUMNS]
        nodes = [dict(zip(names, map(plain, row), strict=True)) for row in self.nodes.tolist()]
        return facts | {"flips": [asdict(flip) for flip in self.flips], "nodes": nodes}

    def plot(self) -> Any:
        """The accumulated and the isolated error, by layer and op."""
        return plots.errors(self.nodes)

    def plot_node(self, name: str | None = None) -> Any:
        """Where in a node's value the isolated error lies. The default is `first_bad`."""
        name, finding = self._finding(name)
        return plots.error_map(name, finding.value, finding.expected)

    def replay(self, name: str | None = None) -> Replay:
        """The kernel of a bad node with its real inputs, cut down as far as it still fails."""
        from .replay import Replay

        if not (name or self.first_bad):
            raise InputError("no node is bad, so there is nothing to replay")
        return Replay.cut_down(self._runtime, self._kernel(self._finding(name)[0]), self.traces[0])
