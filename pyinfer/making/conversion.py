"""What an architecture's `convert` works on: a checkpoint's settings and tensors on their way into GGUF."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..rope import plain_frequencies
from .checkpoint import Checkpoint
from .writer import PendingTensor

SIZES = ("num_hidden_layers", "max_position_embeddings", "hidden_size", "num_attention_heads")
_NOT_TEXT = re.compile(r"(model\.)?(vis|audio|mtp|multi_modal|embed_vision|embed_audio)|.*rotary_emb\.inv_freq")
_TEXT_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.model\.)")
_ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(.*)")


def _first_match[T](patterns: Mapping[str, T], name: str) -> T | None:
    return next((value for pattern, value in patterns.items() if fnmatch.fnmatchcase(name, pattern)), None)


def _in_text_model(source: str) -> str:
    return _TEXT_PREFIX.sub("model.", source).removeprefix("language_model.")


def _block_and_own_name(name: str) -> tuple[str, str]:
    layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
    return (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)


class Conversion:
    """Starts with what most architectures share. Tensor names here leave out their layer's prefix."""

    def __init__(self, checkpoint: Checkpoint, architecture: str, defaults: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.architecture = architecture
        self.config = config = defaults | checkpoint.config.get("text_config", checkpoint.config)
        for key in SIZES:
            if type(config.get(key)) is not int or config[key] < 1:
                checkpoint.fail(
                    f"config.json's {key} is invalid: it must be a positive integer, not {config.get(key)!r}"
                )
        self.head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.settings: dict[str, Any] = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config.get("num_key_value_heads") or config["num_attention_heads"],
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        }
        self.copy(
            {
                "feed_forward_length": "intermediate_size",
                "expert_count": "num_experts",
                "expert_used_count": "top_k_experts",
            }
        )
        self.copy({"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"})
        self.copy({"expert_feed_forward_length": "moe_intermediate_size"})
        self.names: dict[str, str] = {}
        """From the checkpoint's name to GGUF's, where the gguf package's map doesn't serve."""
        self.transforms: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {}
        """By a glob over GGUF names; the first match applies. They keep the shape."""
        self.handlers: dict[str, Callable[[str, str], Iterable[PendingTensor]]] = {}
        """By a glob over the checkpoint's names. Given the full name and the layer's prefix, they do all the work."""
        self.vectors: set[str] = set()
        """GGUF names of one-row matrices that files keep as vectors."""
        self.extra_tensors: dict[str, NDArray[Any]] = {}
        ropes = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.rope = ropes.get("full_attention", ropes)
        if "sliding_attention" in ropes:
            self.settings["rope.freq_base_swa"] = float(ropes["sliding_attention"]["rope_theta"])
        self._read_rope(config | self.rope)

    def copy(self, keys: dict[str, str], kind: Callable[[Any], Any] = int) -> None:
        """From config.json to settings, as far as it has them."""
        self.settings |= {key: kind(self.config[source]) for key, source in keys.items() if self.config.get(source)}

    def copy_windows(self) -> None:
        self.copy({"attention.sliding_window": "sliding_window"})
        self.copy(
            {"attention.sliding_window_pattern": "layer_types"},
            lambda kinds: [kind == "sliding_attention" for kind in kinds],
        )

    def require(self, key: str, *allowed: Any) -> None:
        if self.config.get(key, allowed[0]) not in allowed:
            self.checkpoint.fail(f"config.json has {key} = {self.config[key]!r}, which is not supported")

    def _read_rope(self, rope: dict[str, Any]) -> None:
        base, kind = float(rope.get("rope_theta", 10000)), rope.get("rope_type", rope.get("type", "default"))
        dimensions = int(self.head_dim * rope.get("partial_rotary_factor", 1))
        longest = rope["max_position_embeddings"]
        trained = rope.get("original_max_position_embeddings", longest)
        factor, scaling = float(rope.get("factor") or longest / trained), {}
        if kind == "linear":
            scaling = {"type": kind, "factor": factor}
        elif kind == "yarn" and not rope.get("mscale") and not rope.get("attention_factor"):
            betas = {f"yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if rope.get(key)}
            scaling = {"type": kind, "factor": factor, "yarn_truncate": rope.get("truncate", True), **betas}
        elif kind in ("longrope", "su"):
            self.extra_tensors |= {
                f"rope_factors_{key}.weight": np.array(rope[f"{key}_factor"]) for key in ("long", "short")
            }
            scaling = {
                "attn_factor": rope.get("attention_factor")
                or math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            }
        elif kind == "llama3":
            # Slow pairs are stretched by the whole factor and fast ones not at all, with a ramp between.
            turns = trained * plain_frequencies(base, dimensions) / math.tau
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / factor, 1])
            self.extra_tensors["rope_freqs.weight"] = 1 / kept
        elif kind != "default" and (kind, self.architecture) != ("proportional", "gemma4"):
            self.checkpoint.fail(f"the RoPE scaling {kind!r} is not supported with these settings")
        self.settings |= {
            "rope.freq_base": base,
            "rope.dimension_count": dimensions,
            "rope.scaling.original_context_length": trained,
        }
        self.settings |= {f"rope.scaling.{key}": value for key, value in scaling.items()}

    @cached_property
    def _name_map(self) -> Any:
        from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

        architecture = next(known for known, name in MODEL_ARCH_NAMES.items() if name == self.architecture)
        return get_tensor_name_map(architecture, self.settings["block_count"])

    def tensors(self) -> Iterator[PendingTensor]:
        yield from (PendingTensor.of_floats(name, values) for name, values in self.extra_tensors.items())
        stacks: dict[str, dict[int, str]] = defaultdict(dict)
        for source in self.checkpoint.tensor_names:
            name = _in_text_model(source)
            if expert := _ONE_EXPERT.fullmatch(name):
                stacks[expert[1] + expert[3]][int(expert[2])] = source
            elif not _NOT_TEXT.match(name):
                yield from self._convert(name, [source])
        for name, experts in stacks.items():
            yield from self._convert(name, [experts[number] for number in range(len(experts))], stacked=True)

    def name_for(self, source: str) -> str | None:
        """The GGUF name of a checkpoint's tensor, with its layer's prefix."""
        name = _in_text_model(source)
        block, own = _block_and_own_name(name)
        if own in self.names:
            return block + self.names[own]
        suffixes = (".weight", ".bias")
        mapped: str | None = self._name_map.get_name(name if name.endswith(suffixes) else f"{name}.weight", suffixes)
        return mapped

    def transform_for(self, name: str) -> Callable[[NDArray[Any]], NDArray[Any]] | None:
        return _first_match(self.transforms, re.sub(r"^blk\.\d+\.", "", name))

    def _convert(self, name: str, sources: list[str], stacked: bool = False) -> Iterable[PendingTensor]:
        block, own = _block_and_own_name(name)
        if handler := _first_match(self.handlers, own):
            return handler(sources[0], block)
        mapped = self.name_for(name) or self.checkpoint.fail(f"the tensor {sources[0]!r} is not understood")
        target = mapped.removeprefix(block)
        stored, shape = self.checkpoint.describe(sources[0])
        if stored not in ("F32", "F16", "BF16"):
            self.checkpoint.fail(f"the tensor {sources[0]!r} is {stored}; only F32, F16 and BF16 checkpoints convert")
        transform, read = self.transform_for(target) or np.asarray, self.checkpoint.read
        if len(shape) < 2 or target in self.vectors:
            return [PendingTensor.of_floats(block + target, transform(read(sources[0]).astype(np.float32).ravel()))]
        shape = (len(sources), *shape) if stacked else shape
        return [PendingTensor(block + target, stored, shape, lambda: (transform(read(source)) for source in sources))]
