"""What is kept on disk about a device: its compiled pipelines, and the verdicts on its kernels.

An entry starts with a hash of its data and of the engine's build, so a damaged or stale one counts as missing. Drivers
may crash on a damaged pipeline cache, and so never see one.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path

from . import _engine
from .files import atomically, cache_folder
from .hardware import Device

MOST_BYTES = 1 << 28  # past which an entry starts afresh


@functools.cache
def _build() -> bytes:
    return hashlib.sha256(Path(_engine.__file__).read_bytes()).digest()


class Entry:
    def __init__(self, device: Device, kind: str) -> None:
        identity = repr([device.description, device.driver, device.tier()])
        self._path = cache_folder() / "devices" / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.{kind}"

    @staticmethod
    def _seal(data: bytes) -> bytes:
        return hashlib.sha256(_build() + data).digest()

    def read(self) -> bytes:
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            seal, data = file.read(32), file.read(MOST_BYTES)
            if seal == self._seal(data):
                return data
        return b""

    def write(self, data: bytes | None) -> None:
        """Without a folder to write to, later loads are only slower."""
        if data is None:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomically(self._path) as partial:
                partial.write_bytes(self._seal(data) + data)
