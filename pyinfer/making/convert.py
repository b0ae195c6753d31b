"""Turns a Hugging Face checkpoint into a GGUF file, keeping each matrix's type."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import models
from .checkpoint import Checkpoint
from .vocabulary import vocabulary_metadata
from .writer import PendingTensor, write_gguf

VERSION = 1  # part of each cached conversion's name; raise it when the output changes
Transform = Callable[[NDArray[Any]], NDArray[Any]]


class Conversion:
    """Starts with what most architectures share. An architecture's `convert` then adjusts it."""

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.checkpoint = checkpoint
        self.config = config = checkpoint.config
        self.architecture = architecture
        self.head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.settings: dict[str, Any] = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config.get("num_key_value_heads") or config["num_attention_heads"],
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        }
        self.transforms: dict[str, Transform] = {}
        """By role, such as "attn_q". They keep the shape."""
        self.extra_tensors: dict[str, NDArray[Any]] = {}
        self._read_rope(config.get("rope_parameters") or config.get("rope_scaling") or {})

    def require(self, key: str, *allowed: Any) -> None:
        if self.config.get(key, allowed[0]) not in allowed:
            self.checkpoint.fail(f"config.json has {key} = {self.config[key]!r}, which is not supported")

    def _read_rope(self, rope: dict[str, Any]) -> None:
        base = float(rope.get("rope_theta", self.config.get("rope_theta", 10000)))
        rotated = int(self.head_dim * rope.get("partial_rotary_factor", self.config.get("partial_rotary_factor", 1)))
        self.settings |= {"rope.freq_base": base, "rope.dimension_count": rotated}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "linear":
            self.settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        elif kind == "llama3":
            # Slow pairs are stretched by the whole factor and fast ones not at all, with a ramp between.
            turns = (
                rope["original_max_position_embeddings"] * base ** -(np.arange(0, rotated, 2) / rotated) / (2 * np.pi)
            )
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
            self.extra_tensors["rope_freqs.weight"] = 1 / kept
        elif kind != "default":
            self.checkpoint.fail(f"the RoPE scaling {kind!r} is not supported")

    def tensors(self) -> list[PendingTensor]:
        from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

        architecture = next(known for known, name in MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = get_tensor_name_map(architecture, self.settings["block_count"])
        tensors = [_of_array(name, values) for name, values in self.extra_tensors.items()]
        for source in self.checkpoint.tensor_names:
            if not source.endswith("rotary_emb.inv_freq"):
                name = names.get_name(source, try_suffixes=(".weight", ".bias"))
                tensors.append(
                    self._tensor(source, name or self.checkpoint.fail(f"the tensor {source!r} is not understood"))
                )
        return tensors

    def _tensor(self, source: str, name: str) -> PendingTensor:
        stored, shape = self.checkpoint.describe(source)
        if stored not in ("F32", "F16", "BF16"):
            self.checkpoint.fail(f"the tensor {source!r} is {stored}; only F32, F16 and BF16 checkpoints convert")
        transform = self.transforms.get(name.split(".")[-2], np.asarray)
        if len(shape) < 2:
            return _of_array(name, transform(self.checkpoint.read(source).astype(np.float32)))
        return PendingTensor(name, stored, shape, lambda: [transform(self.checkpoint.read(source)).view(np.uint8)])


def _of_array(name: str, values: NDArray[Any]) -> PendingTensor:
    return PendingTensor(name, "F32", values.shape, lambda: [values.astype(np.float32).view(np.uint8)])


def convert(folder: Path, path: Path) -> None:
    checkpoint = Checkpoint(folder)
    known = {kind: name for name in models.architectures() for kind in models.find(name).MODEL_TYPES}
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in known:
        checkpoint.fail(f"the model type {kind!r} is not supported; pyinfer converts {', '.join(known)}")
    architecture = known[kind]
    try:
        conversion = Conversion(checkpoint, architecture)
        models.find(architecture).convert(conversion)
        metadata = {
            "general.architecture": architecture,
            **{f"{architecture}.{key}": value for key, value in conversion.settings.items()},
            **vocabulary_metadata(checkpoint, checkpoint.config["vocab_size"]),
        }
        write_gguf(path, metadata, conversion.tensors(), "Converting")
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        checkpoint.fail(f"a setting is missing or invalid: {type(error).__name__}: {error}")
