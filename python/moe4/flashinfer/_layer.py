"""Reads FlashInfer's weights, scales and activation into a packed layer."""

import enum
import math
from dataclasses import replace
from typing import Any

import torch

from moe4._hosting import Stack, requested_activations, shared_engine, stacked_weights
from moe4.engine import Engine
from moe4.errors import InvalidArgumentError, UnsupportedError
from moe4.flashinfer._prepared import Constant, Contents
from moe4.spec import Activation, LayerSpec


class ActivationType(enum.IntEnum):
    """Those of FlashInfer's that moe4 has, by its numbers."""

    Swiglu = 3
    SwigluBias = 5
    Relu2 = 6
    GegluTanh = 8
    Situ = 10


def _activation(kind: int, tensors: dict[str, Any]) -> Activation:
    unread = {name for name in tensors if name.startswith(("swiglu_", "situ_"))}

    def number(name: str, default: float) -> float:
        unread.discard(name)
        values = [default] if tensors[name] is None else tensors[name].unique().tolist()
        if len(values) != 1:
            raise UnsupportedError(f"{name} has {values}, but must be the same for all experts")
        return float(values[0])

    if kind in (ActivationType.Swiglu, ActivationType.SwigluBias):
        alpha, beta = number("swiglu_alpha", 1), number("swiglu_beta", 0)
        activation = Activation("swiglu", alpha, beta, number("swiglu_limit", math.inf))
    elif kind == ActivationType.Situ:
        activation = Activation("situ", number("situ_beta", 4), number("situ_linear_beta", 25))
    elif kind in (ActivationType.GegluTanh, ActivationType.Relu2):
        activation = Activation("relu2" if kind == ActivationType.Relu2 else "geglu")
    else:
        known = ", ".join(ActivationType.__members__)
        raise UnsupportedError(f"activation_type is {kind!r}, but must be one of: {known}")
    if stray := sorted(name for name in unread if tensors[name] is not None):
        raise InvalidArgumentError(f"{stray[0]} is given, but {activation.kind} does not take it")
    return activation


def _unswizzle(name: str, scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Tiles of 128 rows by 4 scales are stored as [row % 32, row / 32, column]."""
    experts, rows, columns = shape[0], shape[1], shape[2] // 8
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.nbytes != experts * down * across * 512:
        raise InvalidArgumentError(
            f"{name} has {scales.nbytes} bytes, but swizzled scales for weights {list(shape)} "
            f"have {experts * down * across * 512}"
        )
    tiles = scales.view(torch.uint8).reshape(experts, down, across, 32, 4, 4)
    return tiles.transpose(2, 4).reshape(experts, down * 128, across * 4)[:, :rows, :columns]


def _stack(fc: str, parts: dict[str, Contents], tensors: dict[str, Any]) -> Stack:
    codes, bias = parts[f"{fc} weights"], tensors[f"{fc}_expert_biases"]
    if f"{fc} scales" in parts:
        residual = tensors.get(f"{fc} residual")
        # Callers multiply it by 64, which FlashInfer's FP8 kernel divides out.
        factor = None if residual is None else residual / 64
        return Stack(codes.data, parts[f"{fc} scales"].data, bias, factor)
    scales = _unswizzle(f"{fc} scales", tensors[f"{fc} scales"], codes.shape)
    # NVFP4's two numbers are 1 / a and a * g, where a is for the input and g for the weights.
    reciprocal, product = tensors[f"{fc} input scale"], tensors[f"{fc} output scale"]
    return Stack(codes.data, scales, bias, reciprocal * product, 1 / reciprocal)


class PackedLayer:
    """`parts` are the prepared tensors, and `tensors` the plain ones that describe the experts."""

    def __init__(
        self,
        parts: dict[str, Contents],
        tensors: dict[str, Any],
        activation_type: int,
        fp8: bool,
    ) -> None:
        self.activation_type, self.fp8 = activation_type, fp8
        fused, down = _stack("fc1", parts, tensors), _stack("fc2", parts, tensors)
        experts, hidden, half = down.codes.shape
        self.device = str(down.codes.device)
        self.activations = "fp8" if fp8 else requested_activations()
        self.spec = LayerSpec(
            "mxfp4" if "fc1 scales" in parts else "nvfp4",
            experts,
            1,
            hidden,
            2 * half,
            _activation(activation_type, tensors),
            has_bias=fused.bias is not None or down.bias is not None,
        )
        self.engines: dict[tuple[int, int], Engine] = {}
        engine = self.engine(top_k=1, ranks=1)
        self.packed = down.codes.new_empty(experts, engine.expert_bytes)
        engine.pack(stacked_weights(self.spec, fused, down, "second"), self.packed)
        self.constants = [Constant(name, tensor) for name, tensor in tensors.items()]
        self.roles = {name: id(part) for name, part in parts.items()}
        for part in parts.values():
            part.data, part.layer = None, self

    def engine(self, top_k: int, ranks: int) -> Engine:
        if (top_k, ranks) not in self.engines:
            local = self.spec.experts
            spec = replace(self.spec, experts=local * ranks, top_k=top_k)
            self.engines[top_k, ranks] = shared_engine(
                spec, self.device, local_experts=local, activations=self.activations
            )
        return self.engines[top_k, ranks]


def packed_layer(
    parts: dict[str, Contents], tensors: dict[str, Any], activation_type: int, fp8: bool
) -> PackedLayer:
    """The layer that these were packed into, which the first call makes."""
    if all(part.layer is None for part in parts.values()):
        return PackedLayer(parts, tensors, activation_type, fp8)
    layer: PackedLayer = parts["fc1 weights"].layer
    same = all(part.layer is layer and layer.roles.get(n) == id(part) for n, part in parts.items())
    if not same or (len(parts), activation_type, fp8) != (
        len(layer.roles),
        layer.activation_type,
        layer.fp8,
    ):
        raise UnsupportedError(
            "these weights were first run with other weights, scales, activation or scheme: "
            "prepare them again to change that"
        )
    for constant in layer.constants:
        constant.expect(tensors[constant.name])
    return layer
