"""Traces, statistics, patches and their pictures."""

import numpy as np
import pytest
from helpers import floats_of, rewrite, row_errors, some_tokens
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pyinfer
from pyinfer import runtime


def test_a_trace_of_a_long_prompt_ends_in_the_logits_that_feeding_gives(forged):
    model, tokens = pyinfer.load(forged(), "cpu"), some_tokens(600)
    trace = model.trace(tokens, ["blk.1.ffn_*", "logits"])
    assert trace["blk.1.ffn_gate"].shape == (600, 256)
    np.testing.assert_array_equal(trace["logits"][-1], model.sequence().feed(tokens))


def test_a_sequence_can_be_traced_at_any_step(each_device, forged):
    model = pyinfer.load(forged(), each_device)
    traced, plain = model.sequence(), model.sequence()
    for sequence in (traced, plain):
        sequence.feed(some_tokens(7))
    trace = traced.trace([9])
    assert trace.positions.tolist() == [7]
    np.testing.assert_array_equal(trace["logits"][0], plain.feed([9]))
    np.testing.assert_array_equal(traced.feed([4]), plain.feed([4]))


def test_a_running_generation_can_be_watched(each_device, forged):
    model, prompt = pyinfer.load(forged(), each_device), some_tokens(7)
    with model.watch(["blk.*.out", "blk.1.attn", "logits"]) as steps:
        output = model.generate(prompt, 3, temperature=0, ignore_eos=True)
    assert [step.positions.tolist() for step in steps] == [[6], [7], [8]]
    assert [step["logits"].argmax() for step in steps] == output.tokens.tolist()
    np.testing.assert_array_equal(model.generate(prompt, 3, temperature=0, ignore_eos=True).tokens, output.tokens)
    whole = model.trace(prompt)
    for name, value in steps[0].items():
        assert row_errors(value, whole[name][-1]) < 0.03, name


def test_attention_probabilities_give_the_attention(forged):
    model = pyinfer.load(forged(like="gemma-2-9b"), "cpu")
    trace = model.trace(some_tokens(20), "blk.0.attn*", attention=True)
    probabilities, values = trace["blk.0.attn_probs"], trace["blk.0.attn_v"].reshape(20, 2, 64).repeat(2, axis=1)
    assert (
        row_errors(np.einsum("thp,phd->thd", probabilities, values).reshape(20, -1), trace["blk.0.attn"]).max() < 2e-3
    )
    assert np.count_nonzero(probabilities[-1, 0]) == 16  # the window
    assert "blk.0.attn_probs" not in model.trace([1])


def test_routing(forged):
    trace = pyinfer.load(forged(like="mixtral-8x7b"), "cpu").trace(some_tokens(5))
    experts, weights = trace.routing("blk.1.ffn_route")
    np.testing.assert_array_equal(experts, np.argsort(-trace["blk.1.ffn_gate_inp"])[:, :2])
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-6)


def test_weights_are_arrays(model):
    np.testing.assert_array_equal(model.weights["blk.0.attn_q.weight"], floats_of(model.path, "blk.0.attn_q.weight"))
    assert model.weights.get("nothing") is None
    with pytest.raises(pyinfer.InputError, match=r"nearest are blk\.0\.attn_q\.weight"):
        model.weights["blk.0.attn_q"]


def test_a_trace_that_would_not_fit_is_refused_and_statistics_serve(model, monkeypatch):
    tokens = some_tokens(600)
    trace = model.trace(tokens)
    monkeypatch.setattr(runtime, "SMALL_BYTES", 1 << 20)
    monkeypatch.setattr(runtime, "free_memory", lambda: 8 << 20)
    with pytest.raises(pyinfer.InputError, match=r"need 0\.0\d+ GB.*statistics"):
        model.trace(tokens)
    statistics = model.statistics(tokens)
    assert list(statistics["name"]) == list(trace)
    for row in statistics:
        value = trace[row["name"]]
        assert (row["min"], row["max"], row["position"]) == (
            value.min(),
            value.max(),
            np.abs(value).max(axis=1).argmax(),
        )
        assert row["rms"] == pytest.approx(np.sqrt(np.mean(value**2.0)), 1e-4)


def test_a_saved_trace_comes_back_whole(model, tmp_path):
    with model.patch({"blk.1.attn": np.nan}):
        trace = model.trace(some_tokens(5), attention=True)
    trace.save(tmp_path / "saved")
    loaded = pyinfer.Trace.load(tmp_path / "saved")
    assert (list(loaded), loaded.origin, loaded.tokens.tolist()) == (list(trace), trace.origin, trace.tokens.tolist())
    for name, value in trace.items():
        np.testing.assert_array_equal(loaded[name], value)
    assert loaded.statistics()["not_finite"][-1] == 5 * 384


def test_a_file_that_is_no_trace_is_refused(model, tmp_path):
    path = tmp_path / "saved"
    model.trace([1, 2], "logits").save(path)
    whole, arrays, metadata = path.read_bytes(), load_file(path), safe_open(path, "numpy").metadata()
    changes = [
        (lambda: path.write_bytes(whole[:-9]), "can't read"),
        (lambda: save_file(arrays, path), "another kind"),
        (lambda: save_file(arrays, path, metadata | {"version": "2"}), "version '2'"),
        (lambda: save_file(arrays | {"tokens": np.ones(3, np.int32)}, path, metadata), "don't fit"),
        (lambda: save_file(arrays, path, metadata | {"facts": "{}"}), "is missing"),
    ]
    for change, cause in changes:
        change()
        with pytest.raises(pyinfer.InputError, match=cause):
            pyinfer.Trace.load(path)


@pytest.mark.parametrize("name", ["blk.0.ffn_norm", "blk.0.attn_k_rope", "blk.1.ffn_up"])
def test_patching_in_the_healthy_value_cures_a_model(each_device, forged, tmp_path, name):
    role = name.removesuffix("_rope") + ".weight"
    sick = pyinfer.load(
        rewrite(forged(), tmp_path / "sick.gguf", tensors={role: -floats_of(forged(), role)}), each_device
    )
    tokens = some_tokens(7)
    healthy = pyinfer.load(forged(), "reference").trace(tokens)
    with sick.patch({name: healthy[name]}):
        assert row_errors(sick.logits(tokens), healthy["logits"]).max() < 0.03
        assert row_errors(sick.sequence().feed(tokens), healthy["logits"][-1]) < 0.03
    assert row_errors(sick.logits(tokens), healthy["logits"]).max() > 0.3


@pytest.mark.parametrize("like", ["gpt-oss-20b", "qwen3.5-4b", "gemma-4-e4b"])
def test_nodes_can_run_on_another_device(forged, like):
    model, exact = (pyinfer.load(forged(like=like), device) for device in ("cpu", "reference"))
    prompts, options = [some_tokens(5), some_tokens(20)], {"temperature": 0, "logprobs": True, "ignore_eos": True}
    with model.patch({"*": "reference"}):
        outputs = model.generate_many(prompts, 4, **options)
    for output, expected in zip(outputs, exact.generate_many(prompts, 4, **options), strict=True):
        np.testing.assert_allclose(output.logprobs, expected.logprobs, atol=1e-4)


def test_bad_patches_are_refused_and_leave_nothing_behind(forged):
    model = pyinfer.load(forged(like="mixtral-8x7b"), "cpu")
    before = model.logits([1, 2])
    patches = [
        ({"blk.0.atn": 0}, "nearest are blk.0.attn"),
        ({"blk.0.attn": np.zeros(7)}, "shape"),
        ({"blk.0.attn": np.zeros((1, 256))}, "position 1"),
        ({"blk.0.ffn_route": 4}, "numbers of experts"),
        ({"blk.0.attn": "gpu"}, "no device"),
        ({"blk.0.attn": np.inf}, r"first appears in blk\.0\.attn "),
    ]
    for patch, cause in patches:
        with pytest.raises(pyinfer.Error, match=cause), model.patch(patch):
            model.logits([1, 2])
    np.testing.assert_array_equal(model.logits([1, 2]), before)


def test_everything_shows_as_a_table_and_names_stay_text(model):
    graph = pyinfer.Graph()
    graph.scale("<b>\x1b[2J", graph.input("x", [[1.0]]))
    hostile = pyinfer.run_graph(graph)
    assert "<b>" not in hostile._repr_html_()
    assert "\x1b" not in str(hostile)
    report, profile = pyinfer.compare(model, "reference", [1, 2]), model.profile(lambda: model.logits([1]))
    for shown, word in [(model.graph, "blk.1.attn_v"), (model.placement, "cpu"), (report, "OK"), (profile, "ffn_gate")]:
        assert word in str(shown)
        assert word in shown._repr_html_()


def test_plots_show_the_values(model):
    pytest.importorskip("matplotlib")
    with model.patch({"blk.1.attn_v": lambda value, positions: value * (np.arange(128) != 70)}):
        report = pyinfer.compare(model, "reference", some_tokens(6))
    assert report.plot_node().axes[0].images[0].get_array().max(axis=0).argmax() == 70
    assert report.plot().axes[1].collections[0].get_offsets().tolist() == [[1, 4]]
    trace = model.trace(some_tokens(6), attention=True)
    assert trace.statistics().plot().axes[0].lines[-1].get_ydata() == [65504, 65504]
    np.testing.assert_array_equal(
        trace.plot_attention("blk.0.attn").axes[1].images[0].get_array(), trace["blk.0.attn_probs"][:, 1]
    )
    assert len(model.profile(lambda: model.logits([1])).plot().axes[0].patches) == 7
