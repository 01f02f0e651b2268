"""Where a layer's weights come from: a checkpoint, tensors in memory, or a seed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from moe4 import _native
from moe4._arrays import Tensor
from moe4.errors import InvalidArgumentError
from moe4.formats import Fp4Matrix
from moe4.spec import LayerSpec, model_spec

Matrices = Fp4Matrix | Sequence[Fp4Matrix]


@dataclass(frozen=True, eq=False)
class RouterWeights:
    """All but `token_experts` are floating-point, and any may be absent."""

    weight: Tensor | None = None  # [experts, router input]. Without it, callers pass logits.
    input_scale: Tensor | None = None  # [router input]: multiplies the router's input.
    logit_bias: Tensor | None = None  # [experts]: part of the router's product.
    selection_bias: Tensor | None = None  # [experts]: added to the scores to choose, not to weigh.
    expert_scale: Tensor | None = None  # [experts]: multiplies the final weights.
    token_experts: Tensor | None = None  # [vocabulary, top_k]: the ids of a hash-routed layer.


class Expert(NamedTuple):
    gate: Fp4Matrix | None
    up: Fp4Matrix
    down: Fp4Matrix


def _unstack(matrices: Matrices) -> list[Fp4Matrix]:
    stacks = matrices if isinstance(matrices, Sequence) else [matrices]
    for stack in stacks:
        if not isinstance(stack, Fp4Matrix):
            raise InvalidArgumentError(
                f"a matrix is a {type(stack).__name__}, but must be an Fp4Matrix: see moe4.quantize"
            )
    return [matrix for stack in stacks for matrix in stack.unstack()]


class Weights:
    """A layer before packing. It refers to its source, which a Layer made from it does not need."""

    def __init__(
        self,
        spec: LayerSpec,
        *,
        gate: Matrices = (),
        up: Matrices = (),
        down: Matrices = (),
        router: RouterWeights | None = None,
        ids: Sequence[int] | None = None,
    ) -> None:
        """Each of gate, up and down is a stack or a list, of the experts `ids` (default: 0, 1...).

        Gate and up are [intermediate, hidden], and down is [hidden, intermediate].
        """
        ups = _unstack(up)
        self.ids: list[int] = list(range(len(ups))) if ids is None else [int(i) for i in ids]
        gates: Sequence[Fp4Matrix | None] = _unstack(gate) or [None] * len(ups)
        downs = _unstack(down)
        if not len(gates) == len(ups) == len(downs) == len(self.ids) == len(set(self.ids)):
            raise InvalidArgumentError(
                f"there are {len(gates)} gate, {len(ups)} up and {len(downs)} down matrices for "
                f"{len(set(self.ids))} distinct ids, but each expert needs one of each"
            )
        experts = dict(zip(self.ids, zip(gates, ups, downs, strict=True), strict=True))
        # Views of our own keep the memory alive, even if the caller reassigns a tensor's `.data`.
        views = {k: v[...] for k, v in vars(router or RouterWeights()).items() if v is not None}
        self._native = _native.view_weights(spec, experts, RouterWeights(**views))

    @classmethod
    def _wrap(cls, native: Any) -> Self:
        weights = cls.__new__(cls)
        weights._native = native
        weights.ids = list(range(native.spec.experts))
        return weights

    @classmethod
    def random(cls, model: str | LayerSpec, seed: int = 0) -> Self:
        """Random codes with plausible scales, in the shape of a named model or a spec."""
        return cls._wrap(_native.random_weights(model_spec(model), seed))

    @property
    def spec(self) -> LayerSpec:
        return model_spec(self._native.spec)

    def expert(self, id: int) -> Expert:
        """A copy of one expert, in NumPy arrays."""
        gate, up, down = self._native.expert(id)
        return Expert(gate and Fp4Matrix(*gate), Fp4Matrix(*up), Fp4Matrix(*down))

    def router(self) -> RouterWeights:
        """A copy of the router, in NumPy arrays."""
        return RouterWeights(**self._native.router())


class Checkpoint:
    """A Hugging Face folder or a GGUF file. Opening it reads no weights."""

    family: str
    dialect: str
    spec: LayerSpec  # Of the first layer present.
    router_input: int  # The router's input width.
    moe_layers: list[int]
    hash_layers: list[int]  # Those that route by token id.
    present_layers: list[int]  # Those whose files are here.
    bytes: int  # The codes and block scales of all the MoE layers.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._native = _native.Checkpoint(os.path.expanduser(path))

    def __getattr__(self, name: str) -> Any:
        # The fields cost a look at every shard's header, which loading one layer does not need.
        if name not in Checkpoint.__annotations__:
            raise AttributeError(name)
        vars(self).update(self._native.info())
        return vars(self)[name]

    def layer(self, index: int) -> Weights:
        """Views of one MoE layer in the mapped files. Only its own files need to exist."""
        return Weights._wrap(self._native.layer(index))
