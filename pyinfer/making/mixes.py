"""Which type each tensor gets in a quantization such as Q4_K_M, as in the files that people download."""

import re
from collections.abc import Mapping

from ..weights import weight_type

MIXES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
QUANTS = ("F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "MXFP4")
# For rows that blocks of 256 don't divide: a type with blocks of 32 that is at least as good.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0"}
_FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "Q4_0": 2,
    "Q8_0": 7,
    "Q4_K_M": 15,
    "Q5_K_M": 17,
    "Q6_K": 18,
    "IQ4_XS": 30,
    "BF16": 32,
    "MXFP4": 38,
}
_NEVER_QUANTIZED = re.compile(r"norm|ffn_gate_inp|ssm_conv1d|\.bias$|\.scale$")


class Mix:
    """`quant` is one of MIXES, a weight type, or None to keep the matrices as they are."""

    def __init__(self, quant: str | None, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._quant, self._shapes = quant, shapes
        self._base = quant and weight_type(MIXES.get(quant, quant))
        self._head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
        self._layers = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
        self._has_experts = any("_exps." in name for name in shapes)

    def metadata(self) -> dict[str, int]:
        known = {"general.file_type": _FILE_TYPES[self._quant]} if self._quant in _FILE_TYPES else {}
        return known | {"general.quantization_version": 2}

    def _wanted(self, name: str, base: str) -> str:
        if base == "MXFP4":
            return base if ("_exps." in name if self._has_experts else name.startswith("blk.")) else "Q8_0"
        if name == self._head and base not in ("F32", "F16", "BF16", "Q8_0"):
            return "Q6_K"
        if sensitive := re.match(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)", name):
            layer, eighth = int(sensitive[1]), self._layers // 8
            if self._quant in MIXES and (layer < eighth or layer >= 7 * self._layers // 8 or (layer - eighth) % 3 == 2):
                return "Q6_K"
            rows, columns = self._shapes[name][-2:]
            if base == "IQ4_XS" and (layer < eighth if sensitive[2] == "ffn_down" else 4 * rows <= columns):
                return "Q5_K"
        return base

    def type_of(self, name: str) -> str | None:
        shape = self._shapes[name]
        if len(shape) < 2 or _NEVER_QUANTIZED.search(name):
            return "F32"
        if not self._base:
            return None
        wanted = self._wanted(name, self._base.name)
        choices = (wanted, _FALLBACKS.get(wanted, "IQ4_NL"), "F16")
        return next(choice for choice in choices if shape[-1] % weight_type(choice).block_weights == 0)
