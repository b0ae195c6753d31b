"""Times each call and command on a usual input and on one ten times as large. A ratio far over 10 is a fault.

python benchmarks/width.py
"""

import dataclasses
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pyinfer
from pyinfer.making.convert import convert, requantize
from pyinfer.making.forge import forge
from pyinfer.making.shapes import SHAPES

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
type Work = Callable[[], object]


def seconds(work: Work) -> float:
    times = []
    while len(times) < 3 and sum(times) < 1:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def command(*words: object, text: str = "") -> Work:
    line = [sys.executable, "-m", "pyinfer", *map(str, words)]
    return lambda: subprocess.run(line, input=text.encode(), capture_output=True, check=True)


def deeper_checkpoint(folder: Path, layers: int) -> Path:
    """The real model's, with its first layer repeated."""
    import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
    from safetensors.numpy import load_file

    original = pyinfer.sources.locate(REAL_MODEL)[0]
    folder.mkdir()
    for path in original.glob("*.json"):
        text = path.read_text(encoding="utf-8").replace('"num_hidden_layers": 30', f'"num_hidden_layers": {layers}')
        (folder / path.name).write_text(text, encoding="utf-8")
    tensors = load_file(original / "model.safetensors")
    kept = {name: array for name, array in tensors.items() if ".layers." not in name}
    first = {name: array for name, array in tensors.items() if ".layers.0." in name}
    kept |= {name.replace(".0.", f".{n}."): array for n in range(layers) for name, array in first.items()}
    save_file(kept, folder / "model.safetensors")
    return folder


def works(model: pyinfer.Model, folder: Path, scale: int) -> dict[str, Work]:
    random = np.random.default_rng(scale)
    ids = random.integers(100, model.vocabulary, 50_000 * scale)
    text, tokens = model.tokenizer.decode(ids), ids[: 32 * scale]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text[n * 200 :][:200]} for n in range(100 * scale + 1)]
    deep = forge(dataclasses.replace(SHAPES["llama-3.1-8b"].tiny(), layers=100 * scale), folder / "deep.gguf")
    tiny = forge(SHAPES["llama-3.1-8b"].tiny(), folder / "tiny.gguf")
    small, many_layers = pyinfer.load(tiny, "cpu"), pyinfer.load(deep, "cpu")
    checkpoint, weights = deeper_checkpoint(folder / "checkpoint", 10 * scale), random.random((512 * scale, 4096), "f")
    trace, blocks = model.trace(tokens), pyinfer.quantize(weights, "Q4_K")
    return {
        "load, 100 layers": lambda: pyinfer.load(deep, "cpu").close(),
        "trace, 100 layers": lambda: many_layers.trace([1]),
        "compare, 100 layers": lambda: str(pyinfer.compare(many_layers, "reference", [1])),
        "encode, 50,000 tokens": lambda: model.tokenizer.encode(text),
        "encode, one word of 100 kB": lambda: model.tokenizer.encode("a" * 100_000 * scale),
        "decode, 50,000 tokens": lambda: model.tokenizer.decode(ids),
        "chat_tokens, 100 messages": lambda: model.chat_tokens(turns),
        "chat, 4 messages": lambda: model.chat(turns[: 4 * scale + 1], 1, cache_prompt=False),
        "logits, 32 tokens": lambda: model.logits(tokens),
        "score, 32 tokens": lambda: model.score([1], tokens),
        "trace, 32 tokens": lambda: model.trace(tokens),
        "statistics, 32 tokens": lambda: model.statistics(tokens),
        "saving and loading it": lambda: (trace.save(folder / "trace"), pyinfer.Trace.load(folder / "trace")),
        "compare, 32 tokens": lambda: pyinfer.compare(model, "reference", tokens),
        "perplexity, 512 tokens": lambda: pyinfer.perplexity(model, ids[: 512 * scale]),
        "stream, 32 tokens": lambda: list(model.stream([1], 32 * scale, ignore_eos=True, stop="never", draft=False)),
        "generate_many, 200 prompts": lambda: small.generate_many([[1, 5]] * 200 * scale, 8),
        "quantize, 2M weights": lambda: pyinfer.quantize(weights, "Q4_K"),
        "dequantize them": lambda: pyinfer.dequantize(blocks, "Q4_K"),
        "convert, 10 layers": lambda: convert(checkpoint, folder / "converted.gguf"),
        "quantize that file": lambda: requantize(folder / "converted.gguf", folder / "small.gguf", "Q4_K_M"),
        "pyinfer run, 100 layers": command("run", deep, "w1", "--max-tokens", 1, "--device", "cpu"),
        "pyinfer info, 100 layers": command("info", deep),
        "pyinfer doctor, 100 layers": command("doctor", deep, "--device", "cpu"),
        "pyinfer chat, 5 turns": command("chat", model.path, "--max-tokens", 2, text="Hello\n" * 5 * scale),
    }


def main() -> None:
    model, columns = pyinfer.load(REAL_MODEL, "cpu"), []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            columns.append({name: seconds(work) for name, work in works(model, Path(folder), scale).items()})
    for name, usual in columns[0].items():
        print(f"{name:30}{usual:9.3f}{columns[1][name]:9.3f}{columns[1][name] / usual:7.1f}x")


if __name__ == "__main__":
    main()
