"""Humming's indexed GEMMs, between vLLM's kernels that group and combine tokens."""

import json
import math
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from humming.forward import humming_forward, may_process_input
from humming.schema import BaseWeightSchema, HummingInputSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation
from vllm.utils.humming import create_humming_locks

from ..cases import Setup
from ..implementation import NotOfferedError
from ..workload import COPIES, DEVICE, DISTINCT, Stack, rank_spec, spread
from .common import Peer

_COMPUTE = json.dumps(
    {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"}
)


@cache
def _tuning(config: Any, slots: int) -> tuple[int, str]:
    """The tile height and kernel of Humming's choice. Naming one saves compiling the rest."""
    choice = get_heuristics_config(config, shape_m=slots, gemm_type="indexed")
    return choice["block_shape"][0], json.dumps(choice)


class Humming(Peer):
    version = version("humming-kernels")

    def __init__(self, setup: Setup) -> None:
        spec = rank_spec(setup)
        if (setup.activations, spec.format) == ("fp8", "nvfp4"):
            raise NotOfferedError
        super().__init__(setup, spec)
        self.configs, self.copies = zip(
            *map(self._load, self.stacks(spec.intermediate)), strict=True
        )
        self.locks = create_humming_locks(DEVICE)
        self.activation_options = get_humming_activation(self.activation, self.activation_config)

    def _load(self, stack: Stack) -> tuple[Any, list[dict[str, torch.Tensor]]]:
        _, rows, byte_columns = stack.codes.shape
        tensors = {"weight": stack.codes, "weight_scale": stack.scales}
        dialect = {"quant_method": "mxfp4"}
        if self.experts.spec.format == "nvfp4":
            tensors["weight_scale_2"] = stack.global_scale
            dialect = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        if stack.bias is not None:
            tensors["bias"] = stack.bias
        schema, tensors = BaseWeightSchema.from_config(dialect).convert_humming(
            tensors=tensors,
            shape_n_stacks=[rows],
            shape_k_stacks=[2 * byte_columns],
            param_dtype=self.dtype,
            num_experts=DISTINCT,
        )
        inputs = HummingInputSchema()
        if self.setup.activations == "fp8":
            inputs = HummingInputSchema(
                a_dtype="float8e4m3", input_scale_dtype="float32", input_quant_mode="dynamic_token"
            )
        config, tensors = prepare_and_transform_humming_tensors(
            tensors,
            shape_n=rows,
            shape_k=2 * byte_columns,
            weight_schema=schema,
            input_schema=inputs,
            num_experts=DISTINCT,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=stack.bias is not None,
            torch_dtype=self.dtype,
        )
        count = self.experts.local
        copies = [{name: spread(t, count) for name, t in tensors.items()} for _ in range(COPIES)]
        return replace(config, num_experts=count), copies

    def forward(
        self, copy: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        spec = self.experts.spec
        slots = math.ceil(ids.numel() / self.setup.ep)
        groupings = {}
        for stage, config in enumerate(self.configs):
            height, tuning = _tuning(config, slots)
            if height not in groupings:
                groupings[height] = moe_align_block_size(
                    ids, height, spec.experts, self.expert_map, ignore_invalid_experts=True
                )
            sorted_ids, expert_ids, padded_slots = groupings[height]
            options = self.activation_options if stage else {}
            x, _, token_scales = may_process_input(config, x, **options)
            x = humming_forward(
                config,
                x,
                **self.copies[stage][copy],
                input_scale=token_scales,
                sorted_ids=sorted_ids,
                expert_ids=expert_ids,
                num_tokens_padded=padded_slots,
                locks=self.locks,
                top_k=1 if stage else spec.top_k,
                valid_shape_m=slots,
                compute_config=_COMPUTE,
                tuning_config=tuning,
            )
        return moe_fused_mul_sum(
            x.view(*ids.shape, -1), weights, topk_ids=ids, expert_map=self.expert_map
        )
