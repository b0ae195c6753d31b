"""Pictures of traces and reports. Each function returns a matplotlib Figure."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import Error

LARGEST_HALF = 65504
MOST_COLUMNS = 512  # of an error map; more would hide a thin stripe between two pixels
MOST_LINES = 6
MOST_LABELS = 24


def layer_and_role(name: str) -> tuple[int | None, str]:
    layer = re.fullmatch(r"blk\.(\d{1,6})\.(.*)", name)
    return (int(layer[1]), layer[2]) if layer else (None, name)


def _figure(width: float, height: float, rows: int = 1, columns: int = 1, **options: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise Error("plots need matplotlib, which comes with the plot extra") from None
    figure, axes = pyplot.subplots(rows, columns, figsize=(width, height), layout="constrained", **options)
    pyplot.close(figure)  # or a notebook would show it twice
    return figure, axes


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def _colours(name: str, bad: str) -> Any:
    from matplotlib import colormaps

    return colormaps[name].with_extremes(bad=bad)


def _grid(names: Sequence[str]) -> tuple[list[str], list[tuple[int, int]], int]:
    """The roles, each node's row and column, and the layers. Nodes outside the layers go in a column at either side."""
    places = [layer_and_role(name) for name in names]
    roles = list(dict.fromkeys(role for _, role in places))
    layers = max((layer + 1 for layer, _ in places if layer is not None), default=0)
    cells, begun = [], False
    for layer, role in places:
        begun |= layer is not None
        cells.append((roles.index(role), layer + 1 if layer is not None else layers + 1 if begun else 0))
    return roles, cells, layers


def errors(nodes: Any) -> Any:
    roles, cells, layers = _grid(nodes["name"])
    figure, panels = _figure(12, 1.4 + 0.22 * len(roles), 1, 2, sharey=True)
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator

    titles = {
        "accumulated": "Accumulated error: the culprit and its victims",
        "isolated": "Isolated error: each op by itself",
    }
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        grid = np.full((len(roles), layers + 2), np.nan)
        grid[tuple(np.transpose(cells))] = np.clip(np.nan_to_num(nodes[column], nan=1), 1e-4, 1)
        extent = (-1.5, layers + 0.5, len(roles) - 0.5, -0.5)
        image = axes.imshow(grid, _colours("viridis", "white"), LogNorm(1e-4, 1), aspect="auto", extent=extent)
        ticks = [tick for tick in MaxNLocator(integer=True).tick_values(0, max(layers - 1, 1)) if 0 <= tick < layers]
        axes.set(title=title, xlabel="layer", xticks=ticks, yticks=range(len(roles)), yticklabels=map(_plain, roles))
    if bad := [cell for cell, ok in zip(cells, nodes["ok"], strict=True) if not ok]:
        rows, columns = np.transpose(bad)
        panels[1].scatter(columns - 1, rows, 200, "none", edgecolors="red", linewidths=2, label="past its tolerance")
        panels[1].legend(loc="upper right", bbox_to_anchor=(1, -0.06), frameon=False)
    figure.colorbar(image, ax=panels, label="relative error in the worst token", extend="both")
    return figure


def error_map(name: str, value: Floats, expected: Floats) -> Any:
    figure, axes = _figure(10, 3.5)
    with np.errstate(all="ignore"):
        relative = np.abs(value - expected) / np.sqrt(
            np.mean(np.square(expected, dtype=float), axis=1, keepdims=True) + 1e-70
        )
    tokens, width = relative.shape
    pooled = np.maximum.reduceat(relative, np.arange(0, width, math.ceil(width / MOST_COLUMNS)), axis=1)
    extent = (-0.5, width - 0.5, tokens - 0.5, -0.5)
    image = axes.imshow(
        pooled, _colours("magma", "cyan"), aspect="auto", vmin=0, extent=extent, interpolation="nearest"
    )
    note = "" if np.isfinite(pooled).all() else " (cyan: NaN or infinite)"
    axes.set(title=f"Isolated error of {_plain(name)}{note}", xlabel="column", ylabel="position")
    axes.yaxis.get_major_locator().set_params(integer=True)
    figure.colorbar(image, label="error over the row's RMS")
    return figure


def ranges(names: Sequence[str], largest: Floats) -> Any:
    figure, axes = _figure(10, 3.8)
    lines: dict[str, dict[int, float]] = {}
    for (layer, role), value in zip(map(layer_and_role, names), largest, strict=True):
        if layer is not None:
            lines.setdefault(role, {})[layer] = max(value, 1e-6)
    for rank, role in enumerate(sorted(lines, key=lambda role: -max(lines[role].values()))):
        style = {"marker": ".", "label": _plain(role)} if rank < MOST_LINES else {"color": "0.85", "zorder": 1}
        axes.semilogy(list(lines[role]), list(lines[role].values()), **style)
    axes.axhline(LARGEST_HALF, color="red", linestyle="--", label="largest 16-bit float")
    axes.set(title="Largest magnitude in each node", xlabel="layer")
    axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(loc="outside right center")
    return figure


def attention(name: str, probabilities: Floats, labels: Sequence[str] | None) -> Any:
    tokens, heads, _ = probabilities.shape
    columns = min(heads, 5 if heads % 5 == 0 else 3 if heads % 3 == 0 else 4)
    rows = math.ceil(heads / columns)
    figure, panels = _figure(
        1 + 2.7 * columns, 0.7 + 2.6 * rows, rows, columns, sharex=True, sharey=True, squeeze=False
    )
    for head, axes in enumerate(panels.flat):
        axes.set_visible(head < heads)
        image = axes.imshow(probabilities[:, head % heads], "Blues", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(f"head {head}", fontsize="medium")
        if labels is not None and tokens <= MOST_LABELS:
            axes.set_xticks(range(tokens), list(map(_plain, labels)), rotation=90)
            axes.set_yticks(range(tokens), list(map(_plain, labels)))
    figure.suptitle(f"{_plain(name)}: how much each token (row) attends to each earlier one (column)")
    figure.colorbar(image, ax=panels, shrink=0.6)
    return figure


def profile(seconds: Mapping[str, float]) -> Any:
    figure, axes = _figure(8, 1 + 0.3 * len(seconds))
    total = sum(seconds.values()) or 1
    bars = axes.barh(list(map(_plain, seconds)), [1000 * time for time in seconds.values()])
    axes.bar_label(bars, [f"{time / total:.0%}" for time in seconds.values()], padding=3)
    axes.set(title="Time in each kernel, over all layers", xlabel="milliseconds")
    axes.margins(x=0.08)
    axes.invert_yaxis()
    return figure
