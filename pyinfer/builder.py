"""What architectures are written with: a file's weights, and the layers that many models share.

Names are roles, such as "attn_q". Inside `blocks()` they belong to the current layer.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .gguf_file import GGUFFile
from .graph import Graph, Node
from .rope import Rope, plain_frequencies, stretch
from .settings import ModelSettings
from .weights import Weight

MOST_LAYERS = 1024


class Builder(ModelSettings):
    def __init__(self, file: GGUFFile, architecture: str, context: int | None = None) -> None:
        super().__init__(file, architecture)
        self.graph = Graph()
        self.width = self.size("embedding_length")
        self.layers = self.size("block_count")
        if self.layers > MOST_LAYERS:
            file.fail(f"the model has {self.layers} layers, and the limit is {MOST_LAYERS}")
        self.trained_context = self.size("context_length")
        self._context = context or self.trained_context
        self._weights: dict[str, Weight] = {}
        self._ropes: dict[tuple[Any, ...], Rope] = {}

    def blocks(self) -> Iterator[int]:
        for self.layer in range(self.layers):  # noqa: B020
            yield self.layer
        self.layer = None

    def name(self, role: str) -> str:
        """A role that starts with / belongs to no layer."""
        return role.removeprefix("/") if self.layer is None or role.startswith("/") else f"blk.{self.layer}.{role}"

    # Settings

    @property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.size("attention.head_count_kv", self.heads)

    def head_dim(self, suffix: str = "") -> int:
        size = self.size(f"attention.key_length{suffix}", self.width // self.heads)
        if self.size(f"attention.value_length{suffix}", size) != size:
            self.file.fail("keys and values of different lengths are not supported")
        return size

    def window(self, period: int = 0, default: int = 0) -> int:
        """This layer's window, or 0. With a `period`, the last layer of each run of that many sees everything."""
        key, window = "attention.sliding_window_pattern", self.count("attention.sliding_window", default)
        if isinstance(self.given(key), np.ndarray):
            return window if self.setting(key, bool) else 0
        period = self.count(key, period)
        return 0 if period and ((self.layer or 0) + 1) % period == 0 else window

    # Weights

    def has(self, tensor: str) -> bool:
        return self.file.has_tensor(self.name(tensor))

    def weight(self, tensor: str, *shape: int | None) -> Weight:
        """The tensor, checked against `shape`, where None allows any size."""
        name = self.name(tensor)
        weight = self._weights.setdefault(name, self.file.tensor(name))
        if len(weight.shape) != len(shape) or any(
            want not in (None, size) for want, size in zip(shape, weight.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.file.fail(
                f"the tensor {name!r} has the shape {list(weight.shape)}, but the metadata implies [{wanted}]"
            )
        return weight

    def floats(self, tensor: str, *shape: int) -> Weight:
        return Weight.of_floats(self.weight(tensor, *shape).floats())

    def optional(self, tensor: str, *shape: int) -> Weight | None:
        return self.floats(tensor, *shape) if self.has(tensor) else None

    def scalar(self, tensor: str) -> float:
        """1 if the file doesn't have it."""
        return float(self.weight(tensor, 1).floats()[0]) if self.has(tensor) else 1.0

    def skip(self, *starts: str) -> None:
        """Lets the file have tensors that text generation doesn't use."""
        self.file.unread_tensors -= {
            name for name in self.file.unread_tensors if name.startswith(tuple(map(self.name, starts)))
        }

    def rope(
        self,
        *,
        split_halves: bool = True,
        base: float | None = None,
        dimensions: int | None = None,
        stretched: bool = True,
        rounds_ramp: bool = True,
    ) -> Rope:
        """The file's RoPE. Layers with a window may have their own base, and go unstretched."""
        own_base, own_dimensions = (
            self.number("rope.freq_base", 10000.0),
            self.size("rope.dimension_count", self.head_dim()),
        )
        base, dimensions = base or own_base, dimensions or own_dimensions
        if dimensions % 2 or dimensions > 512 or base <= 1:
            self.file.fail(f"invalid RoPE settings: {dimensions} dimensions, base {base}")
        key = (split_halves, base, dimensions, stretched)
        if key not in self._ropes:
            factors, scale = stretch(self, base, dimensions, rounds_ramp)
            with np.errstate(all="ignore"):  # the guard names a bad table at its first use
                factors = factors / self._rope_divisors(dimensions) if stretched else np.ones(1)
            self._ropes[key] = Rope(
                Weight.of_floats(plain_frequencies(base, dimensions) * factors), scale if stretched else 1, split_halves
            )
        return self._ropes[key]

    def _rope_divisors(self, dimensions: int) -> Any:
        """LongRoPE has one table for contexts up to the original length, and one for longer ones."""
        is_long = self._context > self.count("rope.scaling.original_context_length", self._context)
        names = ("rope_freqs", "rope_factors_long", "rope_factors_short")
        own, long, short = (self.optional(f"/{name}.weight", dimensions // 2) for name in names)
        table = own or (long if is_long else short)
        return table.floats() if table else 1

    # Single nodes

    def embed(self, scale: float = 1.0) -> Node:
        return self.graph.embed("token_embd", self.weight("token_embd.weight", None, self.width), scale=scale)

    def plain_norm(self, role: str, x: Node, gains: Weight | None = None, head_dim: int | None = None) -> Node:
        epsilon = self.number("attention.layer_norm_rms_epsilon")
        return self.graph.norm(self.name(role), x, gains, epsilon=epsilon, head_dim=head_dim)

    def norm(self, role: str, x: Node, head_dim: int | None = None, stored_as: str | None = None) -> Node:
        return self.plain_norm(role, x, self.floats(f"{stored_as or role}.weight", head_dim or x.width), head_dim)

    def linear(self, role: str, x: Node, width: int) -> Node:
        matrix, bias = self.weight(f"{role}.weight", width, x.width), self.optional(f"{role}.bias", width)
        return self.graph.linear(self.name(role), x, matrix, bias, scale=self.scalar(f"{role}.scale"))

    def linears(self, x: Node, widths: dict[str, int], merged: str, is_merged: bool | None = None) -> list[Node]:
        """A node for each role, whether the file has their matrices apart, or one after another under `merged`."""
        if not (self.has(f"{merged}.weight") if is_merged is None else is_merged):
            return [self.linear(role, x, width) for role, width in widths.items()]
        total, nodes, first = sum(widths.values()), [], 0
        matrix, bias = self.weight(f"{merged}.weight", total, x.width), self.optional(f"{merged}.bias", total)
        for role, width in widths.items():
            own_bias = bias and Weight.of_floats(bias.floats()[first : first + width])
            nodes.append(self.graph.linear(self.name(role), x, matrix.rows(first, width), own_bias))
            first += width
        return nodes

    def rotate(self, role: str, x: Node, rope: Rope, head_dim: int) -> Node:
        options = {"head_dim": head_dim, "split_halves": rope.split_halves, "scale": rope.scale}
        return self.graph.rope(self.name(f"{role}_rope"), x, rope.frequencies, **options)  # type: ignore[arg-type]

    def add(self, role: str, a: Node, b: Node, scale: float = 1.0) -> Node:
        return self.graph.add(self.name(role), a, b, scale=scale)

    def glu(self, role: str, gate: Node, up: Node, activation: str = "silu") -> Node:
        return self.graph.glu(self.name(role), gate, up, activation=activation)

    # Layers

    def qkv(self, x: Node, head_dim: int) -> list[Node]:
        kv_width = self.kv_heads * head_dim
        return self.linears(x, {"attn_q": self.heads * head_dim, "attn_k": kv_width, "attn_v": kv_width}, "attn_qkv")

    def head(self, role: str, x: Node, rope: Rope, head_dim: int, normalized: bool = True) -> Node:
        """Queries or keys, ready for attention."""
        return self.rotate(role, self.norm(f"{role}_norm", x, head_dim) if normalized else x, rope, head_dim)

    def attention(self, x: Node, rope: Rope, *, head_norms: bool = False, sinks: bool = False, **options: Any) -> Node:
        """`options` are those of the op: scale, window and cap."""
        head_dim = self.head_dim()
        q, k, v = self.qkv(x, head_dim)
        q, k = self.head("attn_q", q, rope, head_dim, head_norms), self.head("attn_k", k, rope, head_dim, head_norms)
        weight = self.floats("attn_sinks.weight", self.heads) if sinks else None
        mixed = self.graph.attention(self.name("attn"), q, k, v, weight, head_dim=head_dim, **options)
        return self.linear("attn_output", mixed, self.width)

    def feed_forward(
        self, x: Node, activation: str = "silu", *, suffix: str = "", width: int | None = None, merged: bool = False
    ) -> Node:
        """`merged` files keep the gate in the first half of the up matrix."""
        widths = dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], width or self.size("feed_forward_length"))
        gate, up = self.linears(x, widths, "ffn_up", merged)
        return self.linear(f"ffn_down{suffix}", self.glu(f"ffn_act{suffix}", gate, up, activation), self.width)

    def experts(self, x: Node, activation: str = "silu", router_input: Node | None = None) -> Node:
        count, graph = self.size("expert_count"), self.graph
        width = self.size("expert_feed_forward_length", self.count("feed_forward_length") or None)
        router = self.weight("ffn_gate_inp.weight", count, x.width), self.optional("ffn_gate_inp.bias", count)
        logits = graph.linear(self.name("ffn_gate_inp"), router_input or x, *router)
        route = graph.route(
            self.name("ffn_route"),
            logits,
            self.optional("ffn_down_exps.scale", count),
            chosen=self.size("expert_used_count"),
        )

        def project(role: str, source: Node, rows: int, columns: int, matrices: Weight | None = None) -> Node:
            matrices = matrices or self.weight(f"{role}.weight", count, rows, columns)
            return graph.experts(self.name(role), source, route, matrices, self.optional(f"{role}.bias", count, rows))

        merged = (
            self.weight("ffn_gate_up_exps.weight", count, 2 * width, x.width)
            if self.has("ffn_gate_up_exps.weight")
            else None
        )
        gate = project("ffn_gate_exps", x, width, x.width, merged and merged.rows(0, width))
        up = project("ffn_up_exps", x, width, x.width, merged and merged.rows(width, width))
        down = project("ffn_down_exps", self.glu("ffn_act_exps", gate, up, activation), self.width, width)
        return graph.mix(self.name("ffn_mix"), down, route)

    def logits(self, x: Node, scale: float = 1.0, cap: float = 0.0) -> Node:
        """A file without an output matrix ties it to the embeddings."""
        if self.has("output.weight"):
            output = self.linear("output", x, self.graph.vocabulary)
        else:
            output = self.graph.linear("output", x, self.weight("token_embd.weight", None, self.width))
        return self.graph.scale("logits", output, scale=scale, cap=cap)

    def refuse_leftovers(self) -> None:
        """Running without a part of the model would give plausible nonsense."""
        for name in sorted(self.file.unread_tensors):
            self.file.fail(f"the tensor {name!r:.100} has no place in this architecture")
        self.refuse_unread_settings()
