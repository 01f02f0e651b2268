"""What the benchmark needs of a library, and moe4's side of that."""

from functools import cached_property, partial
from typing import Protocol

import torch

import moe4

from .cases import Case, Setup
from .timing import Call
from .workload import (
    COPIES,
    DEVICE,
    DISTINCT,
    Batch,
    Experts,
    Stack,
    random_experts,
    rank_spec,
    spread,
)


class NotOfferedError(Exception):
    """The library has no kernel for this setup, which is no failure."""


class Implementation(Protocol):
    """COPIES copies of one layer, ready to run."""

    experts: Experts
    version: str

    def __init__(self, setup: Setup) -> None: ...

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and weights that a call with the router would use."""

    def bind(self, case: Case, copy: int, batch: Batch) -> Call: ...

    def detail(self, case: Case) -> str:
        """What else a reader of this case's figure should know."""


def _matrices(stack: Stack | None, count: int) -> list[moe4.Fp4Matrix]:
    if stack is None:
        return []
    distinct = moe4.Fp4Matrix(
        stack.codes, stack.scales, stack.global_scale, bias=stack.bias
    ).unstack()
    return [distinct[expert % DISTINCT] for expert in range(count)]


class Moe4:
    """Untuned, unless the tuning cache has an entry; `detail` says which."""

    version = f"{moe4.__version__}+{moe4.build_info().kernel_version[:8]}"

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.experts = random_experts(setup, rank_spec(setup))
        self.engine = moe4.Engine(
            self.experts.spec,
            DEVICE,
            local_experts=self.experts.local,
            activations=setup.activations,
            backend=setup.backend,
            batch_invariant=setup.batch_invariant,
        )

    def _weights(self, count: int) -> moe4.Weights:
        experts = self.experts
        gate, up, down = (_matrices(s, count) for s in (experts.gate, experts.up, experts.down))
        return moe4.Weights(experts.spec, gate=gate, up=up, down=down, router=experts.router)

    @cached_property
    def _packed(self) -> list[torch.Tensor]:
        shape = (self.experts.local, self.engine.expert_bytes)
        packed = torch.empty(shape, dtype=torch.uint8, device=DEVICE)
        self.engine.pack(self._weights(DISTINCT), packed)
        return [spread(packed[:DISTINCT], len(packed)) for _ in range(COPIES)]

    @cached_property
    def _layers(self) -> list[moe4.Layer]:
        """Slow to make, so they serve only what a Layer adds: its router and its host work."""
        setup, weights = self.setup, self._weights(self.experts.spec.experts)
        return [
            moe4.Layer(
                weights,
                DEVICE,
                activations=setup.activations,
                backend=setup.backend,
                ep=(0, setup.ep),
                batch_invariant=setup.batch_invariant,
            )
            for _ in range(COPIES)
        ]

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._layers[0].route(x)

    def bind(self, case: Case, copy: int, batch: Batch) -> Call:
        if case.router:
            return partial(self._layers[copy], batch.x)
        layer = self._layers[copy] if case.eager else partial(self.engine, self._packed[copy])
        return partial(layer, batch.x, batch.ids, batch.weights)

    def detail(self, case: Case) -> str:
        return " ".join((self.engine.backend, *self.engine.tactic_for(case.tokens)))
