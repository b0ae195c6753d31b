"""Runs GGUF language models on CPUs and Vulkan GPUs, and shows every value that it computes as a NumPy array."""

from .builder import Builder
from .errors import ContextOverflowError, DeviceError, Error, InputError, ModelError, NumericalError
from .generation import Output
from .hardware import Device, devices
from .model import Model, Placement, Sequence, Stream, load
from .models import register_architecture
from .ops import run_op
from .text.tokenizer import Tokenizer
from .trace import Trace
from .weights import dequantize, quantize

__all__ = [
    "Builder",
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
    "quantize",
    "register_architecture",
    "run_op",
]
