"""Hub names, checkpoint folders and the cache of conversions."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from helpers import REAL_MODEL

import pyinfer
from pyinfer import sources
from pyinfer.making.writer import PendingTensor, write_gguf

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.q8_0.gguf",
    "mmproj-F16.gguf",
]


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [(None, "m-Q4_K_M.gguf"), ("Q8_0", "m.q8_0.gguf"), ("f16", "m-F16.gguf"), ("m-BF16.gguf", "m-BF16.gguf")],
)
def test_the_file_chosen_in_a_repository(quant, chosen):
    assert sources.choose_files("a/b", FILES, quant) == [chosen]


def test_a_checkpoint_s_weights_are_fetched_last():
    files = ["config.json", "model.safetensors", "tokenizer_config.json"]
    assert sources.choose_files("a/b", files, None)[-1] == "model.safetensors"


def test_a_missing_quant_lists_the_others():
    with pytest.raises(pyinfer.ModelError, match=r"no Q4_K model.*m-Q4_K_M\.gguf"):
        sources.choose_files("a/b", FILES, "Q4_K")


def test_a_gguf_from_a_mock_hub(forged, monkeypatch):
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in FILES])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo: listing)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repo, name, **_: {("a/b", "m.q8_0.gguf"): forged()}[repo, name]
    )
    assert pyinfer.load("a/b:Q8_0", "cpu").path == forged()


def test_without_a_network_only_earlier_downloads_load(real_model, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    converted_at = real_model.path.stat().st_mtime_ns
    assert sources.find_gguf(REAL_MODEL) == real_model.path
    assert real_model.path.stat().st_mtime_ns == converted_at
    with pytest.raises(pyinfer.ModelError, match=r"'nobody/nothing' is not a local path.*[Oo]ffline"):
        pyinfer.load("nobody/nothing")


def test_the_real_model_answers(real_model):
    output = real_model.chat("What is the capital of France?", temperature=0)
    assert "Paris" in output.text
    assert output.stop_reason == "eos"


@pytest.fixture
def checkpoint(real_model, tmp_path):
    original = Path(huggingface_hub.hf_hub_download(REAL_MODEL, "config.json")).parent
    for path in original.iterdir():
        if path.suffix == ".json":
            shutil.copy(path, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(original / "model.safetensors")
    return tmp_path


def change_config(folder, encoding="utf-8", **changes):
    config = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding=encoding, newline="\r\n")


def test_a_changed_checkpoint_is_converted_again(checkpoint):
    first = sources.find_gguf(checkpoint)
    change_config(checkpoint, "utf-8-sig", max_position_embeddings=99)
    assert pyinfer.load(checkpoint, "cpu").context == 99
    assert not first.exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
        ({"hidden_size": None}, "invalid"),
    ],
)
def test_a_checkpoint_that_is_not_understood(checkpoint, changes, cause):
    change_config(checkpoint, **changes)
    with pytest.raises(pyinfer.ModelError, match=cause):
        pyinfer.load(checkpoint)


def test_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(pyinfer.ModelError, match=r"no config\.json"):
        pyinfer.load(tmp_path)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    path = tmp_path / "model.gguf"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_gguf(path, {"general.architecture": "llama"}, [PendingTensor("t", "F32", (4,), interrupt)], "Writing")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("model.gguf", b"old")]


def test_a_killed_conversion_is_not_mistaken_for_whole_and_two_may_fill_one_cache(real_model, checkpoint, tmp_path):
    cache = tmp_path / "cache"

    def start():
        words = [sys.executable, "-m", "pyinfer", "run", checkpoint, "Hi", "--device", "cpu", "--max-tokens", "1"]
        return subprocess.Popen(words, env=os.environ | {"PYINFER_CACHE": str(cache)}, stdout=subprocess.DEVNULL)

    with start() as killed:
        while killed.poll() is None and not list(cache.glob("converted/*")):
            time.sleep(0.002)
        killed.kill()
    (partial,) = cache.glob("converted/*")
    os.utime(partial, (0, 0))
    assert [process.wait() for process in [start(), start()]] == [0, 0]
    (converted,) = cache.glob("converted/*")
    assert converted != partial
    np.testing.assert_array_equal(pyinfer.load(converted, "cpu").logits([1, 2]), real_model.logits([1, 2]))


def test_an_interrupted_download_is_no_model(monkeypatch, tmp_path):
    """It has fetched the small files of a checkpoint, and not yet its weights."""
    snapshot = tmp_path / "models--a--b" / "snapshots" / ("0" * 40)
    for path, text in {snapshot / "config.json": "{}", snapshot.parents[1] / "refs" / "main": "0" * 40}.items():
        path.parent.mkdir(parents=True)
        path.write_text(text, encoding="utf-8")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", functools.partial(huggingface_hub.scan_cache_dir, tmp_path))
    with pytest.raises(pyinfer.ModelError, match="the Hugging Face hub didn't give it"):
        pyinfer.load("a/b")
