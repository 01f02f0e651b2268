"""Marlin, through vLLM's fused_marlin_moe."""

from importlib.metadata import version
from types import SimpleNamespace

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

from ..cases import Setup
from ..implementation import NotOfferedError
from ..workload import COPIES, DISTINCT, rank_spec, spread
from .common import Peer, round_up


class Marlin(Peer):
    version = f"vLLM {version('vllm')}"

    def __init__(self, setup: Setup) -> None:
        spec = rank_spec(setup)
        if setup.activations == "fp8" or (spec.format, setup.dtype) == ("mxfp4", "float16"):
            raise NotOfferedError
        super().__init__(setup, spec)
        layer = SimpleNamespace(
            params_dtype=self.dtype,
            num_experts=DISTINCT,
            hidden_size=spec.hidden,
            intermediate_size_per_partition=spec.intermediate,
        )
        if spec.format == "mxfp4":
            self.width = round_up(spec.hidden, 256)
            up, down = self.stacks(round_up(spec.intermediate, 128))
            names = ("w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2")
            tensors = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
                layer, up.codes, down.codes, up.scales, down.scales, up.bias, down.bias
            )
        else:
            up, down = self.stacks(spec.intermediate)
            names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
            tensors = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(
                layer,
                *(up.codes, up.scales.view(torch.float8_e4m3fn), up.global_scale),
                *(down.codes, down.scales.view(torch.float8_e4m3fn), down.global_scale),
                is_act_and_mul=self.experts.gate is not None,
            )
        present = {name: t for name, t in zip(names, tensors, strict=True) if t is not None}
        self.copies = [
            {"bias1": None, "bias2": None}
            | {name: spread(tensor, self.experts.local) for name, tensor in present.items()}
            for _ in range(COPIES)
        ]
        self.locks = marlin_utils.marlin_make_workspace_new(
            up.codes.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM
        )

    def forward(
        self, copy: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        return fused_marlin_moe(
            x,
            **self.copies[copy],
            topk_weights=weights,
            topk_ids=ids,
            quant_type_id=scalar_types.float4_e2m1f.id,
            global_num_experts=self.experts.spec.experts,
            activation=self.activation,
            activation_config=self.activation_config,
            # With an expert map, the default sum is this one already.
            moe_sum=None if self.setup.ep > 1 else _sum_slots,
            expert_map=self.expert_map,
            workspace=self.locks,
        )


def _sum_slots(slots: torch.Tensor, out: torch.Tensor, *routing: object) -> torch.Tensor:
    ops.moe_sum(slots, out)
    return out
