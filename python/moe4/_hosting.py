"""What the adapters share: their settings, their engines, and reading hosts' stacked tensors."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

from moe4._arrays import Tensor
from moe4.engine import Engine
from moe4.errors import InvalidArgumentError, UnsupportedError
from moe4.formats import Fp4Matrix
from moe4.spec import LayerSpec, Precision
from moe4.weights import Weights

# Where the gate's rows are among those of the fused first matrix.
GateOrder = Literal["first", "second", "interleaved"]


def setting(name: str, *choices: str) -> str | None:
    value = os.environ.get(name) or None
    if value is not None and value not in choices:
        raise InvalidArgumentError(f"{name} is '{value}', but must be one of: {', '.join(choices)}")
    return value


def requested_activations() -> Precision:
    return cast(Precision, setting("MOE4_ACTIVATIONS", "bf16", "fp8", "fp4") or "bf16")


def is_forced() -> bool:
    return setting("MOE4_ENABLE", "0", "1") == "1"


def refuse_any(obstacles: dict[str, object]) -> None:
    for reason, holds in obstacles.items():
        if holds:
            raise UnsupportedError(reason)


@functools.cache
def say_once(log: Callable[[str], None], line: str) -> None:
    log(line)


def stand_aside(reason: object, log: Callable[[str], None]) -> None:
    if is_forced():
        raise UnsupportedError(f"MOE4_ENABLE is 1, but {reason}")
    say_once(log, f"moe4 stands aside: {reason}")


@functools.cache
def shared_engine(spec: LayerSpec, device: str, **options: Any) -> Engine:
    """One engine serves all of a model's equal layers."""
    return Engine(spec, device, **options)


@dataclass(frozen=True, eq=False)
class Stack:
    """One projection of every local expert, as hosts keep it."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None = None
    # Each is [experts], or [experts, 2] to give the gate's and the up's apart.
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None

    def matrices(self, rows: slice = slice(None), part: int = 0) -> Fp4Matrix:
        def pick(values: Tensor | None, default: float) -> Any:
            if values is None:
                return default
            return values[:, min(part, values.shape[1] - 1)] if values.ndim == 2 else values

        return Fp4Matrix(
            self.codes[:, rows],
            self.scales[:, rows],
            pick(self.global_scale, 1.0),
            pick(self.input_scale, 0.0),
            None if self.bias is None else self.bias[:, rows],
        )


def stacked_weights(spec: LayerSpec, fused: Stack, down: Stack, order: GateOrder) -> Weights:
    if spec.activation.kind == "relu2":
        return Weights(spec, up=fused.matrices(), down=down.matrices())
    first, second = slice(spec.intermediate), slice(spec.intermediate, None)
    gate, up = {
        "first": (first, second),
        "second": (second, first),
        "interleaved": (slice(0, None, 2), slice(1, None, 2)),
    }[order]
    return Weights(
        spec, gate=fused.matrices(gate, 0), up=fused.matrices(up, 1), down=down.matrices()
    )
