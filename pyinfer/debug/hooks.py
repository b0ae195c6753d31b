"""Traces a transformers model with hooks, under pyinfer's node names.

A module is matched with the nodes that use its weight, through the names and reorderings that converting applies.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from ..arrays import Floats, Ids
from ..errors import InputError
from ..graph import Node
from ..making.convert import start_conversion
from ..model import Model
from ..weights import Weight
from .trace import Origin, Trace

TYPES = {"torch.float32": ("F32", 0.0), "torch.float16": ("F16", 2.0**-11), "torch.bfloat16": ("BF16", 2.0**-8)}


def _refuse(why: str) -> NoReturn:
    raise InputError(f"the transformers model can't be compared: {why}")


def _rows_in(tensor: Weight, node: Node) -> Any:
    """The rows of the tensor that a node's matrix is made of, or None. A merged tensor serves several nodes."""
    if node.op != "linear" or not node.weight or not np.may_share_memory(tensor.blocks, node.weight.blocks):
        return None
    blocks = node.weight.blocks
    offsets = np.tensordot(blocks.strides[:-1], np.indices(blocks.shape[:-1]), 1).ravel()
    return (blocks.ctypes.data - tensor.blocks.ctypes.data + offsets) // blocks.shape[-1]


class _Recorder:
    def __init__(self, model: Model, count: int) -> None:
        self._file, self._count = model._file, count
        self.nodes = {node.name: node for node in model._runtime.graph.nodes}
        self.values: dict[str, Floats] = {}

    def _as_rows(self, tensor: Any, width: int) -> Any:
        tensor = tensor[0] if isinstance(tensor, tuple) else tensor
        fits = tensor.numel() == self._count * width and tensor.shape[-1] == width
        return tensor.detach().float().cpu().numpy().reshape(self._count, width).copy() if fits else None

    def take_output(self, name: str, module: Any, inputs: Any, output: Any) -> None:
        if name in self.nodes and (value := self._as_rows(output, self.nodes[name].width)) is not None:
            self.values[name] = value

    def take_matrix(self, name: str, transform: Any, module: Any, inputs: Any, output: Any) -> None:
        tensor = self._file.tensor(name)
        if tuple(module.weight.shape) != tensor.shape:
            _refuse(f"its {name} has the shape {list(module.weight.shape)}, not {list(tensor.shape)}")
        rows, columns = np.arange(tensor.shape[0]), np.arange(tensor.shape[1])
        if transform:
            places = transform(np.arange(module.weight.numel()).reshape(tensor.shape))
            rows, columns = places[:, 0] // len(columns), places[0] % len(columns)
        x, y = self._as_rows(inputs, len(columns)), self._as_rows(output, len(rows))
        for node in self.nodes.values():
            if x is not None and y is not None and (own := _rows_in(tensor, node)) is not None:
                self.values[node.inputs[0].name] = x[:, columns]
                self.values[node.name] = y[:, rows[own]]


def trace_transformers(theirs: Any, model: Model, tokens: Ids, steps: Sequence[int]) -> Trace:
    import torch

    conversion = start_conversion(SimpleNamespace(config=theirs.config.to_dict(), fail=_refuse))
    if conversion.architecture != (ours := model.metadata["general.architecture"]):
        _refuse(f"it is a {conversion.architecture} model, and the file is a {ours} one")
    if conversion.settings["block_count"] != model.metadata[f"{conversion.architecture}.block_count"]:
        _refuse(f"it has {conversion.settings['block_count']} layers, and the file has another number")
    if str(theirs.dtype) not in TYPES or not theirs.get_output_embeddings():
        _refuse("it must be a causal language model in float32, float16 or bfloat16")
    recorder = _Recorder(model, len(tokens))
    hooks = {
        theirs.get_input_embeddings(): partial(recorder.take_output, "token_embd"),
        theirs.get_output_embeddings(): partial(recorder.take_output, "output"),
    }
    for path, module in theirs.named_modules():
        name = conversion.name_for(f"{path}.weight") or ""
        node = recorder.nodes.get(name.removesuffix(".weight"))
        if layer := re.fullmatch(r"model\.(?:language_model\.)?layers\.(\d+)", path):
            hooks[module] = partial(recorder.take_output, f"blk.{layer[1]}.out")
        elif isinstance(module, torch.nn.Linear) and name in model.weights and len(model._file.tensor(name).shape) == 2:
            hooks[module] = partial(recorder.take_matrix, name, conversion.transform_for(name))
        elif node and node.op == "norm" and node.attributes["head_dim"] == node.width:
            hooks[module] = partial(recorder.take_output, node.name)
    with ExitStack() as stack, torch.no_grad():
        for module, hook in hooks.items():
            stack.callback(module.register_forward_hook(hook).remove)
        ids = torch.tensor(tokens[None].astype(np.int64), device=theirs.device)
        recorder.take_output("logits", theirs, ids, theirs(ids, use_cache=False).logits)
    if "logits" not in recorder.values:
        _refuse("its vocabulary has another size")
    stored, rounding = TYPES[str(theirs.dtype)]
    types = {name: stored for name, node in recorder.nodes.items() if node.weight and node.op != "rope"}
    values = {name: recorder.values[name] for name in recorder.nodes if name in recorder.values}
    origin = Origin("transformers", f"{type(theirs).__name__} in {theirs.dtype}", types, rounding)
    return Trace(values, tokens, np.arange(len(tokens), dtype=np.int32), origin, steps)
