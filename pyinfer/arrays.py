"""The array types that the package passes around."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError

type Floats = NDArray[np.float32]
type Bytes = NDArray[np.uint8]
type Ids = NDArray[np.int32]
type IdsLike = Sequence[int] | NDArray[np.integer[Any]]


def as_ids(tokens: IdsLike, vocabulary: int) -> Ids:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise InputError("token ids must be a flat list of integers") from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"token ids must be a flat list of integers, not {ids.dtype} of shape {ids.shape}")
    outside = ids[(ids < 0) | (ids >= vocabulary)] if ids.size else ids
    if outside.size:
        raise InputError(f"token id {outside[0]} is out of range: the vocabulary has {vocabulary} tokens")
    return np.array(ids, np.int32)


def common_prefix(first: Ids, second: Ids) -> int:
    """Its length."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def log_probabilities(logits: Floats, tokens: Ids) -> NDArray[np.float64]:
    """Of one token for each row of logits."""
    results = np.empty(len(tokens))
    for index, (row, token) in enumerate(zip(logits, tokens, strict=True)):  # a row stays in the processor's cache
        shifted = row - row.max()
        results[index] = shifted[token] - np.log(np.exp(shifted).sum(dtype=np.float64))
    return results
