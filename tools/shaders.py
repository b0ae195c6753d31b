"""Keeps the committed SPIR-V in step with its source, and turns it into C for the build.

python tools/shaders.py           compile the stale shaders (needs glslang 14 or later)
python tools/shaders.py --check   fail if any is stale
"""

import hashlib
import json
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "shaders"
COMPILED = SOURCES / "spirv"
STAMPS = COMPILED / "stamps.json"
INCLUDE_FOLDERS = [SOURCES, ROOT / "csrc"]
FLAGS = ["--target-env", "vulkan1.2", "-g0", "-P#extension GL_GOOGLE_include_directive : require"]
# Specialization can't switch a SPIR-V capability off, so these need a module of their own.
EXTRA_VARIANTS = {"matvec_dot": ("matvec", ["-DINTEGER_DOT"])}


def variants() -> dict[str, tuple[str, list[str]]]:
    plain = {path.stem: (path.stem, list[str]()) for path in sorted(SOURCES.glob("*.comp"))} | EXTRA_VARIANTS
    return plain | {f"{name}_wide": (source, [*flags, "-DWIDE_ADDRESSES"]) for name, (source, flags) in plain.items()}


def text_with_includes(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        text += text_with_includes(next(folder / name for folder in INCLUDE_FOLDERS if (folder / name).exists()))
    return text


def current_stamps() -> dict[str, str]:
    return {
        name: hashlib.sha256(repr([text_with_includes(SOURCES / f"{source}.comp"), FLAGS, flags]).encode()).hexdigest()
        for name, (source, flags) in variants().items()
    }


def stale() -> list[str]:
    recorded = json.loads(STAMPS.read_text(encoding="utf-8")) if STAMPS.exists() else {}
    return [
        name
        for name, stamp in current_stamps().items()
        if recorded.get(name) != stamp or not (COMPILED / f"{name}.spv").exists()
    ]


def refresh() -> None:
    names = stale()
    if not names:
        return
    if not shutil.which("glslang"):
        sys.exit(f"These shaders have changed, and glslang is not installed to compile them: {', '.join(names)}")
    COMPILED.mkdir(exist_ok=True)
    for name in names:
        source, flags = variants()[name]
        includes = [f"-I{folder}" for folder in INCLUDE_FOLDERS]
        paths = [str(SOURCES / f"{source}.comp"), "-o", str(COMPILED / f"{name}.spv")]
        subprocess.run(["glslang", "--quiet", *FLAGS, *flags, *includes, *paths], check=True)
    STAMPS.write_text(json.dumps(current_stamps(), indent=2) + "\n", encoding="utf-8")


def as_c() -> str:
    """Defines an array `spirv_NAME` for each shader."""
    refresh()
    arrays = []
    for name in variants():
        words = ",".join(str(word) for (word,) in struct.iter_unpack("<I", (COMPILED / f"{name}.spv").read_bytes()))
        arrays.append(f"static const uint32_t spirv_{name}[] = {{{words}}};\n")
    return "".join(arrays)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        refresh()
    elif stale():
        sys.exit(f"Stale shaders: {', '.join(stale())}. Run `python tools/shaders.py`.")
