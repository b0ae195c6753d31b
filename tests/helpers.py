import dataclasses
import multiprocessing
import os
import re
from pathlib import Path

import gguf
import numpy as np

import pyinfer
from pyinfer.gguf_file import GGUFFile
from pyinfer.making.shapes import SHAPES
from pyinfer.making.writer import PendingTensor, write_gguf

ROOT = Path(__file__).parents[1]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
FLOAT_TYPES = ("F32", "F16", "BF16")
ARCHITECTURE_SHAPES = [
    "mixtral-8x7b",
    "qwen2-1.5b",
    "qwen3-0.6b",
    "qwen3-30b-a3b",
    "qwen3.5-4b",
    "qwen3.5-35b-a3b",
    "phi-3-mini",
    "gemma-2-9b",
    "gemma-3-1b",
    "gemma-4-e4b",
    "gemma-4-26b-a4b",
    "gpt-oss-20b",
    "talkie-13b",
]


def tiny_shape(like="llama-3.1-8b", **changes):
    return dataclasses.replace(SHAPES[like].tiny(), **changes)


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 384, count)


def row_errors(values, exact):
    values, exact = np.atleast_2d(values).astype(np.float64), np.atleast_2d(exact).astype(np.float64)
    assert values.shape == exact.shape
    return np.linalg.norm(values - exact, axis=1) / np.linalg.norm(exact, axis=1)


def median_error(values, exact):
    return np.median(row_errors(values, exact))


def feed_in_chunks(model, tokens, sizes):
    """The logits after each chunk, and the rows of the whole that they stand for."""
    sequence, ends = model.sequence(), np.cumsum(sizes)
    return np.array([sequence.feed(tokens[end - size : end]) for size, end in zip(sizes, ends, strict=True)]), ends - 1


def resident_bytes():
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def outside_dequantize(blocks, type):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])


def floats_of(path, name):
    weight = GGUFFile.open(path).tensor(name)
    return np.array(outside_dequantize(weight.blocks, weight.type))


def rewrite(source, target, metadata=None, tensors=None):
    """Copies a GGUF file with changes. A tensor is given as floats; None removes a key or a tensor."""
    file = GGUFFile.open(source)
    stored = {
        name: (file.tensor(name).type, file.tensor(name).shape, file.tensor(name).blocks) for name in file.tensor_names
    }
    for name, values in (tensors or {}).items():
        stored[name] = None if values is None else ("F32", values.shape, np.ascontiguousarray(values, np.float32))
    pending = [PendingTensor(name, *item[:2], lambda item=item: [item[2]]) for name, item in stored.items() if item]
    settings = {key: value for key, value in (file.metadata | (metadata or {})).items() if value is not None}
    write_gguf(target, settings, pending, "Rewriting")
    return target


def float_twin(source, target):
    """The same weights in F32, dequantized by the gguf package."""
    return rewrite(
        source, target, tensors={name: floats_of(source, name) for name in GGUFFile.open(source).tensor_names}
    )


def in_forked_child(work):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report():
        try:
            sender.send(work())
        except pyinfer.Error as error:
            sender.send(error)

    child = context.Process(target=report, daemon=True)
    child.start()
    assert receiver.poll(30), "the child hangs"
    result = receiver.recv()
    child.join()
    return result


def examples(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )
