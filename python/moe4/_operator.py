"""An engine's call as the torch operator moe4::experts, for torch.compile to trace."""

from typing import Any

import torch

from moe4.engine import Engine

# An operator takes only tensors and plain values, so it is given its engine's name.
_engines: dict[str, Engine] = {}


def register(engine: Engine, options: dict[str, Any]) -> str:
    """The name is the same in every process, since compiled graphs are cached with it."""
    name = repr((engine.spec, engine.device, options))
    _engines[name] = engine
    return name


@torch.library.custom_op("moe4::experts", mutates_args=())
def experts(
    engine: str,
    packed: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    return _engines[engine](packed, x, ids, weights, expert_map=expert_map)


@experts.register_fake
def _(engine: str, packed: Any, x: Any, *routing: Any) -> Any:
    return x.new_empty(x.shape)
