"""`compare`, `replay`, `conformance`, `doctor`, `perplexity` and the pytest plugin."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from faults import five_percent, only_alone, plant, wrong_tile
from helpers import floats_of, rewrite, some_tokens

import pyinfer
from pyinfer.cli import main
from pyinfer.making.forge import OUTLIERS


@pytest.fixture
def here(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, where faults can be planted."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--device", "cpu"]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def test_from_a_bad_kernel_to_a_bug_report(here, forged, monkeypatch):
    assert "OK" in here("compare", forged(), "--trace", "good.trace")
    with monkeypatch.context() as faulty:
        plant(faulty, "cpu", "blk.1.attn_q", wrong_tile)
        assert "The first is blk.1.attn_q" in here("compare", forged(), "--replay", "bug.replay", status=1)
        assert here("compare", forged(), "good.trace", "--json", status=1)["first_bad"] == "blk.1.attn_q"
        assert "This failed on cpu" in here("replay", "bug.replay", status=1)
    assert here("replay", "bug.replay", "--json")["ok"]
    assert "another kind" in here("replay", "good.trace", status=1)


def test_conformance_reports_in_json_and_junit(here, monkeypatch, tmp_path):
    assert "6 of 6 cases pass" in here("conformance", "--only", "scale-cap*")
    plant(monkeypatch, "cpu", "result", five_percent)
    results = here("conformance", "--only", "linear-Q4_[01]*", "--json", "--junit", "out.xml", status=1)
    assert [case["ok"] for case in results["cases"]] == [False, False]
    assert len(ElementTree.parse(tmp_path / "out.xml").findall("testcase/failure")) == 2


def test_conformance_over_a_models_own_kernels(here, forged, monkeypatch):
    path = forged(like="gemma-4-e4b")
    assert here("conformance", path, "--json")["ok"]
    plant(monkeypatch, "cpu", "blk.0.ffn_act", only_alone)
    assert "FAILED blk.0.ffn_gate" in here("conformance", path, status=1)


def test_the_doctor_finds_each_kind_of_fault(here, forged, monkeypatch, tmp_path):
    def changed(metadata=None, **tensors):
        return rewrite(forged(), tmp_path / "changed.gguf", metadata, tensors)

    def verdict(path):
        return here("doctor", path, "--json", status=1)["verdict"].removeprefix("a fault in the ")

    assert "Verdict: healthy.\nNext step: " in here("doctor", forged())
    assert "past the limit" in here("doctor", forged(gains=OUTLIERS["ffn"]))
    (tmp_path / "cut.gguf").write_bytes(forged().read_bytes()[:-999])
    assert verdict(tmp_path / "cut.gguf") == "file"
    weights = floats_of(forged(), "output.weight")
    assert verdict(changed(**{"output.weight": weights * 0})) == "weights"
    weights[7, 7] = np.inf
    assert "output.weight has NaN or infinity in row 7" in here(
        "doctor", changed(**{"output.weight": weights}), status=1
    )
    assert verdict(changed({"tokenizer.ggml.model": "unknown"})) == "tokenizer"
    assert verdict(changed({"tokenizer.chat_template": "{{ messages[-1].content }}"})) == "template"
    plant(monkeypatch, "cpu", "blk.0.attn", only_alone)
    assert verdict(forged()) == "device"


def test_perplexity_equals_what_llama_cpps_logits_give(forged, llama_cpp_logits):
    tokens, losses = some_tokens(70), []
    for chunk in tokens[:64].reshape(2, 32):
        logits = llama_cpp_logits(forged(quant="F32"), chunk, exact=True)[16:-1]
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[range(15), chunk[17:]])
    result = pyinfer.perplexity(pyinfer.load(forged(quant="F32"), "cpu"), tokens, 32)
    assert (result.perplexity, result.tokens) == (pytest.approx(np.exp(np.mean(losses)), 1e-3), 30)


def test_perplexity_of_a_file_as_windows_saves_it(here, forged, tmp_path):
    text = "w1 w2 \u00e9\nw3 " * 9
    (tmp_path / "text").write_text(text + "\n", "utf-8-sig", newline="\r\n")
    result = here("perplexity", forged(), "text", "--chunk", 32, "--baseline", forged(), "--json")
    expected = pyinfer.perplexity(pyinfer.load(forged(), "cpu"), text, 32).perplexity
    assert (result["perplexity"], result["kl_divergence"], result["top1_agreement"]) == (expected, 0, 1)
    assert here("perplexity", forged(), "text", "--baseline", forged(quant="F16"), "--json")["kl_divergence"] > 0.01


USERS_TESTS = """
import pyinfer

def test_healthy(pyinfer_load):
    pyinfer.testing.assert_matches(pyinfer_load({good!r}), "reference", [1, 2])

def test_damaged(pyinfer_device):
    pyinfer.testing.assert_matches(pyinfer.load({bad!r}, pyinfer_device), {good!r}, [1, 2])
"""


def test_the_pytest_plugin_under_xdist(forged, tmp_path):
    paths = {"good": str(forged()), "bad": str(forged(gains={"attn_v": 2.0}))}
    (tmp_path / "test_mine.py").write_text(USERS_TESTS.format(**paths))
    options = [
        "-n2",
        "--pyinfer-device",
        "cpu",
        "--pyinfer-device",
        "reference",
        "--pyargs",
        "pyinfer.testing",
        "test_mine.py",
        "-k",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "mine or slice"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "2 failed, 6 passed" in done.stdout
    assert "The first is blk.0.attn_v" in done.stdout
