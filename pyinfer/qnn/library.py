"""Finds Qualcomm's libraries, and wraps their contexts and graphs."""

import atexit
import functools
import importlib.util
import itertools
import logging
import os
import platform
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _engine
from ..errors import DeviceError

FILES = {"qnn": "libQnnHtp.so", "qnn:gpu": "libQnnGpu.so", "qnn:cpu": "libQnnCpu.so"}
SIMULATED_SOC = 69  # Snapdragon 8 Elite
INPUT, OUTPUT, INNER, STATIC = 0, 1, 3, 4
TYPES = {"float16": 0x216, "float32": 0x232, "uint32": 0x132, "int32": 0x32, "int8": 0x308, "bool": 0x508}

_lock = threading.RLock()


class Tensor(NamedTuple):
    id: int
    name: str
    role: int
    type: int
    sizes: bytes
    data: NDArray[Any] | None = None
    bits: int = 0
    block_sizes: bytes = b""
    scales_and_offsets: bytes = b""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.frombuffer(self.sizes, np.uint32).tolist())


def _folders() -> list[Path]:
    folders = [Path(given) for given in [os.environ.get("PYINFER_QNN_LIBRARIES")] if given]
    if root := os.environ.get("QNN_SDK_ROOT"):
        folders += sorted(Path(root, "lib").glob(f"{platform.machine()}-*linux*"), reverse=True)
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    return folders + [Path(folder) for folder in (wheel and wheel.submodule_search_locations) or []]


@contextmanager
def _logging_its_greeting() -> Iterator[None]:
    """The simulator prints a line as it loads. Whatever other threads print meanwhile is passed on."""
    with tempfile.TemporaryFile() as printed:
        original = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original, 1)
            os.close(original)
            printed.seek(0)
            for line in printed:
                if b"LIBNATIVE" in line:
                    logging.getLogger("pyinfer.qnn").info("%s", line.decode(errors="replace").strip())
                else:
                    os.write(1, line)


class Library:
    def __init__(self, name: str, path: Path) -> None:
        self.is_simulator = name == "qnn" and platform.machine() == "x86_64"
        with _lock, _logging_its_greeting():
            self._handle, self.version = _engine.qnn_open(os.fsencode(path), SIMULATED_SOC * self.is_simulator)
        self.soc = f"SoC {SIMULATED_SOC}" if self.is_simulator else "an unknown SoC"
        with suppress(OSError):
            self.soc = f"SoC id {int(Path('/sys/devices/soc0/soc_id').read_bytes())}"
        self.floats = np.dtype(np.float32 if name == "qnn:cpu" else np.float16)
        self.takes_blocks = name == "qnn" and [*map(int, re.findall(r"\d+", self.version))] >= [2, 47]
        atexit.register(_wait_for_qnn)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with _lock:
            return function(self._handle, *arguments)


def _wait_for_qnn() -> None:
    """A library that is torn down under an abandoned compilation would crash, so then the process just ends."""
    if not _lock.acquire(timeout=0.5):
        os._exit(130)


@functools.cache
def open_library(name: str) -> Library:
    path = next((folder / FILES[name] for folder in _folders() if (folder / FILES[name]).is_file()), None)
    if path is None:
        remedy = 'install pyinfer\'s "qnn" extra, or ' if name != "qnn:cpu" else ""
        raise DeviceError(
            f"{FILES[name]} was not found; {remedy}set QNN_SDK_ROOT, or PYINFER_QNN_LIBRARIES to its folder"
        )
    return Library(name, path)


class Graph:
    """A new graph, or the one in a binary. Each has a context of its own: the simulator can't load shared weights."""

    def __init__(self, library: Library, binary: bytes | None = None) -> None:
        self._library = library
        self._context = library.call(_engine.qnn_context, binary)
        weakref.finalize(self, library.call, _engine.qnn_free_context, self._context).atexit = False
        self._handle = library.call(_engine.qnn_graph, self._context, "graph", binary is None)
        self._names = (f"tensor_{number}" for number in itertools.count())
        self._held: list[Tensor] = []
        self.floats = library.floats

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._library.call(function, self._handle, *arguments)

    def tensor(self, role: int, shape: Sequence[int], data: NDArray[Any] | None = None, *blocks: Any) -> Tensor:
        type = TYPES[(self.floats if data is None else data.dtype).name]
        tensor = Tensor(0, next(self._names), role, type, np.array(shape, np.uint32).tobytes(), data, *blocks)
        self._held.append(tensor)
        return tensor._replace(id=self._call(_engine.qnn_add_tensor, tensor))

    def constant(self, values: Any, type: Any = None) -> Tensor:
        data = np.array(values, type or self.floats, order="C", ndmin=1)
        return self.tensor(STATIC, data.shape, data)

    def _parameter(self, name: str, value: Any) -> tuple[Any, ...]:
        if isinstance(value, list):
            return name, self.constant(value, np.int32 if name == "ranges" else np.uint32)
        scalar = np.array(
            value, bool if isinstance(value, bool) else np.uint32 if isinstance(value, int) else np.float32
        )
        return name, TYPES[scalar.dtype.name], int.from_bytes(scalar.tobytes(), "little")

    def op(
        self, type: str, inputs: Sequence[Tensor], shape: Sequence[int], role: int = INNER, **parameters: Any
    ) -> Tensor:
        result = self.tensor(role, shape)
        self._call(
            _engine.qnn_add_op, type, (result, *inputs), tuple(itertools.starmap(self._parameter, parameters.items()))
        )
        return result

    def compile(self, waiting: Callable[[], None]) -> bytes:
        """Gives the binary. QNN can't be interrupted, so it works in a thread that Ctrl-C leaves behind."""
        errors: list[Exception] = []

        def work() -> None:
            try:
                self._call(_engine.qnn_finalize)
            except DeviceError as error:
                errors.append(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        while thread.is_alive():
            waiting()
            thread.join(0.1)
        self._held.clear()
        if errors:
            raise errors[0]
        return bytes(self._library.call(_engine.qnn_binary, self._context))

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Each has its data."""
        self._call(_engine.qnn_execute, (*inputs, *outputs), len(inputs))
