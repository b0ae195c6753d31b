"""`compare` names the guilty op, and raises no false alarm."""

import json

import numpy as np
import pytest
from faults import DATA_FAULTS, KERNEL_FAULTS, LATE, five_percent, only_batched, only_late, plant, swapped_nibbles
from helpers import ARCHITECTURE_SHAPES, REAL_MODEL, floats_of, rewrite, some_tokens

import pyinfer
from pyinfer.debug.doctor import TEXT
from pyinfer.making.convert import requantize
from pyinfer.making.forge import OUTLIERS

FAULTS = KERNEL_FAULTS + DATA_FAULTS
SHAPES = ["llama-3.1-8b", "gpt-oss-20b", "gemma-2-9b", "qwen3.5-4b"]


@pytest.mark.parametrize("seed", range(28))
@pytest.mark.on_gpu("thorough")
def test_a_planted_fault_is_named(each_backend, forged, monkeypatch, seed):
    fault, path = FAULTS[seed % len(FAULTS)], forged(like=SHAPES[seed // len(FAULTS)])
    kernels = pyinfer.load(path, "reference")._runtime.kernels[1:]
    if fault in DATA_FAULTS:
        nodes = [node for kernel in kernels for node in kernel.members if node.weight and node.weight.type != "F32"]
    else:
        nodes = [node for kernel in kernels for node in kernel.outputs if node.width >= 64]
    name = nodes[np.random.default_rng([seed, len(each_backend)]).integers(len(nodes))].name
    plant(monkeypatch, each_backend, name, fault)
    with pyinfer.load(path, each_backend) as model:
        report = pyinfer.compare(model, "reference", some_tokens(40, seed))
    assert (report.ok, report.first_bad) == (False, name), f"{fault.__name__}\n{report}"
    assert report.bad == [name] or fault not in KERNEL_FAULTS  # its victims stand apart
    assert name in report.kernel
    assert name in str(report)


@pytest.mark.parametrize("like", ["llama-3.1-8b", *ARCHITECTURE_SHAPES])
@pytest.mark.on_gpu("thorough")
def test_a_healthy_model_raises_no_alarm(each_backend, forged, like):
    with pyinfer.load(forged(like=like), each_backend) as model:
        report = pyinfer.testing.assert_matches(model, "reference", some_tokens(70))
    assert report.first_bad is None
    assert list(report.nodes["name"]) == list(model.graph["name"])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.on_gpu("thorough")
def test_healthy_experts_and_outliers_raise_no_alarm(each_backend, forged, seed):
    path = forged(like="mixtral-8x7b") if seed < 6 else forged(gains=list(OUTLIERS.values())[seed - 6])
    with pyinfer.load(path, each_backend) as model:
        pyinfer.testing.assert_matches(model, "cpu" if seed % 2 else "reference", some_tokens(70, seed))


@pytest.mark.parametrize("other", ["reference", "vulkan"])
@pytest.mark.on_gpu("thorough")
def test_the_real_model_raises_no_alarm(real_model, vulkan, other):
    report = pyinfer.testing.assert_matches(real_model, other, "The quick brown fox")
    assert report.top1_agreement == 1
    assert report.kl_divergence < 1e-4


@pytest.mark.thorough
def test_either_side_may_be_the_faulty_one(vulkan, forged, monkeypatch):
    plant(monkeypatch, "vulkan", "blk.1.attn", only_late)
    report = pyinfer.compare(pyinfer.load(forged(), "cpu"), vulkan, some_tokens(40))
    (row,) = report.nodes[report.nodes["name"] == "blk.1.attn"]
    assert (report.bad, row["position"]) == (["blk.1.attn"], LATE)
    assert report.kernel == ["blk.1.attn_q_rope", "blk.1.attn_k_rope", "blk.1.attn"]
    assert report.nodes["accumulated"][-1] > 1e-3 > report.nodes["isolated"][-1]


def test_every_bad_node_is_listed(forged, monkeypatch):
    with pyinfer.load(forged(), "cpu") as model, model.patch({"blk.*.attn_v": lambda value, positions: value * 1.1}):
        assert pyinfer.compare(model, "reference", some_tokens(9)).bad == ["blk.0.attn_v", "blk.1.attn_v"]


def test_a_flipped_near_tie_is_reported_as_that(forged):
    report = pyinfer.compare(pyinfer.load(forged(like="mixtral-8x7b"), "cpu"), "reference", some_tokens(200))
    assert report.ok
    assert 0 < report.flips[0].margin < 0.05
    assert "near ties" in report.summary()


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M", "IQ4_XS", "MXFP4"])
def test_a_healthy_quantized_file_is_ok_and_a_damaged_one_is_not(forged, tmp_path, quant):
    requantize(forged(quant="F16"), tmp_path / "small.gguf", quant)
    model, tokens = pyinfer.load(forged(quant="F16"), "cpu"), some_tokens(30)
    report = pyinfer.testing.assert_matches(model, tmp_path / "small.gguf", tokens)
    costs = dict(zip(report.nodes["name"], report.nodes["isolated"], strict=True))
    assert costs["blk.1.ffn_up"] > 0.004 > costs["blk.1.ffn_norm"]
    assert report.kl_divergence > 0
    name = "blk.1.ffn_up.weight"
    damaged = rewrite(forged(quant="F16"), tmp_path / "bad.gguf", tensors={name: floats_of(model.path, name)[::-1]})
    with pytest.raises(AssertionError, match=r"The first is blk\.1\.ffn_up"):
        pyinfer.testing.assert_matches(pyinfer.load(tmp_path / "small.gguf", "cpu"), damaged, tokens)


def test_quantizing_the_real_model_raises_no_alarm(real_model, tmp_path):
    requantize(real_model.path, tmp_path / "small.gguf", "Q4_K_M")
    report = pyinfer.testing.assert_matches(real_model, tmp_path / "small.gguf", TEXT)
    assert 1e-3 < report.kl_divergence < 0.5


def test_a_wrong_setting_is_named(forged, model, tmp_path):
    wrong = rewrite(forged(), tmp_path / "wrong.gguf", {"llama.rope.freq_base": 4e5})
    assert pyinfer.compare(model, str(wrong), some_tokens(20)).first_bad == "blk.0.attn_q_rope"


def test_nan_in_the_file_is_bad_on_both_sides(forged, tmp_path):
    weights = floats_of(forged(), "blk.1.attn_k.weight")
    weights[3, 3] = np.nan
    model = pyinfer.load(rewrite(forged(), tmp_path / "nan.gguf", tensors={"blk.1.attn_k.weight": weights}), "cpu")
    report = pyinfer.compare(model, "reference", some_tokens(9))
    assert report.bad == ["blk.1.attn_k"]
    assert json.loads(json.dumps(report.as_json(), allow_nan=False))["first_bad"] == "blk.1.attn_k"


@pytest.mark.parametrize(("names", "named"), [("*", "blk.1.attn_v"), ("blk.*.out", "blk.1.out")])
def test_a_saved_trace_stands_for_another_machine(model, tmp_path, names, named):
    tokens, path = some_tokens(20), tmp_path / "theirs"
    pyinfer.load(model.path, "reference").trace(tokens, names).save(path)
    assert pyinfer.compare(model, path, tokens).ok
    with model.patch({"blk.1.attn_v": lambda value, positions: -4 * value}):
        model.trace(tokens, names).save(path)
    assert pyinfer.compare(model, path).first_bad == named


def test_the_real_model_against_transformers(oracle, real_model):
    theirs = oracle("transformers").AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype="float32")
    report = pyinfer.testing.assert_matches(real_model, theirs, "The quick brown fox")
    assert {"token_embd", "blk.7.attn_norm", "blk.7.attn_q", "blk.7.ffn_act", "blk.7.out"} < set(report.nodes["name"])
    theirs.model.layers[7].self_attn.k_proj.weight.data[5] *= 1.5
    assert pyinfer.compare(real_model, theirs, "The quick brown fox").bad == ["blk.7.attn_k"]


def test_what_cannot_be_compared_says_why(model, forged):
    sequence = model.sequence()
    sequence.feed([1])
    others = [
        (forged(like="qwen3-0.6b"), r"attn_q_rope .* the other has blk\.0\.attn_q_norm"),
        (pyinfer.load(forged(ffn=512), "cpu"), "256 wide.* 512 wide"),
        (model.trace([1, 3]), "other tokens"),
        (sequence.trace([1, 2]), "from its start"),
        (pyinfer.load(forged(ffn=512), "cpu").trace([1, 2]), "another model"),
        (42, "must be a device's name"),
    ]
    for other, cause in others:
        with pytest.raises(pyinfer.InputError, match=cause):
            pyinfer.compare(model, other, [1, 2])


@pytest.mark.parametrize(
    ("name", "fault", "tokens_left"),
    [("blk.1.ffn_act", only_batched, 2), ("blk.0.attn", only_late, LATE + 1), ("blk.1.attn_k", swapped_nibbles, 1)],
)
def test_a_replay_is_small_and_runs_without_the_model(forged, monkeypatch, tmp_path, name, fault, tokens_left):
    with monkeypatch.context() as faulty:
        plant(faulty, "cpu", name, fault)
        report = pyinfer.compare(pyinfer.load(forged(), "cpu"), "reference", some_tokens(60))
        report.replay().save(tmp_path / "bug")
        replay = pyinfer.Replay.load(tmp_path / "bug")
        assert replay.run("cpu").first_bad == name
    assert replay.run("cpu").ok
    assert len(replay.tokens) == tokens_left
    assert "threads" in replay.origin.description
    assert (tmp_path / "bug").stat().st_size < 8000


def test_a_replay_of_experts(forged, monkeypatch, vulkan):
    plant(monkeypatch, "cpu", "blk.1.ffn_down_exps", five_percent)
    replay = pyinfer.compare(pyinfer.load(forged(like="gpt-oss-20b"), "cpu"), "reference", some_tokens(9)).replay()
    assert (replay.run("cpu").first_bad, replay.run(vulkan).first_bad) == ("blk.1.ffn_down_exps", None)


def test_different_weights_make_no_replay(model, forged):
    with pytest.raises(pyinfer.InputError, match="differ in its weights"):
        pyinfer.compare(model, forged(gains={"attn_v": 2.0}), [1, 2]).replay()
