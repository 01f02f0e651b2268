"""The Mixture-of-Experts layers of FP4 models, on NVIDIA GPUs and the CPU."""

from moe4._native import version as __version__
from moe4.engine import Engine, Router, TacticChoice
from moe4.errors import (
    CheckpointError,
    DeviceError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from moe4.formats import Fp4Matrix, dequantize, quantize
from moe4.layer import Layer, load
from moe4.spec import (
    Activation,
    DeviceInfo,
    LayerSpec,
    RoutingRule,
    describe,
    model_names,
    model_spec,
)
from moe4.weights import Checkpoint, Expert, RouterWeights, Weights

__all__ = [
    "Activation",
    "Checkpoint",
    "CheckpointError",
    "DeviceError",
    "DeviceInfo",
    "Engine",
    "Error",
    "Expert",
    "Fp4Matrix",
    "InvalidArgumentError",
    "Layer",
    "LayerSpec",
    "OutOfMemoryError",
    "Router",
    "RouterWeights",
    "RoutingRule",
    "TacticChoice",
    "UnsupportedError",
    "Weights",
    "__version__",
    "dequantize",
    "describe",
    "load",
    "model_names",
    "model_spec",
    "quantize",
]
