"""moe4 as the experts of vLLM's modular kernel, which does the communication."""

import functools
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from moe4 import _operator
from moe4._serving import Plan, pack_layer
from moe4.engine import Engine
from moe4.errors import UnsupportedError


class Experts(mk.FusedMoEExpertsModular):
    """Takes tokens with their ids, and gives their weighted sums."""

    # Only vLLM's oracles ask these, and they never see this class.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None
    post_gemm2_hook = None

    def __init__(self, engine: Engine, plan: Plan, *args: Any) -> None:
        super().__init__(*args)
        self.engine = engine
        self.engine_name = _operator.register(engine, plan.options)

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Any, w1: Any, w2: Any, topk_ids: Any) -> tuple[int, ...]:
        spec = self.engine.spec
        return len(w1), a1.shape[-2], spec.intermediate, spec.hidden, spec.top_k

    def workspace_shapes(self, tokens: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        # The first workspace shares the output's memory.
        return (0,), self._scratch_shape(tokens), (tokens, self.engine.spec.hidden)

    def _scratch_shape(self, tokens: int) -> tuple[int]:
        if torch.compiler.is_compiling():
            return (0,)
        return (self.engine.scratch_bytes(tokens) // self.moe_config.in_dtype.itemsize + 1,)

    def apply(self, output: Any, hidden_states: Any, w1: Any, workspace2: Any, **rest: Any) -> None:
        if self.post_gemm2_hook is not None:
            raise UnsupportedError("this model changes each expert's output: set MOE4_ENABLE=0")
        routing = self._routing(**rest)
        if torch.compiler.is_compiling():  # On a GPU, vLLM hides the whole layer from it.
            output.copy_(_operator.experts(self.engine_name, w1, hidden_states, **routing))
        else:
            scratch = workspace2.view(torch.uint8)
            self.engine(w1, hidden_states, out=output, scratch=scratch, **routing)

    def _routing(
        self,
        topk_ids: Any,
        topk_weights: Any,
        expert_map: Any,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> dict[str, Any]:
        if apply_router_weight_on_input:  # vLLM has done so already.
            topk_weights = torch.ones_like(topk_weights)
        return {"ids": topk_ids, "weights": topk_weights, "expert_map": expert_map}


class BatchedExperts(Experts):
    """Takes a run of rows for each expert, and leaves the weighting to the exchange."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, tokens: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        experts = self.engine.local_experts
        output = experts, tokens, self.engine.spec.hidden
        return (0,), self._scratch_shape(experts * tokens), output

    def _routing(self, **rest: Any) -> dict[str, Any]:  # type: ignore[override]
        return {"counts": rest["expert_tokens_meta"].expert_num_tokens}


class _Method(FusedMoEMethodBase):
    """Overrides a stock method in all but its parameters, which vLLM's loaders know."""

    moe_kernel: Any
    plan: Plan

    supports_eplb = True
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    accepts_quantized_input = supports_pre_processed_weights = False

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        # Some exchanges take only certain widths.
        hidden, _ = FusedMoEMethodBase.maybe_roundup_sizes(self, *args, **kwargs)
        self.plan = replace(self.plan, spec=replace(self.plan.spec, hidden=hidden))
        return hidden, self.plan.spec.intermediate

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """With no scheme named, vLLM leaves the tokens unquantised."""
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        engine = pack_layer(layer, self.plan)
        if self.moe_kernel is not None:
            return
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        exchange = maybe_make_prepare_finalize(
            self.moe, config, layer._expert_routing_tables(), allow_new_interface=True
        )
        if exchange.activation_format == BatchedExperts.activation_format():
            limits = exchange.max_num_tokens_per_rank(), exchange.num_dispatchers()
            experts: Experts = BatchedExperts(engine, self.plan, self.moe, config, *limits)
        else:
            experts = Experts(engine, self.plan, self.moe, config)
        self.moe_kernel = mk.FusedMoEKernel(exchange, experts)

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **shared: Any) -> Any:
        return self.moe_kernel.apply(
            x,
            layer.moe4_packed,
            layer.moe4_packed,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )


@functools.cache
def _subclass(stock: type) -> type:
    """It keeps the name, since the loaders go by it."""
    return type(stock.__name__, (_Method, stock), {})


def adopt(method: Any, plan: Plan) -> Any:
    method.__class__ = _subclass(method.__class__)
    method.plan = plan
    # Models look at these to choose fast paths that read the stock kernels' weights.
    method.experts_cls = Experts
    method.mxfp4_backend = method.nvfp4_backend = None
    method.use_global_sf = False  # Input scales are of the local experts.
    return method
