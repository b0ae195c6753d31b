"""Fuzzes what reads untrusted files, with libFuzzer. `.ci/sanitize` runs it on a build with ASan and UBSan.

    python tests/fuzz.py model|graph|trace|replay FOLDER [libFuzzer's flags]

Whatever the input, the only outcomes allowed are a result and a pyinfer.Error.
"""

import contextlib
import copy
import functools
import json
import random
import struct
import sys
import warnings
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["pyinfer"]):
    import pyinfer
    from pyinfer import models
    from pyinfer.debug.replay import Replay
    from pyinfer.gguf_file import GGUFFile
    from pyinfer.graph import ACTIVATIONS
    from pyinfer.making.forge import forge
    from pyinfer.ops import rows_of_inputs
    from pyinfer.testing.conformance import op_cases

from helpers import ARCHITECTURE_SHAPES, rewrite, tiny_shape

TARGET, FOLDER = sys.argv[1], Path(sys.argv[2])
INPUT = FOLDER / "input"
SIZES = [1, 2, 3, 4, 8, 16, 24, 32, 33, 64, 96, 128, 256, 512, 0, -1]
NUMBERS = [1.0, 0.5, 30.0, 1e-5, 0.0] * 8 + [-1.0, 1e30, np.inf, np.nan]
ODD_VALUES = [
    0,
    1,
    2,
    -1,
    3,
    64,
    4096,
    2**31 - 1,
    10**400,
    1e39,
    0.5,
    np.nan,
    None,
    True,
    "",
    "\ud800",
    [],
    [[]],
    [0],
    {},
]
NOISE = np.random.default_rng(0).standard_normal(1 << 18, np.float32)


def write_input(content, size=0):
    INPUT.unlink(missing_ok=True)  # an earlier model may still have it mapped
    with INPUT.open("wb") as file:
        file.write(content)
        file.truncate(max(size, len(content)))
    return INPUT


def with_merges(path, kind):
    tokens = GGUFFile.open(path).metadata["tokenizer.ggml.tokens"]
    vocabulary = {"model": kind, "pre": "llama-bpe", "tokens": [*tokens[:-3], "w", "1", "w1"], "merges": ["w 1"]}
    return rewrite(path, FOLDER / f"{kind}.gguf", {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})


def model_seeds():
    paths = [forge(tiny_shape(like), FOLDER / f"{like}.gguf") for like in ["llama-3.1-8b", *ARCHITECTURE_SHAPES]]
    for path in [*paths, with_merges(paths[0], "gpt2"), with_merges(paths[0], "gemma4")]:
        content = path.read_bytes()
        last = max(content.index(name.encode()) for name in GGUFFile.open(path).tensor_names)
        yield content[: last + 128] + b"\1"


def fuzz_model(data):
    """The input is a header. Unless it ends in 0, blank weights follow."""
    path = write_input(data, 16 << 20 if data[-1:] != b"\0" else 0)
    with pyinfer.load(path, "cpu", threads=1, context=8) as model:
        model.logits([0, 1])
        model.tokenizer.decode(model.tokenizer.encode("w1 \u00e9\n"))
        model.generate([1], 2)


def graph_seeds():
    return (np.random.default_rng(seed).bytes(90) for seed in range(300))


def fuzz_graph(data):
    """Each byte is a choice. Most choices fit the earlier ones, so that graphs get past validation and run."""
    choices, graph = iter(data), pyinfer.Graph()

    def pick(options):
        return options[next(choices, 0) % len(options)]

    def fitting(size):
        return pick(SIZES) if next(choices, 0) > 240 else size

    def weight(*shape, types=("F32",)):
        values = np.resize(NOISE, [max(min(size, 1024), 1) for size in shape])
        return pyinfer.Weight.quantized(values, pick(types))

    def matrix(*shape):
        types = ["F32", "F16", "BF16"] + ["Q4_0", "Q8_0", "MXFP4"] * (shape[-1] % 32 == 0)
        return weight(*shape, types=types + ["Q4_K", "Q6_K", "Q2_K"] * (shape[-1] % 256 == 0))

    def maybe(*shape):
        return weight(*shape) if pick([True, False]) else None

    def node(width=None):
        alike = [one for one in graph.nodes if one.width == width]
        return pick((alike if alike and fitting(None) is None else graph.nodes)[::-1])

    def experts(name, x):
        count, rows, chosen = pick([2, 5, 16]), pick(SIZES[:10]), pick([1, 2, 4])
        route = graph.route(f"{name}r", graph.linear(f"{name}l", x, matrix(count, x.width)), chosen=fitting(chosen))
        graph.experts(name, x, route, matrix(fitting(count), rows, fitting(x.width)), maybe(count, rows))
        if pick([True, False]):
            graph.mix(f"{name}m", node(graph.nodes[-1].width), route)

    def delta(name, x):
        size, heads = pick([16, 32]), pick([1, 2, 4])
        qkv = graph.linear(f"{name}q", x, matrix(fitting((2 + heads) * size), x.width))
        gates = graph.linear(f"{name}g", x, matrix(fitting(heads), x.width))
        graph.delta(name, qkv, gates, node(heads), weight(fitting(heads)), weight(heads), head_dim=fitting(size))

    def attention(name, x):
        k, size = node(x.width // pick([1, 2])), fitting(pick([8, 8, 16, 32]))
        options = {"head_dim": size, "window": fitting(pick([0, 1, 5])), "cap": pick(NUMBERS), "scale": pick(NUMBERS)}
        keeper = graph.attention(name, x, k, node(k.width), maybe(fitting(x.width // size)), **options)
        if pick([False, False, True]):
            graph.shared_attention(f"{name}s", node(x.width), keeper if fitting(None) is None else node())

    def rope(name, x):
        size = fitting(pick([8, 16, 32]))
        graph.rope(name, x, weight(fitting(pick([size // 2, 1, 3]))), head_dim=size, split_halves=pick([False, True]))

    def norm(name, x):
        size = fitting(pick([x.width, x.width, 8, 32]))
        graph.norm(name, x, maybe(fitting(pick([size, x.width]))), head_dim=size, epsilon=pick(NUMBERS))

    def linear(name, x):
        rows = fitting(pick([32, 64, 96, 256, 33, 1]))
        graph.linear(name, x, matrix(rows, fitting(x.width)), maybe(fitting(rows)), scale=pick(NUMBERS))

    ops = [
        *(linear, linear, linear, norm, rope, attention, experts, delta),
        lambda name, x: graph.glu(name, node(x.width), x, activation=pick(ACTIVATIONS)),
        lambda name, x: graph.add(name, x, node(x.width), scale=pick(NUMBERS)),
        lambda name, x: graph.scale(name, x, scale=pick(NUMBERS), cap=pick(NUMBERS)),
        lambda name, x: graph.slice(name, x, first=fitting(x.width // 4), width=fitting(x.width // 2 + 1)),
        lambda name, x: graph.conv(name, x, weight(fitting(pick([2, 4, 8])), fitting(x.width))),
    ]
    graph.embed("x", matrix(4, pick(SIZES[7:14])))
    for number in range(pick(range(1, 10))):
        with contextlib.suppress(ZeroDivisionError):  # of the recipes above
            pick(ops)(str(number), node())
    tokens, steps = np.arange(pick([1, 2, 7, 19]), dtype=np.int32) % 4, pick([(), (1,)])
    with contextlib.closing(pyinfer.runtime.Runtime(graph, pyinfer.hardware.candidates("cpu")[0], 1, 32)) as runtime:
        last = len(graph.nodes) - 1
        (unwatched,) = runtime.evaluate(tokens, [last], steps, guarded=True)
        watched = runtime.evaluate(tokens, range(last + 1), guarded=True)
        np.testing.assert_array_equal(watched[-1], unwatched)
        runtime.feed(runtime.open(), tokens)


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def mutate_saved(data, most_bytes, seed):
    """Changed bytes seldom leave valid JSON, so most mutations replace one value in the header or in its facts."""
    choice = random.Random(seed)
    with contextlib.suppress(ValueError, LookupError, TypeError, struct.error):
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        facts = json.loads(header["__metadata__"]["facts"])
        places = list(places_in(choice.choice([facts, facts, facts, header, None])))
        (owner, key), (other, other_key) = choice.choice(places), choice.choice(places)
        owner[key] = copy.deepcopy(choice.choice([choice.choice(ODD_VALUES), other[other_key]]))
        header["__metadata__"]["facts"] = json.dumps(facts)
        text = json.dumps(header).encode()
        return (struct.pack("<Q", len(text)) + text + data[end:])[:most_bytes]
    return atheris.Mutate(data, most_bytes)


@functools.cache
def traced_model():
    return pyinfer.load(forge(tiny_shape("mixtral-8x7b", layers=1), FOLDER / "traced.gguf"), "cpu", threads=1)


def trace_seeds():
    for names in ("blk.0.ffn_route", "blk.*.ffn_gate_inp", "blk.0.attn_k"):
        traced_model().trace([1, 2], names).save(INPUT)
        yield INPUT.read_bytes()


def fuzz_trace(data):
    trace = pyinfer.Trace.load(write_input(data))
    trace._repr_html_()
    pyinfer.compare(traced_model(), trace)._repr_html_()


def replay_seeds():
    for case in op_cases():
        graph = case.make()
        Replay(graph, rows_of_inputs(graph)[:3]).save(INPUT)
        if INPUT.stat().st_size < 60_000:
            yield INPUT.read_bytes()


def fuzz_replay(data):
    Replay.load(write_input(data)).run("cpu")._repr_html_()


def main():
    warnings.simplefilter("ignore")
    pyinfer.host.free_memory = lambda: 1 << 30  # so that a large job is refused, not run
    corpus, fuzz = FOLDER / "corpus", globals()[f"fuzz_{TARGET}"]
    corpus.mkdir(parents=True, exist_ok=True)
    for name in models.architectures():
        with atheris.instrument_imports(include=["pyinfer"]):
            models.find(name)
    for number, seed in enumerate(globals()[f"{TARGET}_seeds"]()):
        (corpus / f"seed-{number}").write_bytes(seed)

    def run_one(data):
        with contextlib.suppress(pyinfer.Error):
            fuzz(data)

    flags = [sys.argv[0], f"-artifact_prefix={FOLDER}/", "-timeout=30", *sys.argv[3:], str(corpus)]
    atheris.Setup(flags, run_one, **({"custom_mutator": mutate_saved} if TARGET in ("trace", "replay") else {}))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
