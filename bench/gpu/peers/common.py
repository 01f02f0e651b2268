"""What vLLM does around each of its kernels: fused and padded weights, and the router."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation

import moe4

from ..cases import Case, Setup
from ..timing import Call
from ..workload import BLOCK, DEVICE, Batch, Stack, random_experts


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _padded(stack: Stack, rows: int, columns: int, block: int) -> Stack:
    def grown(tensor: torch.Tensor, width: int) -> torch.Tensor:
        return torch.nn.functional.pad(
            tensor, (0, width - tensor.shape[2], 0, rows - tensor.shape[1])
        )

    bias = None if stack.bias is None else grown(stack.bias[..., None], 1)[..., 0]
    codes, scales = grown(stack.codes, columns // 2), grown(stack.scales, columns // block)
    return replace(stack, codes=codes, scales=scales, bias=bias)


def _fused(gate: Stack, up: Stack, interleaved: bool) -> Stack:
    def joined(*parts: torch.Tensor) -> torch.Tensor:
        return torch.stack(parts, 2).flatten(1, 2) if interleaved else torch.cat(parts, 1)

    bias = None if gate.bias is None else joined(gate.bias, up.bias)
    codes, scales = joined(gate.codes, up.codes), joined(gate.scales, up.scales)
    return replace(up, codes=codes, scales=scales, bias=bias)  # The two share a global scale.


class Peer(ABC):
    """The part of an Implementation that the peers share."""

    def __init__(self, setup: Setup, spec: moe4.LayerSpec) -> None:
        self.setup = setup
        self.dtype = getattr(torch, setup.dtype)
        self.experts = random_experts(setup, spec)
        self.width = spec.hidden  # Of the tokens that `forward` takes.
        self.expert_map = None
        if setup.ep > 1:
            ids = torch.arange(spec.experts, dtype=torch.int32, device=DEVICE)
            self.expert_map = ids.where(ids < self.experts.local, -1)
        rule = spec.activation
        gated = MoEActivation.SWIGLUOAI if rule.beta else MoEActivation.SILU
        self.activation = gated if self.experts.gate else MoEActivation.RELU2_NO_MUL
        limit = rule.limit if rule.limit < float("inf") else None
        self.activation_config = ApplyMoEActivationConfig(limit, rule.alpha, rule.beta)

    def stacks(self, intermediate: int, interleaved: bool = False) -> tuple[Stack, Stack]:
        """Gate and up as one matrix, and down, padded with zeros to `width` and `intermediate`."""
        experts, block = self.experts, BLOCK[self.experts.spec.format]
        first = _padded(experts.up, intermediate, self.width, block)
        if experts.gate:
            gate = _padded(experts.gate, intermediate, self.width, block)
            first = _fused(gate, first, interleaved or self.activation == MoEActivation.SWIGLUOAI)
        return first, _padded(experts.down, self.width, intermediate, block)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        router = self.experts.router
        return torch.nn.functional.linear(x, router.weight, router.logit_bias)

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        top_k, rule = self.experts.spec.top_k, self.experts.spec.routing
        if rule.scoring == "softmax":
            weights = x.new_empty((len(x), top_k), dtype=torch.float32)
            ids, unused = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
            ops.topk_softmax(weights, ids, unused, self.logits(x), rule.renormalize)
        else:
            weights, ids = ops.grouped_topk(
                self.logits(x),
                rule.groups,
                rule.top_groups,
                top_k,
                rule.renormalize,
                rule.scale,
                self.experts.router.selection_bias,
                scoring_func=1,  # Sigmoid.
            )
        return ids, weights

    @abstractmethod
    def forward(
        self, copy: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor: ...

    def bind(self, case: Case, copy: int, batch: Batch) -> Call:
        # Padding the tokens is not timed, although vLLM does it in every call.
        hidden = self.experts.spec.hidden
        x = torch.nn.functional.pad(batch.x, (0, self.width - hidden))
        if case.router:
            return lambda: self.forward(copy, x, *self.route(batch.x))[:, :hidden]
        return lambda: self.forward(copy, x, batch.ids, batch.weights)[:, :hidden]

    def detail(self, case: Case) -> str:
        return ""
