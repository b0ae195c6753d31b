"""A file can't make pyinfer work for ever, or fill the memory."""

import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import TEMPLATE, in_forked_child, rewrite

import pyinfer
from pyinfer.gguf_file import GGUFFile
from pyinfer.text import rendering

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (struct.pack("<IQ", 8, 129 << 20), "limit of 128 MiB"),
        (struct.pack("<IIQ", 9, 4, 33 << 20), "limit of 128 MiB"),
        (struct.pack("<IIQ", 9, 8, (1 << 22) + 1), "limit of 4194304 strings"),
        (struct.pack("<IIQ", 9, 9, 1), "unsupported value type 9"),
    ],
    ids=["string", "numbers", "strings", "nested"],
)
def test_metadata(tmp_path, value, cause):
    with (tmp_path / "large.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)
        file.truncate(200 << 20)
    with pytest.raises(pyinfer.ModelError, match=cause):
        pyinfer.load(tmp_path / "large.gguf", "cpu")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (lambda tokens: {"tokenizer.ggml.tokens": [*tokens[:-1], "x" * 4097]}, "limit of 4096 characters"),
        (lambda tokens: {"tokenizer.ggml.eos_token_id": len(tokens)}, "outside the vocabulary"),
    ],
)
def test_tokens(forged, tmp_path, metadata, cause):
    tokens = GGUFFile.open(forged()).metadata["tokenizer.ggml.tokens"]
    with pytest.raises(pyinfer.ModelError, match=cause):
        pyinfer.Tokenizer.load(rewrite(forged(), tmp_path / "long.gguf", metadata(tokens)))


@pytest.mark.parametrize("read", [pyinfer.Trace.load, pyinfer.Replay.load])
def test_the_header_of_a_saved_file(tmp_path, read):
    with (tmp_path / "saved").open("wb") as file:
        file.write(struct.pack("<Q", 17 << 20) + b'{"')
        file.truncate(18 << 20)
    with pytest.raises(pyinfer.InputError, match="limit of 16 MiB"):
        read(tmp_path / "saved")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (ENDLESS, "limit of time"),
        ("{{ 9 ** (9 ** 9) > 1 }}", "limit of time"),
        ("{{ 'a' | center(1000000000) | length }}", "limit of memory"),
        ("{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "of memory"),
        ("{{ 'a' * 2000000 }}", "text passes the limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "RecursionError"),
        ("a" * 300_000, "limit of 262144 characters"),
    ],
    ids=range(8),
)
def test_templates(with_template, source, cause):
    with pytest.raises(pyinfer.ModelError, match=cause):
        with_template(source).chat_tokens("hi")
    assert len(with_template(TEMPLATE).chat_tokens("hi")) > 2


def test_a_long_conversation_is_within_the_limits(with_template):
    model, turn = with_template(TEMPLATE), {"role": "user", "content": "w1 " * 100}
    assert model.tokenizer.decode(model.chat_tokens([turn] * 5000)).count("user: ") == 5000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_rendering_survives_threads_forks_and_ctrl_c(with_template):
    model, texts = with_template(TEMPLATE), [f"w{number}" for number in range(40)]
    expected = [model.chat_tokens(text).tolist() for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert [ids.tolist() for ids in pool.map(model.chat_tokens, texts)] == expected
    np.testing.assert_array_equal(in_forked_child(lambda: model.chat_tokens("w1")), expected[1])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        rendering.render(ENDLESS, {"padding": "a" * 10**6})
    assert model.chat_tokens("w2").tolist() == expected[2]


def test_sizes_whose_product_passes_32_bits():
    graph = pyinfer.Graph()
    graph.slice("part", graph.input("x", [[1.0]]), first=0, width=2**31)
    with pytest.raises(pyinfer.Error, match="its width is too large"):
        pyinfer.run_graph(graph, device="cpu")
