"""Summaries of a run: the range of each node's values, and the time in each kernel."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np

from ..arrays import Floats, Ids
from ..display import Records, Shown, Table
from ..runtime import Runtime
from . import plots

COLUMNS = [
    ("name", "U64"),
    ("min", "f4"),
    ("max", "f4"),
    ("rms", "f4"),
    ("largest", "f4"),
    ("position", "i4"),
    ("not_finite", "i8"),
]


class Statistics(Records):
    """A row for each node. `largest` is the largest magnitude, and `position` is where it is. The range leaves out the
    values that `not_finite` counts."""

    def plot(self) -> Any:
        """Each layer's largest values, against the limit of 16-bit floats."""
        return plots.ranges(self["name"], self["largest"])


class Tally:
    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[SupportsFloat, ...]]] = defaultdict(list)

    def add(self, name: str, positions: Ids, value: Floats) -> None:
        lows, highs, bad = value.min(axis=1), value.max(axis=1), 0
        if not np.isfinite(np.stack([lows, highs])).all():
            bad = int(np.count_nonzero(~np.isfinite(value)))
            value = np.nan_to_num(value, posinf=0, neginf=0)
            lows, highs = value.min(axis=1), value.max(axis=1)
        peaks = np.maximum(highs, -lows)
        squares = np.einsum("ij,ij->", value, value, dtype=np.float64)
        self._parts[name].append(
            (lows.min(), highs.max(), peaks.max(), positions[peaks.argmax()], squares, value.size, bad)
        )

    def result(self) -> Statistics:
        rows = []
        for name, parts in self._parts.items():
            lows, highs, peaks, positions, squares, sizes, bad = np.array(parts, np.float64).T
            rms = np.sqrt(squares.sum() / sizes.sum())
            rows.append((name, lows.min(), highs.max(), rms, peaks.max(), positions[peaks.argmax()], bad.sum()))
        return np.array(rows, COLUMNS).view(Statistics)


def gather_statistics(runtime: Runtime, tokens: Ids, names: str | Sequence[str]) -> Statistics:
    tally, nodes = Tally(), runtime.graph.nodes
    runtime.scan(tokens, runtime.graph.matching(names), lambda index, *step: tally.add(nodes[index].name, *step))
    return tally.result()


class Profile(Shown, dict[str, float]):
    """From each kernel's main node to its seconds. It shows them added up over the layers."""

    def by_role(self) -> dict[str, float]:
        """The slowest first."""
        totals: dict[str, float] = defaultdict(float)
        for name, seconds in self.items():
            totals[plots.layer_and_role(name)[1]] += seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def table(self) -> Table:
        total = sum(self.values()) or 1
        rows = [(role, 1000 * seconds, f"{seconds / total:.1%}") for role, seconds in self.by_role().items()]
        return Table(("kernel", "milliseconds", "share"), rows)

    def plot(self) -> Any:
        return plots.profile(self.by_role())
