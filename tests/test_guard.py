"""No call returns or samples from non-finite logits, and the error names the first bad node."""

import numpy as np
import pytest
from helpers import floats_of, rewrite, some_tokens

import pyinfer
from pyinfer import hardware
from pyinfer.graph import Graph
from pyinfer.runtime import Runtime
from pyinfer.weights import Weight

BAD = [np.nan, np.inf, -np.inf]
POISONED, POSITION = 2, 3  # a token, and where the prompts have it


def prompt(count):
    tokens = some_tokens(count)
    tokens[POSITION] = POISONED
    return tokens


@pytest.fixture
def planted(forged, tmp_path):
    def plant(name, index, value):
        weights = floats_of(forged(quant="F32"), f"{name}.weight")
        weights[index] = value
        return rewrite(forged(quant="F32"), tmp_path / "planted.gguf", tensors={f"{name}.weight": weights})

    return plant


@pytest.mark.parametrize("value", BAD)
@pytest.mark.parametrize(
    "node",
    ["blk.0.attn_norm", "blk.0.attn_q", "blk.0.attn_k", "blk.1.attn_v", "blk.1.ffn_gate", "blk.1.ffn_down", "output"],
)
def test_a_bad_weight_is_named(each_device, planted, node, value):
    with (
        pyinfer.load(planted(node, 5, value), each_device) as model,
        pytest.raises(pyinfer.NumericalError, match=node) as caught,
    ):
        model.sequence().feed([7])
    assert (caught.value.node, caught.value.position, caught.value.device) == (node, 0, model.device)


def test_a_bad_rope_table_is_named(each_device, forged, tmp_path):
    path = rewrite(forged(), tmp_path / "planted.gguf", tensors={"rope_freqs.weight": np.zeros(32)})
    with pytest.raises(pyinfer.NumericalError, match=r"blk\.0\.attn_q_rope"):
        pyinfer.load(path, each_device).logits([7])


@pytest.mark.parametrize("value", BAD[:2])
def test_every_call_is_guarded_and_the_model_lives(each_device, planted, value):
    model = pyinfer.load(planted("token_embd", (POISONED, 9), value), each_device)
    healthy = model.logits(some_tokens(7))
    calls = [
        model.logits,
        lambda tokens: model.sequence().feed(tokens),
        model.generate,
        lambda tokens: model.generate(tokens, temperature=0),
        lambda tokens: model.generate(tokens, top_k=0),
        lambda tokens: list(model.stream(tokens)),
        lambda tokens: model.generate_many([some_tokens(1), tokens]),
    ]
    for call in calls:
        with pytest.raises(pyinfer.NumericalError, match="token_embd") as caught:
            call(prompt(7))
        assert caught.value.position == POSITION
    np.testing.assert_array_equal(model.logits(some_tokens(7)), healthy)  # over cache pages that now hold NaN
    assert np.isfinite(model.trace(prompt(7))["logits"]).all(axis=1).tolist() == [True] * POSITION + [False] * 4


def test_a_fault_in_an_earlier_chunk_is_found_and_a_failed_feed_is_undone(planted):
    model = pyinfer.load(planted("token_embd", POISONED, np.nan), "cpu")
    sequence = model.sequence()
    sequence.feed(some_tokens(100))
    with pytest.raises(pyinfer.NumericalError) as caught:
        sequence.feed(prompt(700))
    assert (caught.value.position, len(sequence)) == (100 + POSITION, 100)
    np.testing.assert_array_equal(sequence.feed([9]), model.logits([*some_tokens(100), 9])[-1])


def overflowing_graph(node, sign):
    """Finite weights, with which the poisoned token overflows at `node`. Quantized and normalizing kernels follow,
    which are the ones that could turn an infinity into a number."""
    rng, graph = np.random.default_rng(0), Graph()

    def source(name, huge):
        table = rng.uniform(0.5, 1, (384, 64))
        table[POISONED] = huge if name.startswith(node) else 1
        return graph.embed(f"{name} input", Weight.of_floats(table))

    def matrix(name, x):
        blocks = rng.integers(1, 100, (64, 2, 34), np.uint8)
        blocks[..., :2] = np.array([1e-3], np.float16).view(np.uint8)
        return graph.linear(name, x, Weight("Q8_0", blocks.reshape(64, -1)))

    parts = [
        graph.rope("rope", source("rope", sign * 3e38), Weight.of_floats([0.25] * 32), head_dim=64),
        graph.attention(
            "attention", source("attention q", 1e30), source("attention k", sign * 1e30), source("v", 1), head_dim=64
        ),
        graph.glu("glu", source("glu gate", 1e30), source("glu up", sign * 1e30)),
        graph.add("add", source("add a", sign * 3e38), source("add b", sign * 3e38)),
        graph.scale("scale", source("scale", sign * 3e38), scale=2),
        graph.scale("cap", source("cap", sign * 3e38), scale=2, cap=30),
        graph.conv("conv", source("conv", sign * 3e38), Weight.of_floats(np.full((2, 64), 2))),
        matrix("linear", source("linear", sign * 3e38)),
        graph.norm("norm", source("norm", sign * 1e30), Weight.of_floats(np.ones(64))),
    ]
    total = parts[0]
    for part in parts[1:]:
        total = graph.add(f"sum to {part.name}", total, part)
    graph.scale(
        "logits", matrix("output", graph.norm("output_norm", matrix("mix", total), Weight.of_floats(np.ones(64))))
    )
    return graph


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("node", ["rope", "attention", "glu", "add", "scale", "cap", "conv", "linear", "norm"])
def test_an_overflow_at_each_kind_of_node_reaches_the_guard(each_tier, node, sign):
    runtime = Runtime(overflowing_graph(node, sign), hardware.candidates(each_tier)[0], 2, 64)
    assert np.isfinite(runtime.feed(runtime.open(), some_tokens(POSITION + 1).astype(np.int32))).all()
    with pytest.raises(pyinfer.NumericalError) as caught:
        runtime.feed(runtime.open(), prompt(POSITION + 1).astype(np.int32))
    assert (caught.value.node, caught.value.position) == (node, POSITION)


ONES, ROWS = np.ones((3, 32)), np.ones((4, 32, 32))
LEVELLING_OPS = {
    "clamped gate": lambda bad: ("glu", [bad, ONES], {"activation": "clamped_silu"}),
    "clamped up": lambda bad: ("glu", [ONES, bad], {"activation": "clamped_silu"}),
    "sigmoid": lambda bad: ("glu", [bad, ONES], {"activation": "sigmoid"}),
    "gelu": lambda bad: ("glu", [bad, ONES], {"activation": "gelu"}),
    "cap": lambda bad: ("scale", [bad], {"cap": 30}),
    "capped scores": lambda bad: ("attention", [bad, ONES, ONES], {"head_dim": 32, "cap": 30}),
    "head norm": lambda bad: ("norm", [bad], {"head_dim": 8}),
    "route": lambda bad: ("route", [bad], {"chosen": 2}),
    "mix": lambda bad: ("mix", [ONES, bad], {"chosen": 2}),
    "experts": lambda bad: ("experts", [bad, ONES[:, :4], ROWS], {"chosen": 2}),
    "delta time": lambda bad: (
        "delta",
        [np.ones((3, 64)), bad[:, -2:], ONES[:, :2], [-1, -1], [0, 0]],
        {"head_dim": 16},
    ),
    "delta rate": lambda bad: (
        "delta",
        [np.ones((3, 64)), ONES[:, :2], bad[:, -2:], [-1, -1], [0, 0]],
        {"head_dim": 16},
    ),
}


@pytest.mark.parametrize("value", BAD)
@pytest.mark.parametrize("case", LEVELLING_OPS)
def test_no_op_turns_a_bad_value_into_a_number(each_device, case, value):
    bad = ONES.copy()
    bad[2, -1] = value
    op, arrays, attributes = LEVELLING_OPS[case](bad)
    assert np.isfinite(pyinfer.run_op(op, *arrays, device=each_device, **attributes)).all(axis=1).tolist() == [
        True,
        True,
        False,
    ]


def test_a_bad_expert_is_named_at_its_first_use(each_backend, forged, tmp_path):
    path, name = forged(like="mixtral-8x7b", quant="F32"), "blk.0.ffn_up_exps"
    tokens = some_tokens(40)
    routes = pyinfer.load(path, "reference").trace(tokens, "blk.0.ffn_route")["blk.0.ffn_route"][:, :2]
    first_uses = [np.flatnonzero((routes == expert).any(axis=1))[0] for expert in range(4)]
    weights = floats_of(path, f"{name}.weight")
    weights[np.argmax(first_uses), 0, 0] = np.inf
    model = pyinfer.load(rewrite(path, tmp_path / "planted.gguf", tensors={f"{name}.weight": weights}), each_backend)
    assert np.isfinite(model.logits(tokens[: max(first_uses)])).all()
    with pytest.raises(pyinfer.NumericalError) as caught:
        model.logits(tokens)
    assert (caught.value.node, caught.value.position) == (name, max(first_uses))


@pytest.mark.parametrize("value", BAD)
def test_batched_kernels_pass_a_bad_value_on_to_its_own_row_alone(each_tier, value):
    x = np.ones((64, 64), np.float32)
    x[40, 3] = value
    linear = pyinfer.run_op("linear", x, np.ones((64, 64)), device=each_tier)
    assert np.flatnonzero(~np.isfinite(linear).all(axis=1)).tolist() == [40]
    for arrays in [(np.ones_like(x), x, np.ones_like(x)), (np.ones_like(x), np.ones_like(x), x)]:
        attended = pyinfer.run_op("attention", *arrays, head_dim=64, device=each_tier)
        assert np.flatnonzero(~np.isfinite(attended).all(axis=1)).tolist() == list(range(40, 64))


@pytest.mark.parametrize("value", BAD)
def test_one_bad_logit_among_many_stops_sampling(each_backend, forged, tmp_path, value):
    path, faults = forged(layers=1, quant="F32", vocabulary=20011), np.zeros((20011, 256))
    faults[-1, 0] = value
    weights = floats_of(path, "output.weight") + faults
    with (
        pyinfer.load(rewrite(path, tmp_path / "bad.gguf", tensors={"output.weight": weights}), each_backend) as model,
        pytest.raises(pyinfer.NumericalError, match="output"),
    ):
        model.generate([7], 1)
