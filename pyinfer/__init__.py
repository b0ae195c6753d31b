"""Runs GGUF language models on CPUs, GPUs and NPUs, and shows every value that it computes as a NumPy array."""

from . import testing
from .builder import Builder
from .debug.comparing import compare
from .debug.perplexity import perplexity
from .debug.replay import Replay
from .debug.report import Report
from .debug.trace import Trace
from .errors import ContextOverflowError, DeviceError, Error, InputError, ModelError, NumericalError
from .generation.job import Output
from .generation.options import Settings
from .graph import Graph
from .hardware import Device, devices
from .model import Model, Sequence, Stream, load
from .models import register_architecture
from .ops import run_graph, run_op
from .placement import Placement
from .text.replies import ToolCall
from .text.tokenizer import Tokenizer
from .weights import Weight, dequantize, quantize

__all__ = [
    "Builder",
    "ContextOverflowError",
    "Device",
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "NumericalError",
    "Output",
    "Placement",
    "Replay",
    "Report",
    "Sequence",
    "Settings",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "Trace",
    "Weight",
    "compare",
    "dequantize",
    "devices",
    "load",
    "perplexity",
    "quantize",
    "register_architecture",
    "run_graph",
    "run_op",
    "testing",
]
