import json
import sys

import pytest
from helpers import rewrite

import pyinfer
from pyinfer import cli

FAKE_PEER = """
import json, sys
assert sys.argv[sys.argv.index("-m") + 1].endswith(".gguf")
runs = [(8, 0, 10.0), (8, 0, 40.0), (0, 4, 5.0)]
print(json.dumps([{"n_prompt": prompt, "n_gen": generated, "avg_ts": speed} for prompt, generated, speed in runs]))
"""


@pytest.fixture
def chatty(forged, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    return pyinfer.load(rewrite(forged(), tmp_path / "chat.gguf", {"tokenizer.chat_template": template}), "cpu")


SHORT = ("--device", "cpu", "--max-tokens", 9, "--seed", 1)


def test_run_gives_what_python_gives(command, chatty):
    assert command("run", chatty.path, "hi", *SHORT)[0] == chatty.chat("hi", 9, seed=1).text + "\n"
    raw = json.loads(command("run", chatty.path, "--raw", "--json", "hé", *SHORT)[0])
    assert raw["tokens"] == chatty.generate("hé", 9, seed=1).tokens.tolist()


def test_a_prompt_file_may_have_a_bom_and_crlf(command, chatty):
    output = command("run", chatty.path, "--json", *SHORT, input="\ufeffé\r\nb".encode(), LC_ALL="C")[0]
    assert json.loads(output)["tokens"] == chatty.chat("é\nb", 9, seed=1).tokens.tolist()


def test_files_of_prompts_and_messages_as_people_save_them(command, chatty, tmp_path):
    text = "\u4e16\u754c \u05e9\u05dc\u05d5\u05dd\nb"
    messages, expected = [{"role": "user", "content": text}], chatty.chat(text, 9, seed=1).tokens.tolist()
    saved = [("--file", text + "\n \n"), ("--messages", messages), ("--messages", {"messages": messages})]
    for flag, content in saved:
        content = content if flag == "--file" else json.dumps(content, indent=1, ensure_ascii=False)
        (tmp_path / "saved").write_text(content, encoding="utf-8-sig", newline="\r\n")
        output = command("run", chatty.path, flag, "saved", "--json", *SHORT, LC_ALL="C", PYTHONUTF8="0")[0]
        assert json.loads(output)["tokens"] == expected
    piped = command(
        "chat",
        chatty.path,
        *SHORT,
        input="\ufeff\u00e9\r\n".encode(),
        PYTHONIOENCODING="latin-1:replace",
    )
    assert piped == command("chat", chatty.path, *SHORT, input="\u00e9\n".encode(), PYTHONIOENCODING="latin-1:replace")


def test_an_unforeseen_error_is_one_line_too(monkeypatch, capsys):
    monkeypatch.setattr(pyinfer.hardware, "devices", lambda: 1 / 0)
    assert cli.main(["devices"]) == 1
    assert capsys.readouterr().err.startswith("pyinfer: internal error: ZeroDivisionError")


def test_a_reply_that_the_locale_cannot_spell(command, chatty):
    text = chatty.chat("hi", 40, seed=1).text
    assert not text.isascii()
    output = command("run", chatty.path, "hi", *SHORT, "--max-tokens", 40, PYTHONIOENCODING="ascii")[0]
    assert output == text.encode("ascii", "replace").decode() + "\n"


def test_chat_keeps_the_conversation(command, chatty):
    messages = [{"role": "system", "content": "s"}]
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": chatty.chat(messages, 9, seed=1).text})
    output = command("chat", chatty.path, "--system", "s", *SHORT, input=b"one\n\ntwo\n")[0]
    assert output == f"{messages[2]['content']}\n{messages[4]['content']}\n"


def test_run_uses_the_default_model(command, real_model):
    assert "Paris" in command("run", "What is the capital of France?", "--temperature", 0, "--device", "cpu")[0]


def test_info(command, forged, tmp_path):
    path = rewrite(forged(), tmp_path / "named.gguf", {"general.name": "\x1b[31m[bold]name"})
    facts = json.loads(command("info", path, "--json")[0])
    assert (facts["architecture"], facts["parameters"], facts["tensors"]["F32"]) == ("llama", 984320, 5)
    assert r"\x1b[31m[bold]name" in command("info", path)[0]


def test_devices_say_why_vulkan_is_missing(command, forged):
    listed = {
        device["name"]: device for device in json.loads(command("devices", "--json", VK_DRIVER_FILES="none.json")[0])
    }
    assert (listed["cpu"]["available"], listed["vulkan"]["available"]) == (True, False)
    assert (
        listed["vulkan"]["reason"]
        in command("run", forged(), "hi", "--device", "vulkan", status=1, VK_DRIVER_FILES="none.json")[1]
    )
    assert "used by auto" in command("devices")[0]


def test_bench_beside_a_fake_peer(command, forged, tmp_path):
    (tmp_path / "peer.py").write_text(FAKE_PEER, encoding="utf-8")
    arguments = (
        "bench",
        forged(),
        "--device",
        "cpu",
        "--prefill",
        8,
        "--decode",
        4,
        "--peer",
        f"{sys.executable} peer.py",
    )
    prefill, decode = json.loads(command(*arguments, "--json")[0])["results"]
    assert [*prefill["peers"].values(), *decode["peers"].values()] == [40.0, 5.0]
    assert decode["gigabytes_per_second"] > 0
    assert "GB/s" in command(*arguments)[0]


def test_bench_forges_a_shape(command):
    assert (
        "smollm2-135m Q4_0 (forged)"
        in command("bench", "smollm2-135m", "--quant", "Q4_0", "--prefill", 0, "--decode", 2, "--device", "cpu")[0]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.gguf", "hi"], "No such file"),
        (["info", __file__], "not a GGUF file"),
        (["run", "MODEL", "hi", "--device", "tpu"], "no device 'tpu'"),
        (["run", "MODEL", "a long prompt", "--context", "4"], "context of 4"),
        (["run", "MODEL", "hi", "--top-p", "7"], "top_p"),
        (["run", "MODEL"], "prompt is empty"),
        (["run", "MODEL", "--messages", __file__], "not valid JSON"),
        (["run", "MODEL", "hi", "--file", __file__], "only one of"),
        (["chat", "MODEL"], "no chat template"),
        (["bench", "MODEL", "--prefill", "1", "--decode", "0", "--peer", "no-such-program"], "no-such-program"),
    ],
)
def test_an_error_is_one_line(command, forged, arguments, cause):
    output, errors = command(*(forged() if word == "MODEL" else word for word in arguments), status=1)
    assert (output, errors.count("\n")) == ("", 1)
    assert cause in errors
