"""What the vLLM and SGLang plugins share: when to take a layer, and packing it in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moe4._hosting import (
    GateOrder,
    Stack,
    is_forced,
    refuse_any,
    requested_activations,
    say_once,
    setting,
    shared_engine,
    stacked_weights,
    stand_aside,
)
from moe4.engine import Engine
from moe4.errors import Error, UnsupportedError
from moe4.selection import support
from moe4.spec import Format, LayerSpec, describe

_HOPPER = 90
_ALIGNMENT = 64
# Otherwise a tuning that ran out of time would resume at every layer.
_tuned: set[Engine] = set()


@dataclass(frozen=True)
class Dialect:
    """What a host calls a layer's parameters, after their prefix w13_ or w2_."""

    format: Format
    codes: str = "weight"
    scales: str = "weight_scale"
    bias: str = "bias"
    global_scale: str | None = None
    input_scale: str | None = None
    reciprocal: bool = False  # The last two divide.

    @property
    def block(self) -> int:
        return 32 if self.format == "mxfp4" else 16


MODELOPT = Dialect("nvfp4", global_scale="weight_scale_2", input_scale="input_scale")
COMPRESSED_MXFP4 = Dialect("mxfp4", codes="weight_packed")
COMPRESSED_NVFP4 = Dialect(
    "nvfp4",
    codes="weight_packed",
    global_scale="weight_global_scale",
    input_scale="input_global_scale",
    reciprocal=True,
)


@dataclass(frozen=True)
class Plan:
    """How one of a host's layers runs on moe4."""

    dialect: Dialect
    spec: LayerSpec
    order: GateOrder
    device: str
    local_experts: int
    batch_invariant: bool
    max_tokens: int

    @property
    def options(self) -> dict[str, Any]:
        return {
            "local_experts": self.local_experts,
            "activations": requested_activations(),
            "batch_invariant": self.batch_invariant,
        }


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def rank_width(share: int, dialect: Dialect, order: GateOrder) -> int:
    """The hosts split gpt-oss by whole blocks, but would cut through other models' blocks."""
    if share % dialect.block and (dialect.format, order) != ("mxfp4", "interleaved"):
        raise UnsupportedError(f"a rank's width, {share}, is no multiple of {dialect.block}")
    return _round_up(share, dialect.block)


def decide(
    make_plan: Callable[[], Plan], host_trouble: str | None, log: Callable[[str], None]
) -> Plan | None:
    """Logs whether moe4 takes an FP4 layer, and why. `make_plan` raises if it cannot."""
    activations = requested_activations()
    try:
        refuse_any({"MOE4_ENABLE is 0": setting("MOE4_ENABLE", "0", "1") == "0"})
        plan = make_plan()
        device = describe(plan.device)
        backend, refusals = support(plan.spec, device, **plan.options)
        if backend in (None, "reference"):
            found = "; ".join(f"{name} {why}" for name, why in refusals.items() if why)
            raise UnsupportedError(f"no backend can serve this layer: {found}")
        if is_forced():
            reason = "MOE4_ENABLE is 1"
        elif device.capability == _HOPPER:
            reason = "it is measured to be faster on Hopper"
        elif host_trouble:
            reason = host_trouble
        else:
            raise UnsupportedError(f"it is not measured on {device.name}; MOE4_ENABLE=1 forces it")
    except Error as error:
        stand_aside(error, log)
        return None
    what = f"the {plan.spec.format} experts on {backend}, with {activations} activations"
    say_once(log, f"moe4 runs {what}: {reason}")
    return plan


def _stack(layer: Any, prefix: str, dialect: Dialect, calibrated: bool) -> Stack:
    def get(name: str | None) -> Any:
        tensor = getattr(layer, prefix + name, None) if name else None
        return None if tensor is None else tensor.data

    def factor(name: str | None) -> Any:
        tensor = get(name)
        return 1 / tensor if dialect.reciprocal and tensor is not None else tensor

    return Stack(
        get(dialect.codes).view(torch.uint8),
        get(dialect.scales).view(torch.uint8),
        get(dialect.bias),
        factor(dialect.global_scale),
        # Weight-only checkpoints leave these uninitialised.
        factor(dialect.input_scale) if calibrated else None,
    )


def pack_layer(layer: Any, plan: Plan) -> Engine:
    """Turns the loaded codes and scales into the parameter `moe4_packed`, and tunes on it.

    The loaded parameters stay, empty, each at its own offset in the packed one's memory. So vLLM
    can view them there again to reload them, and this then packs at the address that graphs know.
    """
    engine = shared_engine(plan.spec, plan.device, **plan.options)
    calibrated = plan.options["activations"] == "fp4"
    fused, down = (_stack(layer, prefix, plan.dialect, calibrated) for prefix in ("w13_", "w2_"))
    names = plan.dialect.codes, plan.dialect.scales
    loaded = [getattr(layer, prefix + name) for prefix in ("w13_", "w2_") for name in names]
    spans = [_round_up(parameter.nbytes, _ALIGNMENT) for parameter in loaded]
    rows, size = engine.local_experts, engine.local_experts * engine.expert_bytes
    memory = torch.empty(max(size, sum(spans)), dtype=torch.uint8, device=plan.device)
    packed = memory[:size].view(rows, -1)
    engine.pack(stacked_weights(plan.spec, fused, down, plan.order), packed)

    if hasattr(layer, "moe4_packed"):
        packed = layer.moe4_packed.data.copy_(packed)
    else:
        layer.moe4_packed = torch.nn.Parameter(packed, requires_grad=False)
    for index, parameter in enumerate(loaded):
        parameter.data = packed.as_strided((rows, 0), (1, 1), sum(spans[:index])).view(
            parameter.dtype
        )

    if not plan.batch_invariant and engine not in _tuned:
        _tuned.add(engine)
        engine.tune(packed, plan.max_tokens)
    return engine
