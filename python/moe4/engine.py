"""The kernels alone, for hosts that own the packed weights."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from moe4 import _native
from moe4._arrays import Tensor, framework_for, library_of
from moe4.errors import TuningWarning
from moe4.spec import LayerSpec, Precision, describe
from moe4.weights import RouterWeights, Weights


class TacticChoice(NamedTuple):
    name: str
    origin: Literal["default", "tuned", "nearest"]


class TunedBucket(NamedTuple):
    tokens: int
    tactic: str
    default_tactic: str
    microseconds: dict[str, float]  # Empty if it was tuned before, or has one candidate.


class TuneReport(NamedTuple):
    buckets: list[TunedBucket]
    seconds: float


def _warn(messages: Iterable[bytes]) -> None:
    for message in messages:
        warnings.warn(message.decode(errors="backslashreplace"), TuningWarning, stacklevel=4)


class Engine:
    """The kernels for one spec on one device. It holds no weights, so equal layers can share one.

    `spec.intermediate` is this rank's width, and `local_experts` of `spec.experts` are here.
    """

    def __init__(
        self,
        spec: LayerSpec,
        device: object = "cpu",
        *,
        local_experts: int | None = None,
        activations: Precision = "bf16",
        backend: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        info = describe(device)
        options = _native.engine_options(activations, backend, batch_invariant)
        count = spec.experts if local_experts is None else local_experts
        self._adopt(_native.make_engine(spec, count, info, framework_for(info), options))

    def _adopt(self, native: Any) -> Self:
        self._native = native
        self.spec: LayerSpec = native.spec
        self.device: str = native.device
        self.backend: str = native.backend
        self.local_experts: int = native.local_experts
        self.expert_bytes: int = native.expert_bytes
        _warn(_native.take_cache_warnings(native))
        return self

    def pack(self, weights: Weights, packed: Tensor) -> None:
        """Write each expert of `weights` to the row of `packed` that its id names, and wait.

        `packed` is contiguous uint8 [local_experts, expert_bytes], aligned to 64 bytes. A row is
        all of one expert's state, so the caller may move or reorder rows between calls.
        """
        self._native.pack(weights._native, weights.ids, packed)

    def __call__(
        self,
        packed: Tensor,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        counts: Tensor | None = None,
        expert_map: Tensor | None = None,
        first_expert: int = 0,
        out: Tensor | None = None,
        scratch: Tensor | None = None,
        tactic: str | None = None,
    ) -> Tensor:
        """As Layer's call when the caller has routed.

        `expert_map`, int32 [experts] on the device, gives each global id's row or -1. Without it,
        row 0 has the id `first_expert`.
        """
        library = library_of("x", x)
        if out is None:
            out = library.empty_like(x) if counts is None else library.zeros_like(x)
        self._native.run(
            packed, x, ids, weights, counts, expert_map, first_expert, out, scratch, tactic
        )
        return library.forbid_backward(out, x, weights)

    def scratch_bytes(self, tokens: int) -> int:
        """Enough for any call of at most this many tokens, with any tactic."""
        return int(self._native.scratch_bytes(tokens))

    def tactics(self, tokens: int) -> list[str]:
        """The tactics that can serve this many tokens, the expected fastest first."""
        return list(self._native.tactics(tokens))

    def tactic_for(self, tokens: int) -> TacticChoice:
        """Which tactic a call of this size gets, and why."""
        return TacticChoice(*self._native.tactic_for(tokens))

    def tune(
        self,
        packed: Tensor,
        max_tokens: int | None = None,
        *,
        budget: float = 30.0,
        again: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> TuneReport:
        """Time the tactics on these weights, from 1 token up to `max_tokens` (0 or None: 8192).

        The choices serve every equal engine in this process and, through the cache, later ones.
        Tuning stops near `budget` seconds, and skips what is tuned already unless `again`.
        `progress(done, total)` replaces the bar that a terminal gets.
        """
        buckets, seconds, problems = _native.tune(
            self._native, packed, max_tokens or 0, budget, again, progress
        )
        _warn(problems)
        return TuneReport([TunedBucket(*bucket) for bucket in buckets], seconds)

    @property
    def tuned_tactics(self) -> dict[int, str]:
        """Each tuned bucket's tactic. Assign one rank's to the others to make them all agree."""
        return dict(_native.tuned_tactics(self._native))

    @tuned_tactics.setter
    def tuned_tactics(self, tactics: Mapping[int, str]) -> None:
        _native.set_tuned_tactics(self._native, dict(tactics))


class Router:
    """Chooses each token's experts and their weights, with FP32 logits and ties to the lower id."""

    def __init__(self, engine: Engine, weights: RouterWeights | None = None) -> None:
        source = Weights(engine.spec, router=weights)
        self._adopt(_native.make_router(engine._native, source._native), engine.spec)

    def _adopt(self, native: Any, spec: LayerSpec) -> Self:
        self._native = native
        self._spec = spec
        return self

    def __call__(
        self,
        x: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """int32 ids and float32 weights, both [tokens, top_k], from an input or logits."""
        like: Tensor = x if logits is None else logits
        library = library_of("the router's input", like)
        shape = (*like.shape[:-1], self._spec.top_k)
        ids, weights = library.empty(like, shape, "int32"), library.empty(like, shape, "float32")
        self._native.route(x, logits, token_ids, ids, weights)
        return ids, library.forbid_backward(weights, like)

    def update(self, weights: RouterWeights) -> None:
        """Replace the weights in place by others of the same shapes and types."""
        source = Weights(self._spec, router=weights)
        self._native.update(source._native)
