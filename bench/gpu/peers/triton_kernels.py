"""The matmul_ogs of the triton_kernels that vLLM bundles."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
import triton
import triton.language as tl
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as vllm_moe
from vllm.model_executor.layers.fused_moe.utils import remap_topk_to_local
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

# isort: split
# vLLM has now made its copy importable under this name.
from triton_kernels.matmul_ogs import FlexCtx, FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.routing import routing, routing_from_bitmatrix
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor import Bitmatrix, Storage, Tensor
from triton_kernels.topk import topk

from ..cases import Case, Setup
from ..implementation import NotOfferedError
from ..timing import Call
from ..workload import COPIES, Batch, Stack, rank_spec, spread
from .common import Peer, round_up


# vLLM fuses only gpt-oss's activation. These give the other models the same advantage.
@triton.jit
def _swiglu(products: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(products, (products.shape[0], products.shape[1] // 2, 2)))
    gate = tl.minimum(gate, limit)
    return gate * tl.sigmoid(gate) * tl.maximum(tl.minimum(up, limit), -limit)


@triton.jit
def _relu2(products: tl.tensor) -> tl.tensor:
    positive = tl.maximum(products, 0.0)
    return positive * positive


def _group(ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Any:
    """As vLLM's make_routing_data, whose blocks of 512 tokens add 100 µs with 256 experts."""
    (tokens, top_k), words, block = ids.shape, triton.cdiv(experts, 32), 8
    bits = ids.new_empty((tokens, words), dtype=torch.uint32)
    launch = vllm_moe.pack_bitmatrix[(triton.cdiv(tokens, block),)]
    launch(bits, ids, tokens, words, top_k, BLOCK_SIZE_M=block, BLOCK_SIZE_K=32)
    matrix = Bitmatrix(bits, shape=[tokens, 32 * words], shape_max=[tokens, None])
    return routing_from_bitmatrix(matrix, weights, ids, experts, top_k)


class TritonKernels(Peer):
    """It has no NVFP4, so it runs MXFP4 of the same shape, which is 5.6% fewer bytes."""

    version = (
        f"{vllm_moe.triton_kernels_version} in vLLM {version('vllm')}, Triton {triton.__version__}"
    )

    def __init__(self, setup: Setup) -> None:
        if setup.activations == "fp8" or setup.dtype == "float16":
            raise NotOfferedError
        spec = replace(rank_spec(setup), format="mxfp4")
        super().__init__(setup, spec)
        stacks = self.stacks(round_up(spec.intermediate, 64), interleaved=True)
        self.copies = list(zip(*map(self._load, stacks), strict=True))
        rule = spec.activation
        if rule.kind == "relu2":
            self.fused = FusedActivation(FnSpecs("relu2", _relu2, ()), (), 1)
        elif rule.beta:
            specs = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))
            self.fused = FusedActivation(specs, (rule.alpha, rule.limit), 2)
        else:
            self.fused = FusedActivation(
                FnSpecs("plain_swiglu", _swiglu, ("limit",)), (rule.limit,), 2
            )

    def _load(self, stack: Stack) -> list[dict[str, Any]]:
        count = self.experts.local

        def copied(tensor: Any) -> Any:
            storage = Storage(spread(tensor.storage.data, count), tensor.storage.layout)
            return Tensor(storage, tensor.dtype, [count, *tensor.shape[1:]])

        codes, flex, scales = _swizzle_mxfp4(stack.codes, stack.scales)
        return [
            {
                "w": copied(codes),
                "bias": None if stack.bias is None else spread(stack.bias.float(), count),
                "precision_config": PrecisionConfig(
                    weight_scale=copied(scales), flex_ctx=FlexCtx(rhs_data=flex)
                ),
            }
            for _ in range(COPIES)
        ]

    @property
    def _has_own_router(self) -> bool:
        spec = self.experts.spec
        return spec.routing.scoring == "softmax" and self.setup.ep == 1

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._has_own_router:
            return super().route(x)
        weights, ids, _ = topk(self.logits(x), self.experts.spec.top_k)
        return ids.int(), weights.float()

    def _run(
        self, copy: int, x: torch.Tensor, groups: Any, gather: Any, scatter: Any
    ) -> torch.Tensor:
        up, down = self.copies[copy]
        hidden = matmul_ogs(
            x, **up, routing_data=groups, gather_indx=gather, fused_activation=self.fused
        )
        return matmul_ogs(
            hidden, **down, routing_data=groups, scatter_indx=scatter, gammas=groups.gate_scal
        )

    def forward(
        self, copy: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        if self.expert_map is not None:
            ids = remap_topk_to_local(ids, self.expert_map)
            weights = weights.where(ids >= 0, -1)
        return self._run(copy, x, *_group(ids.short(), weights.bfloat16(), self.experts.local))

    def bind(self, case: Case, copy: int, batch: Batch) -> Call:
        if case.router and self._has_own_router:
            top_k = self.experts.spec.top_k
            return lambda: self._run(copy, batch.x, *routing(self.logits(batch.x), top_k))
        # Its own router would give these types, so converting to them is not timed.
        return super().bind(case, copy, Batch(batch.x, batch.ids.short(), batch.weights.bfloat16()))

    def detail(self, case: Case) -> str:
        return "as MXFP4" if rank_spec(self.setup).format == "nvfp4" else ""
