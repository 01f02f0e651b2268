"""A router and packed experts, ready to run."""

import os
from collections.abc import Sequence
from typing import Any

from moe4 import _native
from moe4._arrays import Tensor, framework_for, library_of
from moe4.engine import Engine, Router, TuneReport
from moe4.spec import Precision, describe
from moe4.weights import Checkpoint, Weights


class Layer:
    """One MoE layer on one device. Any number of threads and streams may call it at once.

    `activations` is the precision that they may be rounded to, and `backend` forces one.
    `tp` and `ep` are (rank, size), and the ranks' outputs sum to the whole. Instead of `ep`,
    `expert_map` gives each global id's local index, or -1. With `batch_invariant`, a token's bits
    depend neither on its batch nor on tuning.
    """

    def __init__(
        self,
        weights: Weights,
        device: object = "cpu",
        *,
        activations: Precision = "bf16",
        backend: str | None = None,
        tp: tuple[int, int] = (0, 1),
        ep: tuple[int, int] = (0, 1),
        expert_map: Sequence[int] | Tensor | None = None,
        batch_invariant: bool = False,
    ) -> None:
        info = describe(device)
        options = _native.engine_options(activations, backend, batch_invariant)
        indices = None if expert_map is None else [int(index) for index in expert_map]
        self._native = _native.make_layer(
            weights._native, info, framework_for(info), options, tp, ep, indices
        )
        self.spec = weights.spec  # Of the whole layer; engine.spec is this rank's.
        self.engine = Engine.__new__(Engine)._adopt(self._native.engine)
        self.route = Router.__new__(Router)._adopt(self._native.router, self.spec)
        self.device = self.engine.device
        self.backend = self.engine.backend
        self.tactics = self.engine.tactics
        self.tactic_for = self.engine.tactic_for

    def __call__(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        counts: Tensor | None = None,
        router_input: Tensor | None = None,
        logits: Tensor | None = None,
        token_ids: Tensor | None = None,
        out: Tensor | None = None,
        scratch: Tensor | None = None,
        tactic: str | None = None,
    ) -> Tensor:
        """Run x, [tokens, hidden], on the current stream. The result is of x's kind.

        With `ids` and `weights`, both [tokens, top_k], the caller has routed. With `counts`,
        [local experts], x is [local experts, max tokens, hidden] and the result is unweighted.
        Otherwise the router reads `logits`, `router_input` or x, and `token_ids` if the layer is
        hash-routed. `scratch` is uint8 [scratch_bytes(tokens)]; `tactic` forces one of tactics().
        """
        library = library_of("x", x)
        if out is None:
            out = library.empty_like(x) if counts is None else library.zeros_like(x)
        self._native.forward(
            x, ids, weights, counts, router_input, logits, token_ids, out, scratch, tactic
        )
        return library.forbid_backward(out, x, weights, router_input, logits)

    def scratch_bytes(self, tokens: int) -> int:
        """Enough for any call of at most this many tokens."""
        return int(self._native.scratch_bytes(tokens))

    def tune(self, max_tokens: int | None = None, **options: Any) -> TuneReport:
        """Optional: measure which tactic is fastest at each size. The options are Engine.tune's."""
        return self.engine.tune(self._native, max_tokens, **options)

    def update(self, weights: Weights, ids: Sequence[int] | None = None) -> None:
        """Replace weights in place, so that captured graphs stay valid.

        This takes the experts `ids` (default: all that `weights` has), and the router if `weights`
        has one. The experts are whole; this rank keeps its share. Bad weights change nothing.
        """
        self._native.update(weights._native, weights.ids if ids is None else list(map(int, ids)))

    def __repr__(self) -> str:
        spec = self.spec
        return (
            f"<moe4.Layer {spec.format}, top {spec.top_k} of {spec.experts} experts, "
            f"{spec.hidden}x{spec.intermediate}, {self.backend} on {self.device}>"
        )


def load(path: str | os.PathLike[str], layer: int, device: object = "cpu", **options: Any) -> Layer:
    """Load one MoE layer of a checkpoint folder or a GGUF file. The options are Layer's."""
    return Layer(Checkpoint(path).layer(layer), device, **options)
