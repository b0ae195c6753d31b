"""Which type each tensor gets in a quantization such as Q4_K_M, as in the files that people download."""

from __future__ import annotations

from ..weights import weight_type

MIXES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and last eighths of the layers, and every third between."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def matrix_type(quant: str, name: str, shape: tuple[int, ...], layers: int, tied: bool) -> str:
    if len(shape) < 2:
        return "F32"
    stored = weight_type(MIXES.get(quant, quant))
    *block, role, _ = name.split(".")
    is_head = role == ("token_embd" if tied else "output")
    is_sensitive = quant in MIXES and role in ("attn_v", "ffn_down") and _is_sensitive(int(block[1]), layers)
    if is_sensitive or (is_head and stored.block_bytes < stored.block_weights):
        stored = weight_type("Q6_K")
    return stored.name if shape[-1] % stored.block_weights == 0 else "Q8_0" if shape[-1] % 32 == 0 else "F16"
