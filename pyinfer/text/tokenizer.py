"""A GGUF file's vocabulary."""

import os
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from ..arrays import Ids, IdsLike, as_ids
from ..errors import InputError
from ..gguf_file import GGUFFile
from .encoders import BYTE_PIECE, ByteLevel, Encoder, Kind, RankedPieces, SentencePiece

LONGEST_TOKEN = 4096
# Files often name only one of the tokens that end a turn.
END_OF_TURN = {
    *(
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|im_end|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
    ),
    *("<end_of_turn>", "<turn|>", "<eos>", "<|EOT|>", "<EOT>", "</s>"),
}


class Spellings:
    """Finds tokens that are matched in text as they are spelled, the longest first."""

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        self._lengths = sorted({len(spelling) for spelling in ids}, reverse=True)
        self._starts = re.compile("|".join({re.escape(spelling[:2]) for spelling in ids}))

    def split(self, text: str) -> Iterator[str | int]:
        """The text between those tokens, and their ids."""
        done = at = 0
        while self._ids and (match := self._starts.search(text, at)):
            start, at = match.start(), match.start() + 1
            for length in self._lengths:
                if (spelling := text[start : start + length]) in self._ids:
                    yield from (text[done:start], self._ids[spelling])
                    done = at = start + len(spelling)
                    break
        yield text[done:]


class Tokenizer:
    def __init__(self, file: GGUFFile, pre_tokenizer: str | None = None) -> None:
        self._file = file
        self.pieces: list[str] = file.get("tokenizer.ggml.tokens", list)
        """Each token as the vocabulary spells it."""
        if max(map(len, self.pieces), default=0) > LONGEST_TOKEN:
            file.fail(f"a token passes the limit of {LONGEST_TOKEN} characters")
        self._kinds: list[int] = file.numbers("tokenizer.ggml.token_type", len(self.pieces), Kind.NORMAL).tolist()
        self._model = file.get("tokenizer.ggml.model", str)
        self._pre_tokenizer = pre_tokenizer
        self._last_mask: tuple[object, bytes] = None, b""
        is_sentencepiece = self._model == "llama"
        self.bos_id = self._named_id("bos", 1 if is_sentencepiece else None)
        self.eos_id = self._named_id("eos", 2 if is_sentencepiece else None)

    @classmethod
    def load(cls, path: str | os.PathLike[str], pre_tokenizer: str | None = None) -> Tokenizer:
        """Reads a GGUF file's vocabulary; it needs no weights. `pre_tokenizer` overrides the one that it names."""
        return cls(GGUFFile.open(path), pre_tokenizer)

    def __len__(self) -> int:
        return len(self.pieces)

    def _named_id(self, name: str, default: int | None = None) -> int | None:
        token = self._file.optional(f"tokenizer.ggml.{name}_token_id", int)
        token = default if token is None else token
        if token is not None and not 0 <= token < len(self):
            self._file.fail(f"the {name} token's id, {token}, is outside the vocabulary of {len(self)}")
        return token

    @cached_property
    def _encoder(self) -> Encoder:
        if self._model == "llama":
            return SentencePiece(self._file, self.pieces, self._kinds)
        if self._model == "gemma4":
            return RankedPieces(self._file, self.pieces, self._kinds)
        if self._model == "gpt2":
            return ByteLevel(self._file, self.pieces, self._kinds, self._pre_tokenizer)
        self._file.fail(f"the tokenizer {self._model!r:.60} is not supported; token ids still work with logits")

    @cached_property
    def _unusual(self) -> dict[str, int]:
        kinds = (Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED)
        return {
            self.pieces[token]: token
            for token in np.flatnonzero(np.isin(self._kinds, kinds)).tolist()
            if self.pieces[token]
        }

    @cached_property
    def end_ids(self) -> Ids:
        """The tokens that end generation."""
        spellings = END_OF_TURN - ({"<|end|>"} if "<|return|>" in self._unusual else set())  # there it ends a channel
        spelled = [self._unusual[piece] for piece in spellings if piece in self._unusual]
        named = [self.eos_id, self._named_id("eot"), self._named_id("eom")]
        return np.array(sorted({token for token in named + spelled if token is not None}), np.int32)

    @cached_property
    def _ends(self) -> set[int]:
        return set(self.end_ids.tolist())

    def _is_control(self, token: int) -> bool:
        return self._kinds[token] in (Kind.CONTROL, Kind.UNKNOWN) or (
            self._kinds[token] == Kind.USER_DEFINED and token in self._ends
        )

    @cached_property
    def control_spellings(self) -> Spellings:
        return Spellings({piece: token for piece, token in self._unusual.items() if self._is_control(token)})

    @cached_property
    def _word_spellings(self) -> Spellings:
        return Spellings({piece: token for piece, token in self._unusual.items() if not self._is_control(token)})

    @property
    def adds_bos(self) -> bool:
        return self.bos_id is not None and self._file.get("tokenizer.ggml.add_bos_token", bool, self._encoder.adds_bos)

    def encode(self, text: str, bos: bool | None = None, special: bool = False) -> Ids:
        """`bos=None` follows the model. A control token's spelling stays text unless `special` is set."""
        if not isinstance(text, str):
            raise InputError(f"the text to encode must be a str, not {type(text).__name__}")
        if bos and self.bos_id is None:
            raise InputError("this vocabulary has no BOS token")
        first = [self.bos_id] if self.bos_id is not None and (self.adds_bos if bos is None else bos) else []
        return self.encode_parts([*first, *(self.control_spellings.split(text) if special else [text])])

    def encode_parts(self, parts: Iterable[str | int], continues_text: bool = False) -> Ids:
        """Encodes plain text with control tokens' ids between. SentencePiece starts each new text with a space."""
        ids = array("i")
        strips = self._model == "llama" and self._file.metadata.get("general.architecture") == "phi3"
        for part in parts:
            if strips and isinstance(part, str) and ids and ids[-1] != self.bos_id:  # its control tokens eat spaces
                part = part.lstrip()
            pieces = [part] if isinstance(part, int) else self._word_spellings.split(part)
            for index, piece in enumerate(pieces):
                if isinstance(piece, int):
                    ids.append(piece)
                elif piece:
                    starts_text = self._encoder.adds_space and (index > 0 or not continues_text)
                    ids.frombytes(self._encode_plain(" " + piece if starts_text else piece))
        return np.array(ids, np.int32)

    def _encode_plain(self, text: str) -> bytes:
        try:
            return self._encoder.encode(text)
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None

    def to_bytes(self, token: int, special: bool = False) -> bytes:
        """What a token adds to the text. It may be part of a character."""
        if token >= len(self) or self._kinds[token] == Kind.UNUSED:  # models pad their matrices past the vocabulary
            return b""
        piece, kind = self.pieces[token], self._kinds[token]
        if kind == Kind.BYTE and BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if kind == Kind.NORMAL:
            return self._encoder.to_bytes(piece)
        return b"" if self._is_control(token) and not special else piece.encode()

    def mask_of_containing(self, texts: tuple[str, ...], size: int) -> bytes:
        """Words with a bit for each of `size` tokens, set where the token contains one of the texts."""
        last = self._last_mask
        if last[0] != (texts, size):
            wanted = re.compile(b"|".join(re.escape(text.encode(errors="replace")) for text in texts) or b"(?!)")
            found = [bool(wanted.search(self.to_bytes(token))) for token in range(size + -size % 32)]
            last = self._last_mask = (texts, size), np.packbits(found, bitorder="little").tobytes()
        return last[1]

    def decode(self, ids: IdsLike, special: bool = False) -> str:
        """Control tokens are left out unless `special` is set."""
        tokens = as_ids(ids, len(self)).tolist()
        spelled = {token: self.to_bytes(token, special) for token in set(tokens)}
        text = b"".join(map(spelled.__getitem__, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self._encoder.adds_space else text
