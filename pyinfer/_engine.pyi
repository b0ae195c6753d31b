"""The C engine. Calls on one Engine and its Sequences must not overlap; pyinfer.runtime sees to that."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

_Interpreter = Callable[[bytes, bytes, list[tuple[int, NDArray[np.float32]]], bytes], Items[NDArray[np.float32] | None]]
_Device = (
    tuple[Literal["cpu"], str, int]  # tier, threads
    | tuple[Literal["vulkan"], int, int, int, int, bytes]  # the fields of a pi_vulkan_options
    | tuple[Literal["interpreter"], _Interpreter]
)

def read_gguf(path: bytes, /) -> tuple[list[tuple[str, Any]], list[tuple[str, int, NDArray[np.uint8] | None]]]:
    """The metadata, and each tensor's name, type id and bytes (None if the type is unknown)."""

def quantize(type: str, weights: NDArray[np.float32], threads: int, /) -> NDArray[np.uint8]: ...
def dequantize(type: str, blocks: NDArray[np.uint8], threads: int, /) -> NDArray[np.float32]: ...
def unpack(type: str, blocks: NDArray[np.uint8], /) -> tuple[NDArray[np.int8], NDArray[np.float32], int]:
    """Signed codes, each group's scale and shift, and the codes' bits. A weight is code * scale + shift."""

def set_grid(type: str, grid: bytes, /) -> None:
    """Gives a codebook type its grid, which it needs before any use."""

def vocabulary_of(
    pieces: list[str],
    ids: NDArray[np.int32],
    merges: list[str],
    ranks: NDArray[np.int32],
    scores: NDArray[np.float32] | None,
    spellings: list[str] | None,
    byte_ids: NDArray[np.int32],
    unknown: int,
    whole_words: bool,
    seed: int,
    /,
) -> object:
    """See csrc/text/merging.h. Only the pieces and merges at `ids` and `ranks` count; of equal ones, the first.
    Without `spellings`, a space is spelled as SentencePiece does, and any other byte as itself."""

def encode(
    vocabulary: object,
    text: bytes,
    before: NDArray[np.bool_],
    after: NDArray[np.bool_],
    split: Callable[[str], list[str]],
    /,
) -> bytes:
    """Ids, as int32. See csrc/text/encoding.h."""

def formats() -> list[tuple[str, int, int, int, bool, float]]:
    """The fields of a pyinfer.weights.WeightType, for each type."""

def cpu_tiers() -> list[str]:
    """Those that this processor runs, fastest first."""

def vulkan_devices(validate: bool, /) -> list[tuple[str, str, str, str | None, int, int, int]]:
    """Each device's name, driver, kind, what it lacks, highest tier, and bytes of memory in all and free."""

def vulkan_fast_shaders() -> list[str]:
    """Those that a portable one can stand in for."""

def qnn_open(path: bytes, simulated_soc: int, /) -> tuple[int, str]:
    """The library, and its version. It and all other handles are addresses; see pyinfer/qnn/library.py."""

def qnn_context(library: int, binary: bytes | None, /) -> int: ...
def qnn_free_context(library: int, context: int, /) -> int: ...
def qnn_binary(library: int, context: int, /) -> bytes: ...
def qnn_graph(library: int, context: int, name: str, is_new: bool, /) -> int: ...
def qnn_add_tensor(library: int, graph: int, tensor: tuple[Any, ...], /) -> int: ...
def qnn_add_op(
    library: int, graph: int, type: str, result_and_inputs: tuple[Any, ...], parameters: tuple[Any, ...], /
) -> int: ...
def qnn_finalize(library: int, graph: int, /) -> int: ...
def qnn_execute(library: int, graph: int, inputs_and_outputs: tuple[Any, ...], input_count: int, /) -> int: ...

@final
class Engine:
    def __new__(
        cls,
        nodes: tuple[dict[str, Any], ...],
        tensors: tuple[tuple[str, NDArray[np.uint8], int], ...],
        devices: tuple[_Device, ...],
        context: int,
        progress: Callable[[float], None] | None,
        /,
    ) -> Engine:
        """A node runs on the device whose number is its `part`."""

    def sequence(self) -> Sequence: ...
    def generate(self, sequences: tuple[Sequence, ...], eos: NDArray[np.int32], seconds: float, /) -> None:
        """Extends the sequences together until all have stopped or the time is up, but by at least one step."""

    def stages(self) -> list[tuple[int, int, int, int]]:
        """Each stage's main node, then the nodes that it stores, padded with -1."""

    def compile_ahead(self, progress: Callable[[float], None] | None, /) -> None:
        """Compiles the kernels of steps of any size, if the device would otherwise do so at their first use."""

    def pipelines(self) -> bytes | None:
        """What a Vulkan driver has compiled, if that has grown since it was last saved and the engine is idle."""

    def watch(
        self,
        marks: bytes,
        rows: int,
        kept_rows: int,
        guarded: bool,
        patch: Callable[[int, NDArray[np.int32], NDArray[np.float32]], NDArray[np.float32]],
        collect: Callable[[NDArray[np.int32], NDArray[np.float32]], None],
        /,
    ) -> None:
        """Until `unwatch`, steps have at most those rows, and hand over the marked nodes' values, end to end.
        With the values comes each row's token, position and sequence."""

    def unwatch(self) -> None: ...
    def time_into(self, seconds: NDArray[np.float64] | None, /) -> None:
        """From now on, adds each stage's time on the device to `seconds`, which has three items for each node."""

    def forked(self) -> None:
        """Forgets a call that another thread was making when the process forked."""

    def close(self) -> None: ...

@final
class Sequence:
    id: int
    length: int
    cached: int
    stop: str | None
    def enqueue(self, tokens: NDArray[np.int32], /) -> None:
        """Adds tokens, which wait for feed, evaluate or Engine.generate."""

    def feed(self) -> NDArray[np.float32]: ...
    def evaluate(self) -> None:
        """Feeds with every row kept, for the watch to collect."""

    def configure(self, max_tokens: int, /, **settings: Any) -> None:
        """Starts a generation, greedy unless the settings say otherwise. csrc/python/sequence.c lists them."""

    def allow(self, mask: bytes, /) -> None:
        """From now on it samples only the tokens whose bits are set."""

    def share(self, other: Sequence, length: int, /) -> None:
        """Uses the other's whole pages for the first tokens, of which the two have `length` in common."""

    def drop_waiting(self) -> None: ...
    def drop_cache(self) -> None:
        """All its tokens then wait to be fed again."""

    def tokens(self, start: int, /) -> NDArray[np.int32]: ...
    def logprobs(self, start: int, /) -> NDArray[np.int32]:
        """Pairs of a float's bits and a token."""

    def truncate(self, length: int, /) -> None: ...
    def resume(self) -> None:
        """Lets a sequence that stopped at a full context generate again, with its sampler as it was."""

    def suggest(self, tokens: NDArray[np.int32], /) -> None:
        """Gives the next step a draft to check."""
