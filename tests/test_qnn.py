"""The QNN back end, on whatever Qualcomm's library runs on: on x86, that is its simulator."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import REAL_MODEL, feed_in_chunks, floats_of, median_error, rewrite, some_tokens

import pyinfer
from pyinfer import _engine
from pyinfer.making.forge import OUTLIERS
from pyinfer.qnn import driver, library, ranges
from pyinfer.testing.conformance import op_cases
from pyinfer.trust import trusted

LIMIT = 0.01
TOKENS = some_tokens(40)


def worst_error(model, tokens=TOKENS):
    """Of prefill and of decode."""
    exact = pyinfer.load(model.path, "reference").logits(tokens)
    sequence = model.sequence()
    prefill = sequence.logits(tokens[:-3])
    decode = [sequence.feed([token]) for token in tokens[-3:]]
    return max(median_error(prefill, exact[:-3]), median_error(decode, exact[-3:]))


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that compiles or runs a graph."""
    seen = {"qnn_finalize": [], "qnn_execute": []}
    for name, arguments in seen.items():
        real = getattr(_engine, name)
        monkeypatch.setattr(_engine, name, lambda *given, real=real, kept=arguments: kept.append(given) or real(*given))
    return seen


@pytest.mark.parametrize("case", op_cases(), ids=lambda case: case.name)
@pytest.mark.slow
def test_conformance(qnn, case):
    if case.unoffered_on(qnn):
        assert case.fault_on(qnn)
    else:
        assert not (fault := case.fault_on(qnn)), fault


@pytest.mark.parametrize(
    ("like", "quant"),
    [
        pytest.param(like, quant, marks=[pytest.mark.thorough] * ((row + column) % 2))  # CI runs every other pair
        for row, like in enumerate(["llama-3.1-8b", "qwen2-1.5b", "qwen3-0.6b", "gemma-2-9b"])
        for column, quant in enumerate(["F16", "Q8_0", "Q4_0", "Q4_K_M"])
    ],
)
def test_models_run_wholly_on_qnn(qnn, forged, like, quant):
    with pyinfer.load(forged(like=like, quant=quant), qnn) as model:
        assert model.placement.offloaded == 1
        assert worst_error(model) < LIMIT


@pytest.mark.parametrize("like", ["phi-3-mini", "gemma-3-1b", "gemma-4-e4b", "talkie-13b"])
@pytest.mark.slow
def test_the_other_dense_architectures(qnn, forged, like):
    assert worst_error(pyinfer.load(forged(like=like, quant="BF16"), qnn)) < LIMIT


@pytest.mark.parametrize("quant", ["F16", "Q8_0"])
@pytest.mark.parametrize("outliers", OUTLIERS)
def test_outliers(qnn, forged, outliers, quant):
    assert worst_error(pyinfer.load(forged(gains=OUTLIERS[outliers], quant=quant), qnn)) < LIMIT


def test_without_its_scales_an_outlier_is_no_silent_garbage(qnn, forged, monkeypatch, tmp_path):
    monkeypatch.setenv("PYINFER_CACHE", str(tmp_path))
    monkeypatch.setattr(ranges, "power_of_two", lambda least: 1.0)
    with pytest.raises(pyinfer.NumericalError):
        pyinfer.load(forged(gains=OUTLIERS["ffn"], quant="F16"), qnn).logits(TOKENS)


@pytest.mark.slow
def test_long_sequences_batches_and_split_graphs(qnn, forged, monkeypatch, calls):
    monkeypatch.setattr(driver, "PIECE_BYTES", 1)
    monkeypatch.setattr(ranges, "BAND_ROWS", 100)
    monkeypatch.setattr(driver, "FIRST_CAPACITY", 32)
    path, tokens = forged(like="gemma-4-e4b", quant="F16"), some_tokens(170)
    model, judge = pyinfer.load(path, qnn), pyinfer.load(path, "reference")
    logits, rows = feed_in_chunks(model, tokens, [20, 1, 140, 1, 8])
    assert median_error(logits, judge.logits(tokens)[rows]) < LIMIT
    assert len(calls["qnn_finalize"]) > 4 * 4  # each layer by itself, for two heights and two capacities
    prompts = [tokens[:5], tokens[9:11]]
    alone = [model.generate(prompt, 3, temperature=0).tokens.tolist() for prompt in prompts]
    assert [out.tokens.tolist() for out in model.generate_many(prompts, 3, temperature=0)] == alone


def test_a_step_is_one_call_for_each_graph_and_a_second_load_compiles_nothing(qnn, forged, calls):
    path = forged(quant="F16", ffn=320)
    first = pyinfer.load(path, qnn).generate(TOKENS, 3, temperature=0)
    assert len(calls["qnn_finalize"]) == 3  # the layers for a chunk and for a token, and the output
    model = pyinfer.load(path, qnn)
    assert model.generate(TOKENS, 3, temperature=0).text == first.text
    sequence = model.sequence()
    sequence.feed(TOKENS)
    calls["qnn_execute"].clear()
    sequence.feed([7])
    assert len(calls["qnn_finalize"]) == 3
    assert len({graph for _, graph, *_ in calls["qnn_execute"]}) == len(calls["qnn_execute"]) == 2
    tensors = [tensor for _, _, passed, _ in calls["qnn_execute"] for tensor in passed]
    assert {tensor.role for tensor in tensors} == {library.INPUT, library.OUTPUT}
    assert {tensor.shape for tensor in tensors if tensor.data.size > 1024} == {(2, 512, 64)}  # only the cache is large
    assert max(tensor.data.size for tensor in tensors if tensor.role == library.OUTPUT) == model.vocabulary


def test_what_cannot_be_lowered_runs_on_the_cpu_with_one_message(qnn, forged):
    with pytest.warns(UserWarning, match="no op for experts, mix, route") as said:
        model = pyinfer.load(forged(like="mixtral-8x7b", quant="F16"), qnn)
    assert len(said) == 1
    assert [group.device for group in model.placement.groups] == ["qnn", "cpu"]
    assert worst_error(model) < LIMIT
    with pytest.raises(pyinfer.DeviceError, match="nothing would run on QNN"):
        pyinfer.run_op("conv", np.ones((2, 8)), np.ones((2, 8)), device=qnn)


def test_traces_patches_and_compare(qnn, forged):
    model, tokens = pyinfer.load(forged(quant="F16", layers=1), qnn), TOKENS[:9]
    np.testing.assert_array_equal(model.trace(tokens)["logits"], model.logits(tokens))
    pyinfer.testing.assert_matches(model, "reference", tokens)
    pyinfer.testing.assert_matches(pyinfer.load(model.path, "cpu"), qnn, tokens)
    with model.patch({"blk.0.attn_v": lambda value, positions: value * 1.05}):
        assert pyinfer.compare(model, "reference", tokens).bad == ["blk.0.attn_v"]
    with model.patch({"blk.0.ffn_up": lambda value, positions: value * 0}):
        np.testing.assert_allclose(model.sequence().feed(tokens), model.logits(tokens)[-1], atol=0.02)
    spoiled = {"blk.0.attn_k": lambda value, positions: np.where(positions[:, None] == 4, np.nan, value)}
    with model.patch(spoiled), pytest.raises(pyinfer.NumericalError, match=r"blk\.0\.attn_k .* position 4"):
        model.logits(tokens)
    with model.patch({"blk.0.attn_k": 1e9}), pytest.raises(pyinfer.DeviceError, match="too large"):
        model.logits(tokens)


def test_a_bad_weight_is_named_at_load(qnn, forged, tmp_path):
    weights = floats_of(forged(), "blk.1.attn_k.weight")
    weights[3, 3] = np.inf
    with pytest.raises(pyinfer.ModelError, match=r"blk\.1\.attn_k"):
        pyinfer.load(rewrite(forged(), tmp_path / "bad.gguf", tensors={"blk.1.attn_k.weight": weights}), qnn)


def test_wrong_block_weights_give_way_to_converted_ones(qnn, forged, monkeypatch, tmp_path):
    def swapped(type, blocks, real=_engine.unpack):
        codes, scales, bits = real(type, blocks)
        return codes[:, ::-1].copy(), scales, bits

    monkeypatch.setenv("PYINFER_CACHE", str(tmp_path))
    monkeypatch.setattr(pyinfer.trust, "trusted", trusted)
    monkeypatch.setattr(_engine, "unpack", swapped)
    with pytest.warns(UserWarning, match="block-quantized MatMul") as said:
        model = pyinfer.load(forged(layers=1, quant="Q4_0"), qnn)
    assert (len(said), worst_error(model) < LIMIT) == (1, True)


@pytest.mark.slow
def test_a_run_prints_only_its_answer_and_a_refusal_one_line(qnn, forged, command, tmp_path):
    path = forged(layers=1, quant="F16")
    answer, said = command("run", path, "w1", "--device", qnn, "--max-tokens", 2, "--json")
    assert (answer[0], answer[-2], said) == ("{", "}", "")
    checked, _ = command("doctor", path, "--device", qnn, "--speed")
    assert ("tokens/s" in checked, "Verdict: healthy" in checked) == (True, True)
    (tmp_path / library.FILES["qnn"]).write_bytes(b"")
    _, said = command("run", path, "w1", "--device", qnn, status=1, PYINFER_QNN_LIBRARIES=str(tmp_path))
    assert said.count("\n") == 1
    assert "does not load as a QNN library" in said


def test_a_missing_library_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(library, "_folders", list)
    monkeypatch.setattr(library, "open_library", library.open_library.__wrapped__)
    (device,) = [device for device in pyinfer.devices() if device.name == "qnn"]
    assert (device.available, '"qnn" extra' in device.reason) == (False, True)


SLOW_TO_COMPILE = """
import signal, time, pyinfer
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
def finalize(*arguments):
    print(flush=True)
    time.sleep(60)
pyinfer._engine.qnn_finalize = finalize
pyinfer.run_op("add", [[1.0]], [[2.0]], device="qnn")
"""


def test_ctrl_c_abandons_compiling(qnn):
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_TO_COMPILE], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        time.sleep(0.2)
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=30)[1]


@pytest.mark.thorough
def test_the_real_model_says_the_same_as_on_the_cpu(qnn, real_model):
    question = "What is the capital of France?"
    with pyinfer.load(REAL_MODEL, qnn) as model:
        assert model.chat(question, 6, temperature=0).text == real_model.chat(question, 6, temperature=0).text
