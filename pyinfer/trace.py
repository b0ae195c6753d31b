"""The values that a run computed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .arrays import Floats, Ids


class Trace(Mapping[str, Floats]):
    """From node name to float32 [tokens, width], in running order."""

    def __init__(self, values: dict[str, Floats], tokens: Ids, device: str) -> None:
        self._values = values
        self.tokens = tokens
        self.device = device

    def __getitem__(self, name: str) -> Floats:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<pyinfer.Trace of {len(self)} nodes over {len(self.tokens)} tokens on {self.device}>"
