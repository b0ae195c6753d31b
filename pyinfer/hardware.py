"""The devices on this machine, and how a device's name is resolved."""

import functools
import os
import re
import threading
from dataclasses import dataclass, field

from . import _engine
from .errors import DeviceError
from .host import default_threads

VULKAN_TIERS = ("portable", "dot", "matrix")
FAST_SHADERS = tuple(_engine.vulkan_fast_shaders())
QNN_DEVICES = ("qnn", "qnn:gpu", "qnn:cpu")
_VULKAN_PREFERENCE = ("discrete", "integrated", "virtual", "software")
_vulkan_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    available: bool = True
    reason: str = ""
    """Why it is not available."""
    kind: str = field(default="", repr=False)
    driver: str = field(default="", repr=False)
    tiers: tuple[str, ...] = field(default=(), repr=False)
    """The sets of kernels that it can run, fastest first."""
    rounding: float = field(default=0.0, repr=False)
    """The relative error of each op, if it is coarser than float32's."""
    fast_kernels: tuple[str, ...] = field(default=(), repr=False)
    """Those that portable ones can stand in for."""
    avoided: tuple[str, ...] = field(default=(), repr=False)
    """Those of its fast kernels that have failed the trust check."""

    @property
    def index(self) -> int:
        return int(self.name.partition(":")[2])

    def free_memory(self) -> int:
        """Of a Vulkan device, in bytes."""
        return _ask_vulkan()[self.index][-1]

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]

    def tier(self) -> str:
        """The fastest tier, unless PYINFER_CPU_TIER or PYINFER_VULKAN_TIER names another."""
        variable = f"PYINFER_{self.backend.upper()}_TIER"
        tier = os.environ.get(variable) or self.tiers[0]
        if tier not in self.tiers:
            raise DeviceError(f"{variable} is {tier!r}, but {self.name} has only {', '.join(self.tiers)}")
        return tier


def _cpu() -> Device:
    tiers = tuple(_engine.cpu_tiers())
    return Device("cpu", f"{default_threads()} threads, {tiers[0]} kernels", tiers=tiers)


_REFERENCE = Device("reference", "NumPy float64: slow, and the definition of every op", tiers=("float64",))


def _ask_vulkan() -> list[tuple[str, str, str, str | None, int, int, int]]:
    with _vulkan_lock:
        return _engine.vulkan_devices(os.environ.get("PYINFER_VULKAN_VALIDATION") == "1")


def _tiers_up_to(highest: int, kind: str) -> tuple[str, ...]:
    """A software driver only emulates matrix units, and takes long to compile for them."""
    return tuple(sorted(VULKAN_TIERS[highest::-1], key=lambda tier: kind == "software" and tier == "matrix"))


@functools.cache
def _vulkan() -> list[Device]:
    try:
        found = _ask_vulkan()
    except DeviceError as error:
        return [Device("vulkan", "Vulkan GPU", available=False, reason=str(error))]
    return [
        Device(
            f"vulkan:{index}",
            f"{name} ({kind}, {memory / 2**30:.0f} GiB), {_tiers_up_to(tier, kind)[0]} kernels",
            available=not lacking,
            reason=f"{name} lacks {lacking}" if lacking else "",
            kind=kind,
            driver=driver,
            fast_kernels=FAST_SHADERS,
            tiers=_tiers_up_to(tier, kind),
        )
        for index, (name, driver, kind, lacking, tier, memory, _) in enumerate(found)
    ]


def _usable_vulkan() -> list[Device]:
    """The best first."""
    usable = [device for device in _vulkan() if device.available]
    return sorted(usable, key=lambda device: _VULKAN_PREFERENCE.index(device.kind))


def _qnn(name: str) -> Device:
    from .qnn.library import open_library

    what = f"Qualcomm {name.partition(':')[2].upper() or 'NPU'}"
    try:
        library = open_library(name)
    except DeviceError as error:
        return Device(name, what, available=False, reason=str(error))
    return Device(
        name,
        f"{what}{' simulator' * library.is_simulator}, QNN {library.version}",
        kind="software" if library.is_simulator else "integrated",
        driver=library.soc,
        tiers=(f"scaled {library.floats.name}",),
        rounding=2.0**-9,  # its softmax and sigmoid are off by a few halves' steps
        fast_kernels=("block-quantized MatMul",) * library.takes_blocks,
    )


def devices() -> list[Device]:
    """Every device, with the reason for any that can't be used."""
    return [_cpu(), *_vulkan(), *map(_qnn, QNN_DEVICES), _REFERENCE]


def is_device_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"auto|cpu|reference|(vulkan|qnn)(:\w+)?", name))


def candidates(name: str) -> list[Device]:
    """The devices to try for `name`, in order. Only "auto" has more than one."""
    if name in ("cpu", "reference"):  # without starting any GPU driver
        return [_cpu() if name == "cpu" else _REFERENCE]
    if name == "auto":
        return [*(gpu for gpu in _usable_vulkan() if gpu.kind != "software"), _cpu()]
    named = {name: _qnn(name)} if name in QNN_DEVICES else {device.name: device for device in _vulkan()}
    if name == "vulkan" or (str(name).startswith("vulkan:") and name not in named and not _usable_vulkan()):
        named[name] = (_usable_vulkan() or _vulkan())[0]
    if (device := named.get(name)) is None:
        names = ", ".join(dict.fromkeys(["auto", "cpu", "vulkan", *named, *QNN_DEVICES, "reference"]))
        raise DeviceError(f"there is no device {name!r}; the devices are {names}")
    if not device.available:
        raise DeviceError(f"the device {name!r} is not available: {device.reason}")
    return [device]
