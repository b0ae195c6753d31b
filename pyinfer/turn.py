"""What the engine asks of a device that Python drives: some stages of a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .arrays import Floats, Ids

# Of a node: it is only looked at; later stages compute from it; it leads a stage of this turn.
SHOWN, NEEDED, RUNS = 1, 2, 4


@dataclass(frozen=True)
class Turn:
    rows: Ids
    """Each row's token, position and sequence."""
    kept: Ids
    """The rows whose logits are wanted."""
    given: Mapping[int, Floats]
    """The values from earlier turns, by the node's number."""
    flags: bytes

    @property
    def runs(self) -> list[slice]:
        """Each sequence's rows."""
        starts = [0, *(np.flatnonzero(np.diff(self.rows[:, 2])) + 1).tolist(), len(self.rows)]
        return list(map(slice, starts[:-1], starts[1:], strict=True))


class Driver(Protocol):
    def take(self, turn: Turn) -> Mapping[int, Floats]:
        """All rows of each node that is shown or needed."""

    def forget(self, sequence: int) -> None: ...

    def close(self) -> None: ...


def take_turn(
    driver: Driver, rows: bytes, kept: bytes, given: Sequence[tuple[int, Floats]], flags: bytes
) -> list[Floats | None]:
    turn = Turn(np.frombuffer(rows, np.int32).reshape(-1, 4)[:, :3], np.frombuffer(kept, np.int32), dict(given), flags)
    with np.errstate(all="ignore"):  # the engine's guard judges the results
        results = driver.take(turn)
    return [results.get(index) for index in range(len(flags))]
