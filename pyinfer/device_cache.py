"""What is kept on disk about a device: what it has compiled, and the verdicts on its kernels.

An entry starts with a hash of its data and of the engine's build, so a damaged or stale one counts as missing. Drivers
may crash on a damaged pipeline cache, and so never see one.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

from . import _engine
from .files import atomically, cache_folder
from .hardware import Device

MOST_BYTES = {"pipelines": 1 << 28}  # past which an entry that only grows starts afresh


@functools.cache
def _build() -> bytes:
    files = [Path(_engine.__file__), *sorted(Path(__file__).parent.glob("qnn/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


class Entry:
    def __init__(self, device: Device, kind: str) -> None:
        self._most_bytes = MOST_BYTES.get(kind, -1)
        identity = repr([device.description, device.driver, device.tier()])
        self._path = cache_folder() / "devices" / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.{kind}"

    @staticmethod
    def _seal(data: bytes) -> bytes:
        return hashlib.sha256(_build() + hashlib.sha256(data).digest()).digest()

    def read(self) -> bytes:
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            seal, data = file.read(32), file.read(self._most_bytes)
            if seal == self._seal(data):
                return data
        return b""

    def write(self, data: bytes) -> None:
        """Without a folder to write to, later loads are only slower."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomically(self._path) as partial:
                partial.write_bytes(self._seal(data) + data)
