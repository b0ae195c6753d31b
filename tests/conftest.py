import logging
import os
import subprocess
import sys

os.environ.setdefault("PYINFER_VULKAN_VALIDATION", "1" if os.environ.get("CI") else "0")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"  # one of over 24 days overflows in httpcore2 2.19
os.environ.setdefault("OMP_NUM_THREADS", "1")  # or NumPy and torch spin on the cores of the other workers

import flawed
import numpy as np
import pytest
from helpers import REAL_MODEL, ROOT, rewrite, tiny_shape
from hypothesis import settings

import pyinfer
from pyinfer import hardware, trust
from pyinfer.making.forge import forge

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

CPU_TIERS = [f"cpu/{tier}" for tier in hardware.candidates("cpu")[0].tiers]


def all_tiers(mark):
    """A software driver compiles slowly, so all but one of Vulkan's get the mark."""
    return [*CPU_TIERS, "vulkan/dot", *(pytest.param(f"vulkan/{tier}", marks=mark) for tier in ("portable", "matrix"))]


def pytest_addoption(parser):
    parser.addoption("--small-limits", action="store_true", help="run Vulkan on a driver with shrunken limits")


def pytest_itemcollected(item):
    item.extra_keyword_matches |= {"vulkan", "qnn"} & set(item.fixturenames)  # so that -k finds all that need them
    if (marker := item.get_closest_marker("on_gpu")) and "vulkan" in item.name:
        item.add_marker(*marker.args)


def unavailable(reason):
    """CI installs every back end and oracle, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _select(choice, monkeypatch):
    name, _, tier = choice.partition("/")
    if tier:
        monkeypatch.setenv(f"PYINFER_{name.upper()}_TIER", tier)
    try:
        hardware.candidates(name)[0].tier()
    except pyinfer.DeviceError as error:
        unavailable(str(error))
    return name


@pytest.fixture(params=all_tiers(pytest.mark.slow))
def each_tier(request, monkeypatch):
    """A device's name, once for each set of kernels."""
    return _select(request.param, monkeypatch)


@pytest.fixture(params=all_tiers(pytest.mark.thorough))
def each_tier_for_models(request, monkeypatch):
    """The same, for tests that compile a whole model's kernels."""
    return _select(request.param, monkeypatch)


@pytest.fixture(params=CPU_TIERS)
def each_cpu_tier(request, monkeypatch):
    return _select(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "vulkan"])
def each_backend(request, monkeypatch):
    return _select(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "vulkan", "reference"])
def each_device(request, monkeypatch):
    return _select(request.param, monkeypatch)


@pytest.fixture
def vulkan(monkeypatch):
    return _select("vulkan", monkeypatch)


@pytest.fixture
def qnn(monkeypatch):
    return _select("qnn", monkeypatch)


@pytest.fixture(autouse=True)
def silent_validation(caplog):
    caplog.set_level(logging.WARNING, "pyinfer.vulkan")
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "pyinfer.vulkan"] == []


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PYINFER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Without one, the workers' Mesa drivers race to make the same folder, and the loser crashes.
    os.environ["XDG_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("runtime"))


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """A software driver takes long to compile the trust check's kernels. test_drivers.py has its own processes."""
    monkeypatch.setattr(trust, "trusted", lambda graph, device, *more: device)


@pytest.fixture(scope="session")
def flawed_driver(tmp_path_factory):
    if not flawed.real_driver() or not (ROOT / "build" / "generated").exists():
        unavailable("it needs a software Vulkan driver to wrap, and the headers of a build in this checkout")
    return flawed.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session", autouse=True)
def small_limits(request):
    if request.config.getoption("--small-limits"):
        os.environ.update(request.getfixturevalue("flawed_driver"))
        knobs = flawed.turn_knobs(**flawed.SMALL_LIMITS)
        if os.environ.get("PYINFER_VULKAN_TIER") == "matrix":
            knobs.shared_memory = 32768  # the least on which that tier is offered


@pytest.fixture(scope="session")
def forged(tmp_path_factory):
    """Makes a tiny model once for each set of changes to its shape."""
    folder, made = tmp_path_factory.mktemp("forged"), {}

    def make(**changes):
        key = repr(sorted(changes.items()))
        if key not in made:
            made[key] = forge(tiny_shape(**changes), folder / f"{len(made)}.gguf")
        return made[key]

    return make


@pytest.fixture
def model(forged):
    with pyinfer.load(forged(), "cpu") as loaded:
        yield loaded


@pytest.fixture
def with_template(forged, tmp_path):
    def load(template, adds_bos=True):
        metadata = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds_bos}
        return pyinfer.load(rewrite(forged(), tmp_path / "chat.gguf", metadata), "cpu")

    return load


@pytest.fixture(scope="session")
def real_model(private_cache):
    try:
        loaded = pyinfer.load(REAL_MODEL, "cpu")
    except pyinfer.ModelError as error:
        unavailable(str(error))
    with loaded:
        yield loaded


@pytest.fixture(scope="session")
def oracle():
    """Imports a package of the `oracles` extra."""

    def load(name):
        try:
            return __import__(name)
        except ImportError:
            unavailable(f"{name} is not installed; see the extras in pyproject.toml")

    return load


@pytest.fixture(scope="session")
def llama_cpp_logits(oracle):
    def run(path, tokens, exact=False):
        """`exact` keeps the cache in float32; given float32 weights, nothing is then rounded."""
        options = {"type_k": 0, "type_v": 0, "flash_attn": False} if exact else {"flash_attn": True}
        peer = oracle("llama_cpp").Llama(
            str(path),
            n_ctx=len(tokens) + 256,
            n_batch=16,
            n_threads=2,
            n_threads_batch=2,
            logits_all=True,
            n_ubatch=16,
            verbose=False,
            **options,
        )
        peer.eval(list(map(int, tokens)))
        return np.array(peer.scores[: len(tokens)])

    return run


@pytest.fixture(scope="session")
def transformers_logits(oracle):
    def run(source, tokens):
        torch = oracle("torch")
        model = oracle("transformers").AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            return model(torch.tensor(np.array([tokens], np.int64))).logits[0].numpy()

    return run


@pytest.fixture
def command(tmp_path):
    def run(*arguments, input=b"", status=0, **environment):
        words = [sys.executable, "-m", "pyinfer", *map(str, arguments)]
        done = subprocess.run(
            words, input=input, capture_output=True, cwd=tmp_path, env=os.environ | environment, check=False
        )
        assert done.returncode == status, done.stderr
        return done.stdout.decode(errors="surrogateescape"), done.stderr.decode()

    return run
