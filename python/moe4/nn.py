"""The routed experts as a torch module, which torch.compile traces without a break."""

from collections.abc import Callable
from typing import Any, Self

import torch

from moe4 import _operator
from moe4._hosting import shared_engine
from moe4.spec import describe
from moe4.weights import Weights


class Experts(torch.nn.Module):
    """Maps x, [tokens, hidden], and a router's ids and weights to the experts' weighted sum.

    The inputs may be on another device, to which the result returns. Moving the module packs it
    again from `weights`, unless it is `pinned` to its device. The packed weights suit one backend
    only, so they are no part of a state dict. The options are Engine's.
    """

    def __init__(
        self, weights: Weights, device: object = "cpu", *, pinned: bool = False, **options: Any
    ) -> None:
        super().__init__()
        self.source = weights
        self.pinned = pinned
        self.options = options
        self._place(describe(device).device)

    def _place(self, device: str) -> None:
        engine = shared_engine(self.source.spec, device, **self.options)
        shape = engine.local_experts, engine.expert_bytes
        packed = torch.empty(shape, dtype=torch.uint8, device=device)
        engine.pack(self.source, packed)
        self.engine, self.packed = engine, packed
        self.engine_name = _operator.register(engine, self.options)

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Self:
        device = convert(self.packed.new_empty(0)).device
        if device != self.packed.device and not self.pinned:
            self._place(str(device))
        return self

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        device = self.packed.device
        narrow = device.type == "cuda" and x.dtype == torch.float32
        if narrow or x.device != device:
            moved = x.to(device, torch.bfloat16 if narrow else x.dtype)
            return self.forward(moved, ids.to(device), weights.to(device)).to(x)
        if torch.compiler.is_compiling():
            return _operator.experts(self.engine_name, self.packed, x, ids, weights)
        # The dispatcher would take longer than a decoding step's kernels do.
        return self.engine(self.packed, x, ids, weights)

    def extra_repr(self) -> str:
        spec = self.engine.spec
        return (
            f"{spec.experts} x {spec.format} {spec.hidden}x{spec.intermediate}, "
            f"{self.engine.backend} on {self.engine.device}"
        )
