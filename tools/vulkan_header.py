"""Generates the Vulkan declarations from Khronos's registry, so that building needs no SDK."""

import tempfile
from importlib.resources import files
from pathlib import Path

from vulkan_object.cgenerator import CGeneratorOptions, COutputGenerator
from vulkan_object.reg import Registry
from vulkan_object.vkconventions import VulkanConventions

VERSIONS = r"VK_(\w+_)?VERSION_1_[0-3]"
EXTENSIONS = [
    "VK_EXT_debug_utils",
    "VK_EXT_memory_budget",
    "VK_KHR_cooperative_matrix",
    "VK_KHR_portability_enumeration",
    "VK_NV_shader_sm_builtins",
]
# The calling convention macros are empty on every 64-bit platform.
PREAMBLE = "#pragma once\n#include <stddef.h>\n#include <stdint.h>\n#define VKAPI_PTR\n#define VK_NO_PROTOTYPES\n"


def as_c() -> str:
    with tempfile.TemporaryDirectory() as folder:
        options = CGeneratorOptions(
            conventions=VulkanConventions(),
            directory=folder,
            filename="vulkan_core.h",
            apiname="vulkan",
            versions=VERSIONS,
            emitversions=VERSIONS,
            addExtensions=f"^({'|'.join(EXTENSIONS)})$",
            emitExtensions=".*",
            protectProto="#ifndef",
            protectProtoStr="VK_NO_PROTOTYPES",
            apientryp="VKAPI_PTR *",
        )
        registry = Registry(COutputGenerator(diagFile=None), options)
        registry.loadFile(str(files("vulkan_object") / "vk.xml"))
        registry.apiGen()
        header = Path(folder, "vulkan_core.h").read_text(encoding="utf-8")
    return PREAMBLE + header.replace('#include "vk_platform.h"', "")
