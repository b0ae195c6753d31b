"""The cores and the memory that this process may use. Linux's files are read only where they exist."""

import functools
import math
import os
from pathlib import Path

from .errors import InputError

MAX_THREADS = 1024
GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def _physical_cores(cpus: frozenset[int]) -> int:
    """A core's second hardware thread shares its vector units, and would only lengthen each barrier."""
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus]
    return len({path.read_bytes() if path.exists() else path for path in siblings})


def _group_limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in those files, for this process's control group and for each above it that sets them. In version 2
    of control groups, the controller has no name."""
    limits = []
    for line in OWN_GROUPS.read_bytes().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, group = os.fsdecode(line).split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (GROUPS / controller / level for level in [own, *own.parents]):
            if controller in controllers.split(",") and os.access(folder / names[0], os.R_OK):
                limits.append([word for name in names for word in (folder / name).read_bytes().split()])
    return [list(map(int, limit)) for limit in limits if limit[0] not in (b"max", b"-1")]


@functools.cache
def _cpu_quota() -> float:
    limits = _group_limits("", "cpu.max") + _group_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((math.ceil(quota / period) for quota, period in limits), default=math.inf)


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

    limits = _group_limits("", "memory.max") + _group_limits("memory", "memory.limit_in_bytes")
    left = [allowed - psutil.Process().memory_info().rss for (allowed,) in limits]
    return int(min([psutil.virtual_memory().available, *left]))
