"""Drivers that are missing, broken, limited, wrong or failing. Each test's work is done in a process of its own."""

import contextlib
import json
import os
import warnings
from pathlib import Path

import flawed
import numpy as np
import pytest
from flawed import turn_knobs
from helpers import median_error, some_tokens

import pyinfer
from pyinfer import hardware, trust
from pyinfer.generation.options import Settings
from pyinfer.server.app import create_app

TOKENS = some_tokens(70)


@pytest.fixture
def on_driver(flawed_driver, tmp_path):
    def run(function, *arguments, silent=True, **environment):
        environment = flawed_driver | {"PYINFER_CACHE": str(tmp_path / "cache")} | environment
        result, messages = flawed.run(environment, function, *arguments)
        assert not (silent and messages)
        return result

    return run


@pytest.fixture
def small(forged):
    """With few distinct kernels, which are quick to compile."""
    return forged(layers=1, quant="Q8_0")


def skip_the_trust_check():
    trust.trusted = lambda graph, device, *more: device


def load_and_judge(path, device="vulkan", tokens=TOKENS):
    """The placement, the warnings, and the logits' error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pyinfer.load(path, device) as model:
            sequence = model.sequence()
            logits = np.vstack(
                [sequence.logits(part) for part in np.split(tokens, [len(tokens) - 10, len(tokens) - 1])]
            )
    exact = pyinfer.load(path, "reference").logits(tokens)
    error = max(median_error(logits[rows], exact[rows]) for rows in (slice(-10), slice(-10, -1), -1))
    return model.placement, [str(warning.message) for warning in caught], error


def start_up():
    devices = [device for device in pyinfer.devices() if device.backend == "vulkan"]
    if not devices[0].available:
        return devices[0].reason
    return pyinfer.run_op("add", [[1.0]], [[2.0]], device="vulkan").item()


def test_no_driver_gives_a_reason(on_driver):
    assert "no Vulkan driver" in on_driver(start_up, VK_DRIVER_FILES="/nonexistent.json")


@pytest.mark.parametrize("function", ["CreateInstance", "EnumeratePhysicalDevices"])
def test_a_broken_driver_hides_no_good_one(on_driver, flawed_driver, tmp_path, function):
    manifests = [flawed_driver["VK_DRIVER_FILES"]]
    for name, library in {"absent": "/nonexistent.so", "good": flawed_driver["REAL_DRIVER"]}.items():
        manifests.append(str(tmp_path / f"{name}.json"))
        driver = {"library_path": library, "api_version": "1.3.0"}
        Path(manifests[-1]).write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    assert "driver" in on_driver(start_up, BROKEN_AT=function)
    assert on_driver(start_up, BROKEN_AT=function, VK_DRIVER_FILES=os.pathsep.join(manifests)) == 3


@pytest.mark.parametrize("asked", [{"PYINFER_VULKAN_VALIDATION": "1"}, {"VK_INSTANCE_LAYERS": "VK_LAYER_absent"}])
def test_a_missing_layer_is_done_without(on_driver, tmp_path, asked):
    assert on_driver(start_up, silent=False, VK_LAYER_PATH=str(tmp_path), **asked) == 3


def start_up_on_a_subset():
    knobs = turn_knobs(is_portability_subset=1)
    return start_up(), knobs.subset_enabled


def test_the_portability_subset_is_enabled(on_driver):
    assert on_driver(start_up_on_a_subset, silent=False) == (3, 1)  # the real driver has none of the subset's features


def judge_untrusted(path):
    skip_the_trust_check()
    return hardware.candidates("vulkan")[0].driver, load_and_judge(path)[2]


@pytest.mark.slow
def test_subgroups_of_16(on_driver, small):
    """Which take the shaders with wide addresses."""
    driver, error = on_driver(judge_untrusted, small, LP_NATIVE_VECTOR_WIDTH="512")
    assert "subgroups of 16" in driver
    assert error < 0.03


def on_a_wrong_driver(path, shaders, device="vulkan", refuses=False):
    turn_knobs(looks_discrete=device == "auto", refuses_them=refuses).spoil(*shaders)
    return load_and_judge(path, device, some_tokens(530) if "merge" in shaders else TOKENS)


@pytest.mark.parametrize(
    "shader",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "matvec_dot" else pytest.mark.thorough)
        for name in hardware.FAST_SHADERS
    ],
)
def test_a_wrong_fast_kernel_is_replaced(on_driver, forged, shader):
    small = forged(layers=1, quant="Q8_0", vocabulary=4000)
    tier = "dot" if shader in ("matvec_dot", "merge", "sieve") else "matrix"
    for _ in ("checked", "remembered"):
        placement, said, error = on_driver(on_a_wrong_driver, small, [shader], PYINFER_VULKAN_TIER=tier)
        assert len(said) == 1
        assert f"kernel {shader};" in said[0]
        assert placement.kernels.endswith(f"without {shader}")
        assert error < 0.03


def babbling(path):
    skip_the_trust_check()
    with contextlib.suppress(pyinfer.NumericalError):
        return on_a_wrong_driver(path, ["matvec_dot"])[2]
    return np.inf


@pytest.mark.thorough
def test_a_mixture_of_experts_does_not_babble_on_a_wrong_driver(on_driver, forged):
    path = forged(like="mixtral-8x7b", layers=1, quant="Q8_0")
    assert on_driver(on_a_wrong_driver, path, ["matvec_dot"], PYINFER_VULKAN_TIER="dot")[2] < 0.03
    assert on_driver(babbling, path, PYINFER_VULKAN_TIER="dot") > 0.5


@pytest.mark.thorough
def test_a_kernel_that_does_not_compile_is_replaced(on_driver, small):
    _, said, error = on_driver(on_a_wrong_driver, small, ["attend_many"], "vulkan", True, PYINFER_VULKAN_TIER="matrix")
    assert (len(said), "attend_many" in said[0], error < 0.03) == (1, True, True)


@pytest.mark.thorough
def test_wrong_portable_kernels_rule_the_device_out(on_driver, small):
    wrong = ["matvec_dot", "matvec"]
    with pytest.raises(pyinfer.DeviceError, match=r"blk\.0\.attn_q.* wrongly"):
        on_driver(on_a_wrong_driver, small, wrong, PYINFER_VULKAN_TIER="dot")
    placement, said, error = on_driver(on_a_wrong_driver, small, wrong, "auto", PYINFER_VULKAN_TIER="dot")
    assert (placement.device, len(said), error < 0.03) == ("cpu", 1, True)
    assert "wrongly" in placement.reason


def load_twice_then_damaged(path):
    knobs, seen = turn_knobs(), []
    for damaged in (False, False, True):
        for entry in Path(os.environ["PYINFER_CACHE"]).glob("devices/*") if damaged else ():
            entry.write_bytes(entry.read_bytes()[:-1] + b"?")
        knobs.pipelines = 0
        pyinfer.load(path, "vulkan").close()
        seen.append(knobs.pipelines > 0)
    pyinfer.run_op("add", [[1.0]], [[2.0]], device="vulkan")
    return seen, knobs.cache_bytes_given


@pytest.mark.thorough
def test_verdicts_and_pipelines_are_cached_and_rebuilt(on_driver, small):
    checked, cache_bytes = on_driver(load_twice_then_damaged, small, PYINFER_VULKAN_TIER="portable")
    assert checked == [True, False, True]
    assert cache_bytes > 0


def with_free_memory(path, megabytes, device):
    skip_the_trust_check()
    turn_knobs(memory=int(megabytes * 1e6), looks_discrete=device == "auto")
    return load_and_judge(path, device)


def test_a_model_larger_than_the_device_is_split(on_driver, forged):
    path = forged(layers=4, quant="Q8_0")
    placement, said, error = on_driver(with_free_memory, path, 12, "vulkan")
    assert 0.3 < placement.offloaded < 0.7
    assert [group.device for group in placement.groups] == ["cpu", "vulkan:0"]
    assert (len(said), "12 MB free" in said[0], error < 0.03) == (1, True, True)
    with pytest.raises(pyinfer.DeviceError, match="out of device memory"):
        on_driver(with_free_memory, path, 1, "vulkan")
    assert on_driver(with_free_memory, path, 1, "auto")[0].device == "cpu"


def in_small_allocations(path):
    skip_the_trust_check()
    knobs = turn_knobs(allocation=6 << 20)
    tokens = np.arange(19, 20000, 1000)
    with pyinfer.load(path, "vulkan") as model:
        sequence = model.sequence()
        logits = np.vstack([sequence.logits(part) for part in np.split(tokens, [19])])
    return np.abs(logits - pyinfer.load(path, "reference").logits(tokens)).max(), knobs.alive


def test_a_matrix_larger_than_an_allocation_is_split(on_driver, forged):
    error, alive = on_driver(in_small_allocations, forged(layers=1, quant="F16", vocabulary=20000))
    assert (error < 0.01, alive) == (True, 0)


def failing_in_turn(path, failure):
    """How many calls there were to fail, and after which of them something was wrong."""
    skip_the_trust_check()
    knobs, wrong = turn_knobs(failure=failure), []

    def work():
        with pyinfer.load(path, "vulkan") as model:
            return model.generate([5], 2, temperature=0).tokens.tolist()

    expected = work()
    total = knobs.calls
    for call in range(1, total + 1):
        knobs.calls, knobs.failing_call = 0, call
        with contextlib.suppress(pyinfer.DeviceError):
            work()
            wrong.append(f"{call} went unnoticed")
        if knobs.alive:
            wrong.append(f"{call} leaked")
    knobs.failing_call = 0
    return total, wrong, work() == expected


@pytest.mark.thorough
def test_a_failure_of_each_call_is_an_exception_and_leaks_nothing(on_driver, small):
    calls, wrong, works_again = on_driver(failing_in_turn, small, flawed.OUT_OF_MEMORY, silent=False)
    assert (calls > 40, wrong, works_again) == (True, [], True)


def losing_the_device(path):
    skip_the_trust_check()
    knobs, model, errors = turn_knobs(failure=flawed.DEVICE_LOST), pyinfer.load(path, "vulkan"), []
    expected = model.logits([5])
    sequence = model.sequence()
    sequence.feed([5])
    knobs.failing_call = knobs.calls + 1
    for _ in range(2):
        try:
            sequence.feed([5])
        except pyinfer.DeviceError as error:
            errors.append("device was lost" in str(error))
    model.close()
    return errors, knobs.alive, np.array_equal(pyinfer.load(path, "vulkan").logits([5]), expected)


def test_a_lost_device_raises_until_a_new_load(on_driver, small):
    assert on_driver(losing_the_device, small, silent=False) == ([True, True], 0, True)


def submissions_for(path, counts):
    skip_the_trust_check()
    knobs, model, made = turn_knobs(), pyinfer.load(path, "vulkan"), []
    model.generate_many([[1], [2], [3]], 2)  # leaves pages to reuse: clearing a new one is a submission too
    for count in counts:
        knobs.submissions = 0
        model.sequence().feed(some_tokens(count))
        made.append(knobs.submissions)
    return made


def test_a_long_step_is_submitted_in_parts(on_driver, forged):
    few, many = on_driver(submissions_for, forged(layers=6, quant="Q8_0"), [1, 512], PYINFER_VULKAN_TIER="dot")
    assert few == 1 < many


def pipelines_made_while_serving(path):
    skip_the_trust_check()
    knobs, model = turn_knobs(), pyinfer.load(path, "vulkan")
    create_app(model)
    ahead, knobs.pipelines = knobs.pipelines, 0
    lengths = [1, 6, 2, 300, 41, 7, 3]
    batch = model._batch()
    for number, length in enumerate(lengths):  # each joins a step later, and they leave one by one
        batch.waiting.append(model._job(some_tokens(length), Settings.of(len(lengths) + number, {"ignore_eos": True})))
        batch.turn(0)
    while batch:
        batch.turn(0)
    return ahead, knobs.pipelines


@pytest.mark.thorough
def test_a_server_compiles_its_kernels_before_any_request(on_driver, small):
    ahead, late = on_driver(pipelines_made_while_serving, small)
    assert ahead > 0 == late


def caches_after_each_load(path):
    skip_the_trust_check()
    written = []
    for _ in range(2):
        with pyinfer.load(path, "vulkan") as model:
            model.logits([5])
        written += [entry.stat().st_ino for entry in Path(os.environ["PYINFER_CACHE"]).glob("devices/*.pipelines")]
    return written


def test_an_unchanged_pipeline_cache_is_not_written_again(on_driver, small):
    first, second = on_driver(caches_after_each_load, small)
    assert first == second
