"""The cores and the memory that this process may use. Linux's files are read only where they exist."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path

from .errors import InputError

MAX_THREADS = 1024


@functools.cache
def _physical_cores(cpus: frozenset[int]) -> int:
    """A core's second hardware thread shares its vector units, and would only lengthen each barrier."""
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus]
    return len({path.read_bytes() if path.exists() else path for path in siblings})


@functools.cache
def _cpu_quota() -> float:
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_bytes().split() if limit.exists() else (b"max", b"")
    return math.inf if quota == b"max" else math.ceil(int(quota) / int(period))


def default_threads() -> int:
    """One for each core that this process may use."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return int(min(_physical_cores(frozenset(cpus)), _cpu_quota()))


def thread_count(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return threads


def free_memory() -> int:
    """The bytes that this process can still take."""
    import psutil

    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_bytes().strip() if limit.exists() else b"max"
    left = math.inf if allowed == b"max" else int(allowed) - psutil.Process().memory_info().rss
    return int(min(psutil.virtual_memory().available, left))
