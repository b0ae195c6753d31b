"""A checkpoint's tokenizer, as GGUF metadata."""

import re
from typing import Any

from ..text.encoders import SPACE_MARK, Kind
from ..text.splitting import GPT2_WORDS, SPLITTINGS
from .checkpoint import Checkpoint

PREFIX = "tokenizer.ggml."


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flattens one stage of a tokenizer.json pipeline."""
    if stage and stage["type"] == "Sequence":
        return [
            step for part in next(value for value in stage.values() if isinstance(value, list)) for step in _steps(part)
        ]
    return [stage] if stage else []


def _splitting_name(checkpoint: Checkpoint, definition: dict[str, Any]) -> str:
    patterns = []
    for step in _steps(definition["pre_tokenizer"]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(r"\p{N}")
        else:
            patterns.append(step.get("pattern", {}).get("Regex", step["type"]))
    normalizers = [step["type"] for step in _steps(definition["normalizer"])]
    found = (tuple(patterns), definition["model"].get("ignore_merges", False), normalizers)
    for name, known in SPLITTINGS.items():
        if found == (known.patterns, known.whole_words, ["NFC"] if known.composes else []):
            return name
    checkpoint.fail("tokenizer.json splits or normalizes text in a way that pyinfer doesn't know")


def _from_json(
    checkpoint: Checkpoint, definition: dict[str, Any], architecture: str
) -> tuple[dict[int, tuple[str, float, int]], dict[str, Any]]:
    model = definition["model"]
    if model["type"] != "BPE":
        checkpoint.fail(f"the tokenizer model {model['type']!r} is not supported")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if not model.get("byte_fallback"):
        settings = {
            "model": "gpt2",
            "pre": _splitting_name(checkpoint, definition),
            "merges": list(map(" ".join, merges)),
        }
        return {index: (piece, 0.0, Kind.NORMAL) for piece, index in model["vocab"].items()}, settings
    # A converted SentencePiece model: a piece's score was the rank of the merges that make it.
    scores = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
    steps = _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"])
    adds_space = any(step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always") for step in steps)
    tokens = {
        index: (
            piece,
            scores.get(piece, 0.0),
            int(Kind.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", piece) else Kind.NORMAL),
        )
        for piece, index in model["vocab"].items()
    }
    kind = (
        {"model": "gemma4", "merges": list(map(" ".join, merges))} if architecture == "gemma4" else {"model": "llama"}
    )
    return tokens, kind | {"add_space_prefix": adds_space}


def _from_sentencepiece(checkpoint: Checkpoint) -> tuple[dict[int, tuple[str, float, int]], dict[str, Any]]:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString((checkpoint.folder / "tokenizer.model").read_bytes())
    except DecodeError:
        checkpoint.fail("tokenizer.model is not a SentencePiece model, and there is no tokenizer.json")
    normalizer = model.normalizer_spec
    if (
        model.trainer_spec.model_type != model.trainer_spec.BPE
        or normalizer.precompiled_charsmap
        or normalizer.remove_extra_whitespaces
    ):
        checkpoint.fail("tokenizer.model is not a BPE model that takes text as it is")
    tokens = {index: (piece.piece, piece.score, piece.type) for index, piece in enumerate(model.pieces)}
    return tokens, {"model": "llama", "add_space_prefix": normalizer.add_dummy_prefix}


def _chat_template(checkpoint: Checkpoint, config: dict[str, Any]) -> str | None:
    path = checkpoint.folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8-sig") if path.exists() else config.get("chat_template")
    return (
        {named["name"]: named["template"] for named in template}.get("default")
        if isinstance(template, list)
        else template
    )


def vocabulary_metadata(checkpoint: Checkpoint, size: int, architecture: str) -> dict[str, Any]:
    """`size` is the number of embeddings; unused tokens fill any gap."""
    definition, config = checkpoint.json("tokenizer.json"), checkpoint.json("tokenizer_config.json")
    if not definition and not (checkpoint.folder / "tokenizer.model").exists():
        checkpoint.fail("there is neither a tokenizer.json nor a tokenizer.model")
    # A converted SentencePiece model loses which of its pieces are matched whole, so the original comes first.
    is_original = (checkpoint.folder / "tokenizer.model").exists() and (
        not definition or definition["model"].get("byte_fallback")
    )
    tokens, settings = (
        _from_sentencepiece(checkpoint)
        if is_original and architecture != "gemma4"
        else _from_json(checkpoint, definition, architecture)
    )
    added = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    for index, token in (added | {token["id"]: token for token in definition.get("added_tokens", [])}).items():
        tokens[index] = (token["content"], 0.0, Kind.CONTROL if token["special"] else Kind.USER_DEFINED)
    pieces, scores, kinds = zip(
        *(tokens.get(index, (f"[PAD{index}]", 0.0, Kind.UNUSED)) for index in range(size)), strict=True
    )
    ids = {piece: index for index, piece in enumerate(pieces)}
    settings["tokens"] = [
        p.replace(SPACE_MARK, " ") if k == Kind.USER_DEFINED else p for p, k in zip(pieces, kinds, strict=True)
    ]
    settings["token_type"] = list(map(int, kinds))
    if settings["model"] != "gpt2":
        settings["scores"] = list(scores)

    for role, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown")):
        token = config.get(f"{role}_token")
        token = ids.get(
            token["content"] if isinstance(token, dict) else token, checkpoint.config.get(f"{role}_token_id")
        )
        if isinstance(token, int):
            settings[f"{key}_token_id"] = token
    ends = checkpoint.json("generation_config.json").get("eos_token_id", checkpoint.config.get("eos_token_id"))
    ends = [
        token
        for token in (ends if isinstance(ends, list) else [ends])
        if token not in (None, settings.get("eos_token_id"))
    ]
    settings |= dict(zip(("eot_token_id", "eom_token_id"), ends, strict=False))
    templates = [
        step["single"] for step in _steps(definition.get("post_processor")) if step["type"] == "TemplateProcessing"
    ]
    settings["add_bos_token"] = (
        "SpecialToken" in templates[0][0] if templates else bool(config.get("add_bos_token", not definition))
    )

    template = _chat_template(checkpoint, config)
    return {PREFIX + key: value for key, value in settings.items()} | (
        {"tokenizer.chat_template": template} if template else {}
    )
