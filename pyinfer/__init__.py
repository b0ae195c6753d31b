"""Runs GGUF language models on CPUs and Vulkan GPUs, and shows every value that it computes as a NumPy array."""

from .errors import ContextOverflowError, DeviceError, Error, InputError, ModelError, NumericalError
from .generation import Output
from .hardware import Device, devices
from .model import Model, Placement, Sequence, Stream, load
from .ops import run_op
from .text.tokenizer import Tokenizer
from .trace import Trace
from .weights import dequantize

__all__ = [
    "ContextOverflowError",
    "Device",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "NumericalError",
    "Output",
    "Placement",
    "Sequence",
    "Stream",
    "Tokenizer",
    "Trace",
    "dequantize",
    "devices",
    "load",
    "run_op",
]
