"""The kinds of vocabulary. Each encodes plain text through the library that defines it, and spells tokens."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar

from ..gguf_file import GGUFFile
from .splitting import SPLITTINGS

SPACE_MARK = "\u2581"


class Kind(IntEnum):
    """GGUF's token types, which are SentencePiece's."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Words(dict[str, bytes]):
    """Text repeats its words, so each is encoded once in a call. Ids are bytes of int32, which join quickly."""

    def __init__(self, encode_word: Callable[[str], list[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: str) -> bytes:
        ids = self[word] = array("i", self._encode_word(word)).tobytes()
        return ids

    def join(self, words: Iterable[str]) -> bytes:
        return b"".join(map(self.__getitem__, words))


class SentencePiece:
    """Merges characters by score, and spells what is left in byte tokens."""

    adds_bos = True

    def __init__(self, file: GGUFFile, pieces: list[str], kinds: list[int]) -> None:
        self._file, self._pieces, self._kinds = file, pieces, kinds
        self.adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, type(self) is SentencePiece)

    @cached_property
    def _processor(self) -> Any:
        import sentencepiece
        from sentencepiece import sentencepiece_model_pb2

        model = sentencepiece_model_pb2.ModelProto()
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.trainer_spec.byte_fallback = Kind.BYTE in self._kinds
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        scores = self._file.numbers("tokenizer.ggml.scores", len(self._pieces), 0).tolist()
        unknown = self._kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in self._kinds else self._kinds.index(Kind.CONTROL)
        seen = set()
        for index, (piece, score, kind) in enumerate(zip(self._pieces, scores, self._kinds, strict=True)):
            # The library sees only ordinary text, and refuses repeated pieces: the rest just keep their ids taken.
            if kind in (Kind.NORMAL, Kind.BYTE) and piece not in seen and piece and "\0" not in piece:
                seen.add(piece)
                model.pieces.add(piece=piece, score=score, type=kind)
            else:
                model.pieces.add(piece=f"< {index}>", type=Kind.UNKNOWN if index == unknown else Kind.CONTROL)
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())

    @cached_property
    def _word_start(self) -> re.Pattern[str]:
        """A space starts a word, unless some piece has one after the same character."""
        joining = {SPACE_MARK, *re.findall(f"([^\0])(?={SPACE_MARK})", "\0".join(self._pieces))}
        return re.compile(f"(?<=[^{re.escape(''.join(joining))}])(?={SPACE_MARK})")

    def _encode_word(self, word: str) -> list[int]:
        ids: list[int] = self._processor.encode(word)
        return ids

    def encode(self, text: str) -> bytes:
        return _Words(self._encode_word).join(self._word_start.split(text.replace(" ", SPACE_MARK)))

    def to_bytes(self, piece: str) -> bytes:
        return piece.replace(SPACE_MARK, " ").encode()


class RankedPieces(SentencePiece):
    """Gemma 4's: SentencePiece's alphabet, merged by rank within each line."""

    @cached_property
    def _processor(self) -> Any:
        return _merger(self._file, self._pieces, byte_fallback=True)

    def _encode_word(self, word: str) -> list[int]:
        return [token.id for line in re.findall("\n+|[^\n]+", word) for token in self._processor.tokenize(line)]


def _merger(file: GGUFFile, pieces: list[str], **options: bool) -> Any:
    from tokenizers import models

    merges = [tuple(merge.split(" ", 1)) for merge in file.get("tokenizer.ggml.merges", list)]
    return models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, **options)


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): bytes([byte]) for byte in printable} | {
        chr(256 + i): bytes([byte]) for i, byte in enumerate(others)
    }


class ByteLevel:
    """Cuts text into words, and merges each word's bytes by rank."""

    adds_space = False
    _alphabet = _byte_alphabet()
    _spelling: ClassVar = {byte[0]: character for character, byte in _alphabet.items()}

    def __init__(self, file: GGUFFile, pieces: list[str], splitting: str | None) -> None:
        self._file, self._pieces = file, pieces
        name = splitting or file.optional("tokenizer.ggml.pre", str)
        if name not in SPLITTINGS:
            fault = f"the pre-tokenizer {name!r:.60} is unknown" if name else "the file names no pre-tokenizer"
            file.fail(f"{fault}, and a guess would give wrong ids; pass pre_tokenizer= one of {', '.join(SPLITTINGS)}")
        self._splitting = SPLITTINGS[name]
        self.adds_bos = self._splitting.adds_bos

    @cached_property
    def _processor(self) -> Any:
        return _merger(self._file, self._pieces, ignore_merges=self._splitting.whole_words)

    def _encode_word(self, word: str) -> list[int]:
        return [
            token.id for token in self._processor.tokenize(word.encode().decode("latin-1").translate(self._spelling))
        ]

    def encode(self, text: str) -> bytes:
        return _Words(self._encode_word).join(self._splitting.split(text))

    def to_bytes(self, piece: str) -> bytes:
        return b"".join(self._alphabet.get(character) or character.encode() for character in piece)
