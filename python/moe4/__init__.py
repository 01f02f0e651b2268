"""The Mixture-of-Experts layers of FP4 models, on NVIDIA GPUs and the CPU."""

from moe4.engine import Engine, Router, TacticChoice, TunedBucket, TuneReport
from moe4.errors import (
    CheckpointError,
    DeviceError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    TuningWarning,
    UnsupportedError,
)
from moe4.formats import Fp4Matrix, dequantize, quantize
from moe4.layer import Layer, load
from moe4.selection import BuildInfo, Support, build_info, support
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

__version__ = build_info().version

__all__ = [
    "Activation",
    "BuildInfo",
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
    "Support",
    "TacticChoice",
    "TuneReport",
    "TunedBucket",
    "TuningWarning",
    "UnsupportedError",
    "Weights",
    "__version__",
    "build_info",
    "dequantize",
    "describe",
    "load",
    "model_names",
    "model_spec",
    "quantize",
    "support",
]
