"""RoPE's frequencies, under each way of stretching them to a longer context."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .settings import ModelSettings
from .weights import Weight


@dataclass(frozen=True)
class Rope:
    frequencies: Weight
    scale: float
    split_halves: bool


def plain_frequencies(base: float, dimensions: int) -> NDArray[np.float64]:
    return np.power(base, -np.arange(0, dimensions, 2) / dimensions)


def _yarn_shares(settings: ModelSettings, base: float, dimensions: int, rounds: bool) -> NDArray[np.float64]:
    """How far each pair is stretched: fast pairs not at all, slow ones fully, with a ramp between."""
    trained = settings.size("rope.scaling.original_context_length", settings.size("context_length"))
    turns = settings.number("rope.scaling.yarn_beta_fast", 32.0), settings.number("rope.scaling.yarn_beta_slow", 1.0)
    if min(turns) <= 0:
        settings.file.fail(f"invalid YaRN settings: {turns[0]} and {turns[1]} turns")
    first, last = (dimensions * math.log(trained / (count * math.tau)) / (2 * math.log(base)) for count in turns)
    if settings.setting("rope.scaling.yarn_truncate", bool, rounds):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dimensions - 1)
    return np.clip((np.arange(dimensions // 2) - first) / max(last - first, 0.001), 0, 1)


def stretch(
    settings: ModelSettings, base: float, dimensions: int, rounds_ramp: bool
) -> tuple[NDArray[np.float64], float]:
    """What the file's scaling multiplies each frequency by, and the rotated values."""
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0)) or 1.0
    kind = settings.setting("rope.scaling.type", str, "linear")
    scale = settings.number("rope.scaling.attn_factor", 1.0)
    if kind not in ("none", "linear", "yarn", "longrope") or factor < 0:
        settings.file.fail(f"the RoPE scaling {kind!r:.60} is not supported, or its factor {factor} is invalid")
    if kind == "yarn":
        shares = _yarn_shares(settings, base, dimensions, rounds_ramp)
        return 1 - shares + shares / factor, scale * (1 + 0.1 * math.log(max(factor, 1)))
    return np.full(dimensions // 2, 1 / factor if kind == "linear" else 1), scale
