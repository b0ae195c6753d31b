"""Runs a function in a process whose only Vulkan driver is tests/driver/flawed_driver.c."""

import ctypes
import json
import logging.handlers
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from helpers import ROOT

OUT_OF_MEMORY, DEVICE_LOST = -2, -4
SMALL_LIMITS = {"shared_memory": 16384, "alignment": 256, "binding_range": 1 << 20, "workgroups": 3}
_BEFORE = "shared_memory alignment binding_range workgroups allocation memory looks_discrete is_portability_subset"
_AFTER = "refuses_them failing_call failure calls alive pipelines submissions cache_bytes_given"


class Knobs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in [*_BEFORE.split(), "subset_enabled"]),
        ("wrong_shaders", ctypes.c_int64 * 8),
        *((name, ctypes.c_int64) for name in _AFTER.split()),
    )

    def spoil(self, *shaders):
        sizes = {path.stem: path.stat().st_size for path in (ROOT / "shaders" / "spirv").glob("*.spv")}
        assert len(set(sizes.values())) == len(sizes)
        self.wrong_shaders = tuple(sizes[name] for name in shaders)


def real_driver():
    """The library of the software driver in use, or None."""
    named = os.environ.get("VK_DRIVER_FILES", "").split(os.pathsep)
    for manifest in [*map(Path, named), *Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")]:
        if "lvp" in manifest.name or "swiftshader" in manifest.name:
            library = json.loads(manifest.read_bytes())["ICD"]["library_path"]
            return str(manifest.parent / library) if "/" in library else library
    return None


def build(folder):
    """Returns the environment that selects the flawed driver."""
    library, manifest = folder / "flawed.so", folder / "flawed.json"
    source = ROOT / "tests" / "driver" / "flawed_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{ROOT}/build/generated", source, "-o", library, "-ldl"], check=True)
    driver = {"library_path": str(library), "api_version": "1.3.0", "is_portability_driver": True}
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    return {"REAL_DRIVER": real_driver(), "FLAWED_DRIVER": str(library), "VK_DRIVER_FILES": str(manifest)}


def turn_knobs(**settings):
    knobs = Knobs.in_dll(ctypes.CDLL(os.environ["FLAWED_DRIVER"]), "knobs")
    for name, value in settings.items():
        setattr(knobs, name, value)
    return knobs


def _in_child(environment, function, arguments):
    os.environ.update(environment)
    messages = logging.handlers.BufferingHandler(1000)
    logging.getLogger("pyinfer.vulkan").addHandler(messages)
    return function(*arguments), [record.getMessage() for record in messages.buffer]


def run(environment, function, *arguments):
    """The function's result, and the validation layer's messages."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_in_child, environment, function, arguments).result()
