"""Weights, batches, the float32 reference and the least work that a layer needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

import moe4

from .cases import Case, Setup

DEVICE = "cuda"
COPIES = 8  # Of the weights, as a model has layers: one copy would be served from the L2 cache.
# Expert e has the values of expert e % DISTINCT, in memory of its own, so that little is packed or
# dequantised. A prime keeps the check alive to ids that are off by a power of two.
DISTINCT = 7
CHECKED_TOKENS = 16  # Of each batch.
BLOCK = {"mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True)
class Stack:
    """One matrix of each distinct expert."""

    codes: torch.Tensor  # uint8 [DISTINCT, out, in / 2]
    scales: torch.Tensor  # uint8 [DISTINCT, out, in / block]
    global_scale: torch.Tensor  # float32 [DISTINCT]
    bias: torch.Tensor | None  # [DISTINCT, out]


@dataclass(frozen=True)
class Experts:
    spec: moe4.LayerSpec  # This rank's width, and every rank's experts.
    local: int  # This rank has the first so many.
    gate: Stack | None
    up: Stack
    down: Stack
    router: moe4.RouterWeights


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor  # [tokens, hidden]
    ids: torch.Tensor  # int32 [tokens, top_k]
    weights: torch.Tensor  # float32 [tokens, top_k]


def rank_spec(setup: Setup) -> moe4.LayerSpec:
    spec = moe4.model_spec(setup.model)
    block = BLOCK[spec.format]
    return replace(spec, intermediate=math.ceil(spec.intermediate / block / setup.tp) * block)


def random_experts(setup: Setup, spec: moe4.LayerSpec) -> Experts:
    """Random codes with scales that keep each product's variance near 1. Zeros would run faster."""
    rng = torch.Generator(DEVICE).manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=rng, dtype=torch.uint8, device=DEVICE)

    def normal(deviation: float, *shape: int) -> torch.Tensor:
        values = deviation * torch.randn(shape, generator=rng, device=DEVICE)
        return values.to(getattr(torch, setup.dtype))

    def stack(rows: int, columns: int) -> Stack:
        scale = 1 / (2.9 * math.sqrt(columns))  # Random codes have a deviation of 2.9.
        shape = (DISTINCT, rows, columns // BLOCK[spec.format])
        if spec.format == "mxfp4":  # Four octaves.
            middle = 127 + round(math.log2(scale))
            scales = integers(middle - 2, middle + 2, *shape)
            global_scale = torch.ones(DISTINCT, device=DEVICE)
        else:  # E4M3 from 64 to 240.
            scales = integers(0x68, 0x78, *shape)
            global_scale = torch.linspace(0.75, 1.25, DISTINCT, device=DEVICE) * scale / 150
        bias = normal(0.25, DISTINCT, rows) if spec.has_bias else None
        return Stack(integers(0, 256, DISTINCT, rows, columns // 2), scales, global_scale, bias)

    softmax = spec.routing.scoring == "softmax"
    return Experts(
        spec,
        local=spec.experts // setup.ep,
        gate=None if spec.activation.kind == "relu2" else stack(spec.intermediate, spec.hidden),
        up=stack(spec.intermediate, spec.hidden),
        down=stack(spec.hidden, spec.intermediate),
        router=moe4.RouterWeights(
            weight=normal(spec.hidden**-0.5, spec.experts, spec.hidden),
            logit_bias=normal(0.1, spec.experts) if spec.has_bias else None,
            selection_bias=None if softmax else normal(0.01, spec.experts).float(),
        ),
    )


def spread(distinct: torch.Tensor, experts: int) -> torch.Tensor:
    """A new tensor of this many experts, each laid out as the distinct ones are."""
    result = distinct.new_empty_strided((experts, *distinct.shape[1:]), distinct.stride())
    for part in result.split(DISTINCT):
        part.copy_(distinct[: len(part)])
    return result


@cache
def _routings(experts: int, top_k: int, tokens: int, zipf: bool) -> list[list[torch.Tensor]]:
    # Drawn on the CPU, so that every machine routes alike.
    rng = torch.Generator().manual_seed(tokens)
    result = []
    for _ in range(COPIES):
        if zipf:  # The largest of log(p) + Gumbel noise are draws from p without replacement.
            places = 1 + torch.randperm(experts, generator=rng)
            logits = -(torch.empty(tokens, experts).exponential_(generator=rng) * places).log()
        else:
            logits = torch.randn(tokens, experts, generator=rng)
        top, ids = logits.to(DEVICE).topk(top_k)
        result.append([ids.int(), top.softmax(-1)])
    return result


def batches(case: Case, spec: moe4.LayerSpec) -> list[Batch]:
    """One for each copy of the weights."""
    rng = torch.Generator(DEVICE).manual_seed(case.tokens)
    shape, dtype = (case.tokens, spec.hidden), getattr(torch, case.setup.dtype)
    return [
        Batch(torch.randn(shape, generator=rng, dtype=dtype, device=DEVICE), *routing)
        for routing in _routings(spec.experts, spec.top_k, case.tokens, case.zipf)
    ]


def least_work(case: Case, experts: Experts, work: Sequence[Batch]) -> tuple[float, float]:
    """The mean bytes and FLOPs of a layer that no implementation can avoid."""
    spec = experts.spec
    weights = (3 if experts.gate else 2) * spec.hidden * spec.intermediate
    counts = torch.stack([batch.ids.flatten().bincount(minlength=spec.experts) for batch in work])
    counts = counts[:, : experts.local].cpu()
    touched, slots = int(counts.count_nonzero()) / len(work), int(counts.sum()) / len(work)
    # A token that has no expert on this rank is written, but need not be read.
    read = sum(int((batch.ids < experts.local).any(1).sum()) for batch in work) / len(work)
    router = spec.experts * spec.hidden if case.router else 0
    traffic = touched * weights * (1 / 2 + 1 / BLOCK[spec.format])
    traffic += 2 * (read + case.tokens) * spec.hidden + 2 * router
    return traffic, 2 * (slots * weights + case.tokens * router)


def _multiply(x: torch.Tensor, stack: Stack, format: str) -> torch.Tensor:
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = magnitudes + [-magnitude for magnitude in magnitudes]
    pairs = torch.tensor([(low, high) for high in values for low in values], device=DEVICE)
    if format == "mxfp4":
        scales = (stack.scales.float() - 127).exp2()
    else:
        scales = stack.scales.view(torch.float8_e4m3fn).float()
    blocks = pairs[stack.codes.int()].view(*scales.shape, -1)
    matrices = (blocks * (scales * stack.global_scale[:, None, None])[..., None]).flatten(-2)
    product = x @ matrices.mT
    return product if stack.bias is None else product + stack.bias[:, None]


def relative_error(experts: Experts, work: Sequence[Batch], outs: Sequence[torch.Tensor]) -> float:
    """The relative L2 error against float32, on tokens from the first to the last of each batch."""
    tokens = len(work[0].x)
    sample = torch.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS), device=DEVICE).long()
    x, ids, weights, actual = (
        torch.cat([tensor[sample] for tensor in tensors])
        for tensors in zip(
            *((b.x, b.ids, b.weights, y) for b, y in zip(work, outs, strict=True)), strict=True
        )
    )
    format, rule = experts.spec.format, experts.spec.activation
    up = _multiply(x.float(), experts.up, format)
    if experts.gate is None:
        hidden = up.relu().square()
    else:
        gate = _multiply(x.float(), experts.gate, format).clamp(max=rule.limit)
        up = up.clamp(-rule.limit, rule.limit)
        hidden = gate * (rule.alpha * gate).sigmoid() * (up + rule.beta)
    each = _multiply(hidden, experts.down, format)  # [DISTINCT, tokens, hidden]
    slots = each[ids.long() % DISTINCT, torch.arange(len(x), device=DEVICE)[:, None]]
    expected = (slots * (weights * (ids < experts.local))[..., None]).sum(1)
    return float((actual - expected).norm() / expected.norm())
