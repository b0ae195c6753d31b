"""Full contexts, long chats and outliers at every batch size: where other engines turned to noise."""

import numpy as np
import pytest
from helpers import ARCHITECTURE_SHAPES, TEMPLATE, feed_in_chunks, median_error, rewrite, row_errors, some_tokens

import pyinfer
from pyinfer.making.forge import OUTLIERS

LIMIT = 0.03


def windows_of(history, first, context, keep):
    """The tokens in view as the context was about to shift each time, and how many of them were then new."""
    view, fresh = list(history[:first]), 1
    for token in history[first:-1]:
        view.append(token)
        fresh += 1
        if len(view) > context:
            yield view[:-1], fresh - 1
            view, fresh = view[:keep] + view[-((context - keep) // 2) :], 1
    yield view, fresh


@pytest.mark.parametrize(("count", "context"), [(150, 48), pytest.param(2000, 512, marks=pytest.mark.thorough)])
def test_generation_goes_on_past_a_full_context(each_backend, forged, count, context):
    path, prompt = forged(like="gemma-2-9b"), some_tokens(20)
    with pyinfer.load(path, each_backend, context=context) as model:
        assert model.generate(prompt, count, ignore_eos=True).stop_reason == "context"
        with model.watch("logits") as steps:
            out = model.generate(prompt, count, seed=0, temperature=3, ignore_eos=True, keep_first=8)
    assert (len(out.tokens), out.stop_reason) == (count, "length")
    judge, logits = pyinfer.load(path, "reference"), np.vstack([step["logits"] for step in steps])
    views = windows_of([*prompt, *out.tokens], len(prompt), context, 8)
    exact = np.vstack([judge.logits(view)[-fresh:] for view, fresh in views])
    assert row_errors(logits, exact).max() < LIMIT


def test_keep_first_must_leave_room(forged):
    with pytest.raises(pyinfer.InputError, match="below the context of 16"):
        pyinfer.load(forged(), "cpu", context=16).generate([1], keep_first=16)


def test_chat_forgets_whole_turns_and_says_so(command, forged, tmp_path):
    path = rewrite(forged(), tmp_path / "chat.gguf", {"tokenizer.chat_template": TEMPLATE})
    _, said = command("chat", path, "--context", 200, "--max-tokens", 4, "--system", "Hi", input=b"Hello\n" * 9)
    assert "the oldest turn is forgotten" in said
    assert "cut off by the context" not in said


@pytest.mark.on_gpu("slow")
def test_ten_turns_on_experts_with_a_window(each_backend, forged, tmp_path):
    path = rewrite(forged(like="gpt-oss-20b"), tmp_path / "chat.gguf", {"tokenizer.chat_template": TEMPLATE})
    messages, errors, judge = [], [], pyinfer.load(path, "reference")
    with pyinfer.load(path, each_backend) as model:
        for turn in range(10):
            messages.append({"role": "user", "content": "?" * (1 + 3 * turn)})  # a repeated token routes lopsidedly
            with model.watch("logits") as steps:
                reply = model.chat(messages, 5, seed=turn, ignore_eos=True)
            exact = judge.logits([*model.chat_tokens(messages), *reply.tokens[:-1]])[-5:]
            errors.append(row_errors(np.vstack([step["logits"] for step in steps]), exact))
            messages.append({"role": "assistant", "content": reply.text})
    assert np.median(errors) < LIMIT
    assert np.median(errors, axis=1).max() < 2 * LIMIT  # five rows give a rough median


@pytest.mark.thorough
@pytest.mark.parametrize("outliers", OUTLIERS)
def test_outliers_at_every_batch_size(each_backend, forged, outliers):
    path, tokens = forged(like="talkie-13b", gains=OUTLIERS[outliers]), some_tokens(513)
    exact = pyinfer.load(path, "reference").logits(tokens)
    with pyinfer.load(path, each_backend) as model:
        for size in [*range(1, 71), 511, 512, 513]:
            assert median_error(model.logits(tokens[:size]), exact[:size]) < 2 * LIMIT, size


@pytest.mark.parametrize(
    "like",
    [
        name if name in ("gemma-4-e4b", "talkie-13b") else pytest.param(name, marks=pytest.mark.thorough)
        for name in ARCHITECTURE_SHAPES
    ],
)
def test_a_model_is_split_at_any_layer(vulkan, forged, like):
    path, tokens = forged(like=like), some_tokens(12)
    exact, shares = pyinfer.load(path, "cpu").logits(tokens), []
    for layers in (0, 1):
        with pytest.warns(UserWarning, match=f"gpu_layers is {layers}") as said:
            model = pyinfer.load(path, vulkan, gpu_layers=layers)
        logits, rows = feed_in_chunks(model, tokens, [4, 4, 1, 1, 1, 1])
        assert median_error(logits, exact[rows]) < LIMIT
        assert (len(said), model.graph["device"][0], model.graph["device"][-1]) == (1, "cpu", model.device)
        shares.append(model.placement.offloaded)
    assert 0 < shares[0] < shares[1] < 1
    np.testing.assert_array_equal(model.trace(tokens[:4])["logits"], model.logits(tokens[:4]))
    pyinfer.testing.assert_matches(model, "reference", tokens[:3])
