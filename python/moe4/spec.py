"""Descriptions of layers and devices."""

import math
from dataclasses import dataclass
from typing import Literal

from moe4 import _native

Format = Literal["mxfp4", "nvfp4"]
Precision = Literal["bf16", "fp8", "fp4"]


@dataclass(frozen=True)
class Activation:
    """What an expert does with its gate g and its up u.

    swiglu: g * sigmoid(alpha * g) * (u + beta), with g at most `limit` and u within +-`limit`.
    geglu: gelu_tanh(g) * u.
    situ: alpha * tanh(g / alpha) * sigmoid(g) * beta * tanh(u / beta).
    relu2: max(u, 0) ** 2, with no gate matrix.
    """

    kind: Literal["swiglu", "geglu", "situ", "relu2"] = "swiglu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf


@dataclass(frozen=True)
class RoutingRule:
    """How logits become expert ids and weights."""

    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    renormalize: bool = True  # Divide a token's weights by their sum.
    scale: float = 1.0  # Then multiply them by this.
    groups: int = 1  # Groups are ranked by the sum of their two best biased scores.
    top_groups: int = 1  # Experts are chosen within this many groups.
    rms_epsilon: float = 0.0  # If positive, the router's input is first divided by its RMS.


@dataclass(frozen=True)
class LayerSpec:
    """Everything about a layer except its weights. It is validated when it is made."""

    format: Format
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: Activation = Activation()
    has_bias: bool = False  # The experts' matrices may have biases.
    weights_on_input: bool = False  # A routing weight scales the expert's input, not its output.
    routing: RoutingRule = RoutingRule()

    def __post_init__(self) -> None:
        _native.validate(self)


@dataclass(frozen=True)
class DeviceInfo:
    """What backend selection knows of a device, real or described."""

    device: str
    name: str
    capability: int  # 90 for SM 9.0; 0 for a CPU.
    multiprocessors: int
    shared_memory: int  # The most that one block may use.
    memory: int
    l2_cache: int
    bytes_per_second: float
    cycles_per_second: float


def describe(device: object) -> DeviceInfo:
    """Describe "cpu", "cuda", "cuda:1" or a torch.device, or say why it cannot be used."""
    return device if isinstance(device, DeviceInfo) else _native.describe(str(device))


def model_names() -> list[str]:
    """The well-known models whose shapes are built in."""
    return list(_native.model_names())


def model_spec(model: str | LayerSpec) -> LayerSpec:
    """The MoE layer of one of model_names()."""
    return model if isinstance(model, LayerSpec) else _native.model_spec(model)
