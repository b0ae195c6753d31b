"""What architectures are written with: a file's settings and weights, and layers named after their weights."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..gguf_file import GGUFFile
from ..graph import Graph, Node
from ..weights import Weight

# Keys that only repeat what the tensors say, or describe training.
HARMLESS_KEYS = {"vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout"}


class Builder:
    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file = file
        self.graph = Graph()
        self._prefix = f"{architecture}."
        self._weights: dict[str, Weight] = {}
        self.width = self.size("embedding_length")
        self.layers = self.size("block_count")
        self.heads = self.size("attention.head_count")
        self.kv_heads = self.size("attention.head_count_kv", self.heads)
        self.head_dim = self.size("attention.key_length", self.width // self.heads)
        if self.size("attention.value_length", self.head_dim) != self.head_dim:
            file.fail("keys and values of different lengths are not supported")

    def size(self, key: str, default: int | None = None) -> int:
        value = self.file.get(self._prefix + key, int, default)
        return (
            value if value > 0 else self.file.fail(f"the metadata {self._prefix + key!r} must be positive, not {value}")
        )

    def number(self, key: str, default: float | None = None) -> float:
        return self.file.get(self._prefix + key, float, default)

    def has(self, name: str) -> bool:
        return self.file.has_tensor(name)

    def weight(self, name: str, *shape: int | None) -> Weight:
        """The tensor, checked against `shape`, where None allows any size."""
        weight = self._weights.setdefault(name, self.file.tensor(name))
        if len(weight.shape) != len(shape) or any(
            want not in (None, size) for want, size in zip(shape, weight.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.file.fail(
                f"the tensor {name!r} has the shape {list(weight.shape)}, but the metadata implies [{wanted}]"
            )
        return weight

    def vector(self, name: str, size: int) -> Weight:
        return Weight.of_floats(self.weight(name, size).floats())

    def embed(self) -> Node:
        return self.graph.embed("token_embd", self.weight("token_embd.weight", None, self.width))

    def norm(self, name: str, x: Node) -> Node:
        epsilon = self.number("attention.layer_norm_rms_epsilon")
        return self.graph.norm(name, x, self.vector(f"{name}.weight", x.width), epsilon=epsilon)

    def linear(self, name: str, x: Node, width: int) -> Node:
        bias = self.vector(f"{name}.bias", width) if self.has(f"{name}.bias") else None
        return self.graph.linear(name, x, self.weight(f"{name}.weight", width, x.width), bias)

    @cached_property
    def rope_frequencies(self) -> Weight:
        rotated = self.size("rope.dimension_count", self.head_dim)
        base = self.number("rope.freq_base", 10000.0)
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1.0)) or 1.0
        scaling = self.file.get(self._prefix + "rope.scaling.type", str, "linear")
        if scaling not in ("none", "linear"):
            self.file.fail(f"the RoPE scaling {scaling!r:.60} is not supported")
        if rotated % 2 or rotated > self.head_dim or base <= 0 or factor < 0:
            self.file.fail(f"invalid RoPE settings: {rotated} dimensions, base {base}, factor {factor}")
        frequencies = base ** -(np.arange(0, rotated, 2) / rotated) / (factor if scaling == "linear" else 1)
        if self.has("rope_freqs.weight"):
            with np.errstate(all="ignore"):  # the guard names a bad table at its first use
                frequencies /= self.weight("rope_freqs.weight", rotated // 2).floats()
        return Weight.of_floats(frequencies)

    def attention(self, block: str, x: Node, *, split_halves: bool) -> Node:
        q = self.linear(f"{block}.attn_q", x, self.heads * self.head_dim)
        k = self.linear(f"{block}.attn_k", x, self.kv_heads * self.head_dim)
        v = self.linear(f"{block}.attn_v", x, self.kv_heads * self.head_dim)
        q, k = (
            self.graph.rope(
                f"{node.name}_rope", node, self.rope_frequencies, head_dim=self.head_dim, split_halves=split_halves
            )
            for node in (q, k)
        )
        mixed = self.graph.attention(f"{block}.attn", q, k, v, head_dim=self.head_dim)
        return self.linear(f"{block}.attn_output", mixed, self.width)

    def feed_forward(self, block: str, x: Node) -> Node:
        width = self.size("feed_forward_length")
        gate, up = self.linear(f"{block}.ffn_gate", x, width), self.linear(f"{block}.ffn_up", x, width)
        return self.linear(f"{block}.ffn_down", self.graph.glu(f"{block}.ffn_act", gate, up), self.width)

    def logits(self, x: Node) -> Node:
        """A file without an output matrix ties it to the embeddings."""
        matrix = "output.weight" if self.has("output.weight") else "token_embd.weight"
        output = self.graph.linear("output", x, self.weight(matrix, self.graph.vocabulary, x.width))
        return self.graph.scale("logits", output)

    def refuse_leftovers(self) -> None:
        """Running without a part of the model would give plausible nonsense. A setting of zero is one that is off."""
        for name in sorted(self.file.unread_tensors):
            self.file.fail(f"the tensor {name!r:.100} has no place in this architecture")
        for key in sorted(self.file.unread_keys):
            value = self.file.metadata[key]
            is_off = isinstance(value, int | float) and value == 0 and not key.endswith("causal")
            if key.startswith(self._prefix) and key.removeprefix(self._prefix) not in HARMLESS_KEYS and not is_off:
                self.file.fail(f"the setting {key!r:.100} = {value!r:.60} is not supported")
