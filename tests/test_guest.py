"""Life inside Python: threads, forks, signals, memory and silence."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import in_forked_child, resident_bytes, some_tokens

import pyinfer
from pyinfer import host

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_concurrent_calls_succeed(each_backend, forged):
    model = pyinfer.load(forged(), each_backend)

    def work(seed):
        return (
            model.generate([5], 10, seed=seed).text,
            "".join(model.stream([5], 10, seed=seed)),
            model.logits([seed]).tolist(),
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == list(map(work, range(12)))


def test_closing_during_a_decode_raises_there(model):
    threading.Timer(0.05, model.close).start()
    with pytest.raises(pyinfer.Error, match="closed"):
        model.generate([5], 100_000, ignore_eos=True)


def test_a_forked_child_runs_on_the_cpu_even_if_the_parent_was_busy(model):
    expected = model.logits([5, 6])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.generate, [5], 3000, ignore_eos=True)
        time.sleep(0.01)
        np.testing.assert_array_equal(in_forked_child(lambda: model.logits([5, 6])), expected)


def test_a_forked_child_is_refused_vulkan(vulkan, forged):
    model = pyinfer.load(forged(), vulkan)
    assert "fork" in str(in_forked_child(lambda: model.logits([5])))
    assert in_forked_child(model.close) is None


def test_ctrl_c_ends_a_prefill_and_leaves_the_sequence_as_it_was(model):
    sequence = model.sequence()
    sequence.feed([5])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        sequence.feed(some_tokens(130_000))
    assert len(sequence) == 1
    np.testing.assert_array_equal(sequence.feed([6]), model.logits([5, 6])[1])


def test_nothing_is_printed(each_device, forged, capfd):
    pyinfer.load(forged(), each_device).generate("w1", 3)
    assert capfd.readouterr() == ("", "")


def test_auto_never_picks_a_software_driver(forged):
    has_gpu = any(device.kind not in ("", "software") and device.available for device in pyinfer.devices())
    assert (pyinfer.load(forged()).placement.device != "cpu") == has_gpu


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_a_hundred_loads_leave_nothing_behind(forged):
    def cycle():
        pyinfer.load(forged(), "cpu").generate(some_tokens(300), 2)
        with pytest.raises(pyinfer.ModelError):
            pyinfer.load(__file__, "cpu")

    def usage():
        gc.collect()
        return np.array([resident_bytes(), *(len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task"))])

    cycle()
    before = usage()
    for _ in range(100):
        cycle()
    assert (usage() - before <= [20e6, 0, 0]).all()


CONTROL_GROUPS = {  # what lists a process's own; then each file, with a limit and without
    "version 2": ("0::/batch/job", {"cpu.max": ("50000 100000", "max 100000"), "memory.max": (10**6, "max")}),
    "version 1": (
        "2:cpu,cpuacct:/batch/job\n1:memory:/batch/job\n0::/",
        {
            "cpu/cpu.cfs_quota_us": (50000, -1),
            "cpu/cpu.cfs_period_us": (100000, 100000),
            "memory/memory.limit_in_bytes": (10**6, 2**63 - 4096),
        },
    ),
}


@pytest.mark.parametrize("version", CONTROL_GROUPS)
@pytest.mark.parametrize("limited", ["", "batch", "batch/job"])
def test_the_limits_of_every_enclosing_control_group_apply(monkeypatch, tmp_path, version, limited):
    own, files = CONTROL_GROUPS[version]
    (tmp_path / "own").write_text(own)
    for name, (limit, no_limit) in files.items():
        for group in ("", "batch", "batch/job"):
            (folder := tmp_path / Path(name).parent / group).mkdir(parents=True, exist_ok=True)
            (folder / Path(name).name).write_text(f"{limit if group == limited else no_limit}\n")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_cpu_quota", host._cpu_quota.__wrapped__)
    assert host.default_threads() == 1
    assert host.free_memory() < 1000000
