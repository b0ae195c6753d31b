"""A Hugging Face checkpoint folder: its JSON files and its safetensors."""

import json
from pathlib import Path
from typing import Any, NoReturn

from numpy.typing import NDArray

from ..errors import ModelError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").is_file():
            self.fail("this folder has no config.json; give a checkpoint's folder, or a .gguf file")
        self.config = self.json("config.json")
        shards = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        self._files = {name: file for file in map(self._open, shards or ["model.safetensors"]) for name in file.keys()}  # noqa: SIM118

    def fail(self, message: str) -> NoReturn:
        raise ModelError(f"{self.folder}: {message}") from None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the file isn't there."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            self.fail(f"{name} is not valid JSON: {error}")
        return content if isinstance(content, dict) else self.fail(f"{name} should hold a JSON object")

    def _open(self, name: str) -> Any:
        import ml_dtypes  # noqa: F401 (gives NumPy bfloat16)
        from safetensors import SafetensorError, safe_open

        if Path(name).name != name or not (self.folder / name).is_file():
            self.fail(f"{name} is missing; weights are read from safetensors files only")
        try:
            return safe_open(self.folder / name, "numpy")
        except SafetensorError as error:
            self.fail(f"{name} is damaged or cut off: {error}")

    @property
    def tensor_names(self) -> list[str]:
        return list(self._files)

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """The tensor's type and shape."""
        part = self._files[name].get_slice(name)
        return part.get_dtype(), tuple(part.get_shape())

    def read(self, name: str) -> NDArray[Any]:
        tensor: NDArray[Any] = self._files[name].get_tensor(name)
        return tensor
