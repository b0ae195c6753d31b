"""Builds the extension. The metadata is in pyproject.toml."""

import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))
import vulkan_header

import shaders

# Contraction would let the same kernel round differently from one tile size to the next.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
X86_TIERS = {
    "tier_avx2.c": AVX2,
    "tier_avxvnni.c": [*AVX2, "-mavxvnni"],
    "tier_avx512.c": AVX512,
    "tier_amx.c": [*AVX512, "-mamx-tile", "-mamx-int8"],
}
ARM_TIERS = {"tier_neon.c": ["-march=armv8.2-a+dotprod"], "tier_i8mm.c": ["-march=armv8.2-a+dotprod+i8mm"]}
TIERS = {"x86_64": X86_TIERS, "amd64": X86_TIERS, "aarch64": ARM_TIERS, "arm64": ARM_TIERS}.get(
    sysconfig.get_platform().rpartition("-")[2], {}
)
FOREIGN_TIERS = {*X86_TIERS, *ARM_TIERS} - set(TIERS)


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")


class BuildEngine(build_ext):
    """Generates two headers, and compiles in parallel with each instruction set's flags on its own file."""

    def build_extension(self, ext: Extension) -> None:
        generated = Path("build", "generated")
        generated.mkdir(parents=True, exist_ok=True)
        write_if_changed(generated / "vulkan_core.h", vulkan_header.as_c())
        write_if_changed(generated / "spirv.h", shaders.as_c())
        compile_together = self.compiler.compile

        def compile_apart(sources: list[str], extra_postargs: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                flags = extra_postargs + TIERS.get(Path(source).name, [])
                return str(compile_together([source], extra_postargs=flags, **options)[0])

            with ThreadPoolExecutor(os.process_cpu_count()) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_apart
        super().build_extension(ext)


qnn_headers = [str(Path(root, "include", "QNN")) for root in [os.environ.get("QNN_SDK_ROOT")] if root]
engine = Extension(
    "pyinfer._engine",
    sources=[str(path) for path in sorted(Path("csrc").rglob("*.c")) if path.name not in FOREIGN_TIERS],
    depends=[str(path) for path in [*Path("csrc").rglob("*.h"), *Path("shaders").rglob("*.*")]],
    include_dirs=["csrc", "shaders", "build/generated", numpy.get_include(), *qnn_headers],
    define_macros=[("_GNU_SOURCE", "1"), ("Py_LIMITED_API", "0x030E0000")],
    extra_compile_args=FLAGS + os.environ.get("PYINFER_CFLAGS", "").split(),
    extra_link_args=["-pthread"],
    libraries=["m", "dl"],
    py_limited_api=True,
)

# From 3.15 on the extension gets a file name that older Pythons don't look for, so a wheel claims none of them.
wheel = {"py_limited_api": f"cp3{sys.version_info.minor}"}
setup(ext_modules=[engine], cmdclass={"build_ext": BuildEngine}, options={"bdist_wheel": wheel})
