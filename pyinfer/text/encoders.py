"""The kinds of vocabulary. Each says how text is cut into words and which pairs merge, and spells tokens."""

import re
import secrets
import string
import unicodedata
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .. import _engine
from ..errors import ModelError
from ..gguf_file import GGUFFile
from .splitting import SPLITTINGS

SPACE_MARK = "\u2581"
BYTE_PIECE = re.compile("<0x[0-9A-Fa-f]{2}>")


class Kind(IntEnum):
    """GGUF's token types, which are SentencePiece's."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _flags(characters: str) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(map(ord, characters)))


class Encoder:
    adds_space = adds_bos = False
    _has_scores = _whole_words = False
    _spellings: list[str] | None = None

    def __init__(self, file: GGUFFile, pieces: list[str], kinds: list[int]) -> None:
        self._file, self._pieces, self._kinds = file, pieces, kinds

    @cached_property
    def _vocabulary(self) -> object:
        kinds, byte_ids = np.array(self._kinds), np.full(256, -1, np.int32)
        for token in np.flatnonzero(kinds == Kind.BYTE).tolist():
            if BYTE_PIECE.fullmatch(self._pieces[token]):
                byte_ids[int(self._pieces[token][3:5], 16)] = token
        if self._has_scores:
            ids, merges = np.flatnonzero(kinds == Kind.NORMAL), []
            scores = self._file.numbers("tokenizer.ggml.scores", len(kinds), 0).astype(np.float32)
        else:  # of equal entries, their publishers take the last
            ids, merges, scores = np.arange(len(kinds))[::-1], self._file.get("tokenizer.ggml.merges", list), None
        ranks, unknown = np.arange(len(merges))[::-1], next(iter(np.flatnonzero(kinds == Kind.UNKNOWN).tolist()), -1)
        return _engine.vocabulary_of(
            self._pieces,
            ids.astype(np.int32),
            merges,
            ranks.astype(np.int32),
            scores,
            self._spellings,
            byte_ids,
            unknown,
            self._whole_words,
            secrets.randbits(64),
        )

    @cached_property
    def _cuts(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """A flag for each byte before a space, and for each after it. Between two such, it is sure to start a word."""
        raise NotImplementedError

    def _split(self, text: str) -> list[str]:
        raise NotImplementedError

    def to_bytes(self, piece: str) -> bytes:
        raise NotImplementedError

    def encode(self, text: str) -> bytes:
        """Ids, as int32."""
        arguments = self._vocabulary, text.encode(), *self._cuts, self._split
        try:
            return _engine.encode(*arguments)
        except ModelError as error:
            self._file.fail(f"the vocabulary is invalid: {error}")


class SentencePiece(Encoder):
    """Merges characters by score, and spells what is left in byte tokens."""

    adds_bos = _has_scores = True

    def __init__(self, file: GGUFFile, pieces: list[str], kinds: list[int]) -> None:
        super().__init__(file, pieces, kinds)
        self.adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, self._has_scores)

    @cached_property
    def _joining(self) -> str:
        """A space starts a word, unless some piece has one after the same character."""
        inner = "\0".join([piece for piece in self._pieces if piece.rfind(SPACE_MARK) > 0])
        return "".join({" ", SPACE_MARK, *re.findall(f"(?s)(.)(?={SPACE_MARK})", inner)})

    @cached_property
    def _cuts(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return _flags(string.printable) & ~_flags(self._joining), np.ones(256, bool)

    def _split(self, text: str) -> list[str]:
        return re.split(f"(?= )(?<=[^{re.escape(self._joining)}])", text)

    def to_bytes(self, piece: str) -> bytes:
        return piece.replace(SPACE_MARK, " ").encode()


class RankedPieces(SentencePiece):
    """Gemma 4's: SentencePiece's alphabet, merged by rank within each line."""

    _has_scores = False

    def _split(self, text: str) -> list[str]:
        joining = re.escape(self._joining)
        return re.findall(f"\n+|[^\n](?:[^\n ]+|(?<=[{joining}]) )*", text)


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): bytes([byte]) for byte in printable} | {
        chr(256 + i): bytes([byte]) for i, byte in enumerate(others)
    }


class ByteLevel(Encoder):
    """Cuts text into words, and merges each word's bytes by rank."""

    _alphabet = _byte_alphabet()
    _spellings = sorted(_alphabet, key=_alphabet.__getitem__)

    def __init__(self, file: GGUFFile, pieces: list[str], kinds: list[int], splitting: str | None) -> None:
        super().__init__(file, pieces, kinds)
        name = splitting or file.optional("tokenizer.ggml.pre", str)
        if name not in SPLITTINGS:
            fault = f"the pre-tokenizer {name!r:.60} is unknown" if name else "the file names no pre-tokenizer"
            file.fail(f"{fault}, and a guess would give wrong ids; pass pre_tokenizer= one of {', '.join(SPLITTINGS)}")
        self._splitting = SPLITTINGS[name]
        self.adds_bos, self._whole_words = self._splitting.adds_bos, self._splitting.whole_words

    @cached_property
    def _cuts(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return np.ones(256, bool), _flags(self._splitting.starters)

    def _split(self, text: str) -> list[str]:
        return self._splitting.split(text)

    def encode(self, text: str) -> bytes:
        return super().encode(unicodedata.normalize("NFC", text) if self._splitting.composes else text)

    def to_bytes(self, piece: str) -> bytes:
        return b"".join(self._alphabet.get(character) or character.encode() for character in piece)
