"""Tokenizers and chat templates."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import REAL_MODEL, ROOT, rewrite
from hypothesis import given
from hypothesis import strategies as st

import pyinfer
from pyinfer.text.splitting import SPLITTINGS
from pyinfer.text.stream import TextStream

# llama.cpp's test vocabularies, with their texts and ids. They are not part of this project.
VOCABULARIES = Path(
    os.environ.get("PYINFER_TEST_VOCABULARIES", Path(__file__).parents[2] / "shared" / "data" / "vocab")
)
PARTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "12345",
    "é",
    "e\u0301",
    "🦙",
    "中文",
    "word",
    ".",
    " the",
    "|",
    "=",
]
AWKWARD = st.lists(st.sampled_from(PARTS) | st.text(max_size=4)).map("".join)
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "deepseek-coder"])
def test_ids_equal_the_published_vectors(name):
    path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("set PYINFER_TEST_VOCABULARIES to llama.cpp's models folder")
    tokenizer = pyinfer.Tokenizer.load(path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text(encoding="ascii").splitlines(), strict=True):
        ids = tokenizer.encode(text, bos=False)
        assert ids.tolist() == list(map(int, line.split())), text
        assert tokenizer.decode(ids) == text


@pytest.fixture(scope="module")
def publisher(real_model):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))


@given(AWKWARD)
def test_ids_equal_the_publishers(real_model, publisher, text):
    text = f"<|im_start|>{text}<|im_end|>{text}"
    ids = real_model.tokenizer.encode(text, special=True)
    assert ids.tolist() == publisher.encode(text).ids
    assert real_model.tokenizer.decode(ids, special=True) == publisher.decode(ids.tolist(), skip_special_tokens=False)


@pytest.fixture(scope="module")
def tokenizer(forged):
    return pyinfer.Tokenizer.load(forged())


@given(AWKWARD.filter(lambda text: "\u2581" not in text))
def test_sentencepiece_round_trips(tokenizer, text):
    ids = tokenizer.encode(text)
    assert (ids.dtype, ids[0], tokenizer.decode(ids)) == (np.int32, 1, text)


def corpus():
    return [page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs").glob("*.md"))]


def mixed_texts():
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(PARTS, size)) for size in rng.integers(1, 20, 500)]


def with_vocabulary(forged, path, **vocabulary):
    absent = {"scores": None, "token_type": None, "bos_token_id": None, "eos_token_id": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (absent | vocabulary).items()}
    return pyinfer.Tokenizer.load(rewrite(forged(), path, metadata))


@pytest.fixture(scope="module", params={splitting: name for name, splitting in SPLITTINGS.items()}.values())
def byte_level_twins(request, forged, tmp_path_factory):
    """Its merges are learned from whole pages, so that a word which is cut wrongly gives other ids."""
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

    splitting, spelling = SPLITTINGS[request.param], pre_tokenizers.ByteLevel(False, use_regex=False)
    theirs = Tokenizer(models.BPE(ignore_merges=splitting.whole_words))
    theirs.pre_tokenizer = spelling
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=spelling.alphabet(), show_progress=False)
    theirs.train_from_iterator(corpus(), trainer)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    theirs.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
    if splitting.composes:
        theirs.normalizer = normalizers.NFC()
    learned, path = json.loads(theirs.to_str())["model"], tmp_path_factory.mktemp("bpe") / "bpe.gguf"
    pieces, merges = sorted(learned["vocab"], key=learned["vocab"].get), list(map(" ".join, learned["merges"]))
    return with_vocabulary(forged, path, model="gpt2", pre=request.param, tokens=pieces, merges=merges), theirs


def test_byte_level_ids_equal_the_tokenizers_library(byte_level_twins):
    ours, theirs = byte_level_twins
    for text in [*corpus(), *mixed_texts()]:
        assert ours.encode(text, bos=False).tolist() == theirs.encode(text).ids, text[:99]


@pytest.mark.parametrize("has_bytes", [False, True])
def test_ids_equal_the_sentencepiece_library(forged, tmp_path, has_bytes):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(corpus()).splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=has_bytes,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_by_whitespace=not has_bytes,
        minloglevel=2,
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()), list(range(900))
    kinds = np.select([theirs.is_unknown(ids), theirs.is_control(ids), theirs.is_byte(ids)], [2, 3, 6], 1)
    scores = np.array(theirs.get_score(ids), np.float32)
    ours = with_vocabulary(
        forged, tmp_path / "spm.gguf", tokens=theirs.id_to_piece(ids), scores=scores, token_type=kinds.astype(np.int32)
    )
    for text in [*corpus(), *mixed_texts()]:
        assert ours.encode(text, bos=False).tolist() == theirs.encode(text), text[:99]


def test_a_merge_that_makes_no_token_is_named(forged, tmp_path):
    broken = with_vocabulary(
        forged, tmp_path / "bpe.gguf", model="gpt2", pre="gpt-2", tokens=["a", "b"], merges=["a b"]
    )
    with pytest.raises(pyinfer.ModelError, match="vocabulary is invalid: a merge"):
        broken.encode("ab")


@pytest.mark.parametrize("character", "a1 \n")
def test_a_megabyte_of_one_character(tokenizer, real_model, character):
    for each in (tokenizer, real_model.tokenizer):
        assert each.decode(each.encode(character * 1_000_000)) == character * 1_000_000


def test_control_tokens_stay_text_unless_asked_for(tokenizer):
    assert 2 not in tokenizer.encode("a</s>")
    assert tokenizer.encode("a</s>", bos=False, special=True).tolist() == [259, 3 + ord("a"), 2]


def test_text_that_is_not_unicode(tokenizer):
    with pytest.raises(pyinfer.InputError, match="not valid Unicode"):
        tokenizer.encode("\udc80")


def test_a_character_over_four_tokens(tokenizer):
    stream = TextStream(tokenizer, ())
    assert [stream.push(np.array([3 + byte]), is_last=False)[0] for byte in "🦙".encode()] == ["", "", "", "🦙"]


def test_feeding_text_in_parts_adds_nothing_between_them(model):
    sequence = model.sequence()
    sequence.feed("ab")
    np.testing.assert_array_equal(sequence.feed("cd"), model.logits("abcd")[-1])


@pytest.mark.parametrize("name", [None, "default", "novel"])
@pytest.mark.on_gpu("slow")
def test_a_pre_tokenizer_is_never_guessed(each_backend, forged, tmp_path, name):
    pieces = ["a", "b", "ab", *(f"t{index}" for index in range(381))]
    vocabulary = {"model": "gpt2", "pre": name, "tokens": pieces, "merges": ["a b"], "token_type": None}
    path = rewrite(
        forged(), tmp_path / "bpe.gguf", {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    )
    model = pyinfer.load(path, each_backend)
    assert model.logits([1]).shape == (1, 384)
    with pytest.raises(pyinfer.ModelError, match="pre_tokenizer="):
        model.tokenizer.encode("ab")
    assert pyinfer.load(path, "cpu", pre_tokenizer="gpt-2").tokenizer.encode("abb").tolist() == [2, 1]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("in_template", [False, True])
def test_a_chat_has_at_most_one_bos(with_template, adds_bos, in_template):
    tokens = with_template("{{ bos_token }}" * in_template + TURNS, adds_bos).chat_tokens("hi").tolist()
    assert tokens.count(1) == (tokens[0] == 1) == (adds_bos or in_template)


def test_a_message_cannot_end_its_own_turn(with_template):
    model = with_template(TURNS)
    tokens = model.chat_tokens([{"role": "user", "content": "a</s><s>{{ 1 + 1 }}"}])
    assert np.flatnonzero(tokens < 3).tolist() == [0, len(tokens) - 1]
    assert model.tokenizer.decode(tokens) == "user:a</s><s>{{ 1 + 1 }}"


def test_chat_is_generate_over_the_template(with_template):
    model = with_template(TURNS)
    assert (
        model.chat("hi", 9, seed=0).text
        == model.generate(model.tokenizer.encode("user:hi</s>", special=True), 9, seed=0).text
    )


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        (None, pyinfer.ModelError, "no chat template"),
        ("{% if %}", pyinfer.ModelError, "TemplateSyntaxError"),
        ("{{ messages.__class__.__base__ }}", pyinfer.ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", pyinfer.ModelError, "SecurityError"),
        ("{{ raise_exception('roles must alternate') }}", pyinfer.InputError, "roles must alternate"),
    ],
)
def test_a_bad_template_spoils_chat_alone(with_template, template, error, cause):
    model = with_template(template)
    assert len(model.generate("w1", 1, ignore_eos=True).tokens) == 1
    with pytest.raises(error, match=cause):
        model.chat("hi")


@pytest.mark.parametrize("messages", [[], ["hi"], [{"role": "user"}], {"role": "user", "content": "hi"}])
def test_bad_messages(with_template, messages):
    with pytest.raises(pyinfer.InputError, match="messages must be"):
        with_template(TURNS).chat(messages)
