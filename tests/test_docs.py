"""Runs the examples of the README and the docs. `.ci` runs the README's commands, and test_cluster.py the Ray one."""

import re
import shlex
from pathlib import Path

import huggingface_hub
import pytest
from helpers import REAL_MODEL, ROOT, examples
from servers import serving

from pyinfer import models

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
COMMANDS = [line for page in PAGES for block in examples(page, "sh") for line in block.splitlines()]
LLAMA_BENCH = """#!/bin/sh
echo '[{"n_prompt": 512, "n_gen": 0, "avg_ts": 1}, {"n_prompt": 0, "n_gen": 128, "avg_ts": 1}]'
"""


@pytest.fixture(autouse=True)
def files_named_there(real_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "_registered", {})
    Path("checkpoint").symlink_to(Path(huggingface_hub.hf_hub_download(REAL_MODEL, "config.json")).parent)
    Path("model.gguf").symlink_to(real_model.path)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python") and "server" not in page])
def test_python(page, real_model):
    names = {}
    for block in examples(page, "python"):
        exec(block, names)
    if "test_my_model" in names:
        names["test_my_model"](lambda path: real_model)
    if page == "README.md":
        assert names["report"].first_bad == "blk.11.attn_v"


def test_the_server_and_its_client(capsys):
    (command,), client = examples("docs/server.md", "sh"), examples("docs/server.md", "python")[0]
    with serving(*shlex.split(command)[2:]) as server:
        exec(client.replace("8080", str(server.port)), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=[pytest.mark.slow] * ("qnn" in line) + [pytest.mark.thorough] * ("bench" in line))
        for line in COMMANDS
        if line.startswith("pyinfer") and not line.startswith("pyinfer serve")
    ],
)
def test_commands(command, forged, tmp_path, monkeypatch, request, line):
    Path("llama-bench").write_text(LLAMA_BENCH, encoding="utf-8")
    Path("llama-bench").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    words = shlex.split(line)[1:]
    if "qnn" in words:  # the simulator would take hours over the real model
        request.getfixturevalue("qnn")
        words[1] = forged(layers=1, quant="Q4_0")
    output, _ = command(*words)
    assert output or all(Path(word).exists() for word in words if word.endswith(".gguf"))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", (ROOT / page).read_text(encoding="utf-8")):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
