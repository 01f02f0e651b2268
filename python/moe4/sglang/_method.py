"""moe4 as the quantisation method of SGLang's FusedMoE."""

import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils.device import is_cuda

from moe4._hosting import GateOrder, refuse_any
from moe4._serving import (
    COMPRESSED_MXFP4,
    COMPRESSED_NVFP4,
    MODELOPT,
    Dialect,
    Plan,
    decide,
    pack_layer,
    rank_width,
)
from moe4.errors import UnsupportedError
from moe4.spec import Activation, LayerSpec

_DEEPSEEK_V4 = Dialect("mxfp4", scales="weight_scale_inv")
# By the exact name of the stock method, or of its scheme.
_DIALECTS = {
    "Mxfp4MoEMethod": Dialect("mxfp4", bias="weight_bias"),
    "Mxfp4MarlinMoEMethod": _DEEPSEEK_V4,
    "Mxfp4HummingMoEMethod": _DEEPSEEK_V4,
    "Mxfp4FlashinferCutlassMoEMethod": _DEEPSEEK_V4,
    "Mxfp4FlashinferTrtllmMoEMethod": _DEEPSEEK_V4,
    "ModelOptNvFp4FusedMoEMethod": MODELOPT,
    "CompressedTensorsW4A4Nvfp4MoE": COMPRESSED_NVFP4,
    "CompressedTensorsW4A16Nvfp4MoE": COMPRESSED_NVFP4,
    "CompressedTensorsW4A16Mxfp4MoE": COMPRESSED_MXFP4,
}


class Method(FusedMoEMethodBase):
    """It names no runner, so SGLang gives it plain routing, with local ids and -1 for the rest."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def create_weights(self, layer: Any, weight_loader: Any, **_: Any) -> None:
        """The stock methods pad and order their parameters to suit their own kernels."""
        spec, dialect = self.plan.spec, self.plan.dialect

        def add(name: str, shape: tuple[int, ...], dtype: Any, kind: str, fill: int = 0) -> None:
            values = torch.full((self.plan.local_experts, *shape), fill, dtype=dtype)
            parameter = torch.nn.Parameter(values, requires_grad=False)
            parameter.weight_loader, parameter.quant_method = weight_loader, kind
            layer.register_parameter(name, parameter)

        # The loaders convert values, so these must be the checkpoint's own types.
        codes, scales = torch.uint8, torch.float8_e4m3fn if spec.format == "nvfp4" else torch.uint8
        if dialect == _DEEPSEEK_V4:
            codes, scales = torch.int8, torch.float8_e8m0fnu
        parts = (2,) if layer.moe_runner_config.is_gated else ()
        for prefix, rows, columns, scalars in [
            ("w13_", math.prod(parts) * spec.intermediate, spec.hidden, parts),
            ("w2_", spec.hidden, spec.intermediate, ()),
        ]:
            add(prefix + dialect.codes, (rows, columns // 2), codes, "block")
            add(prefix + dialect.scales, (rows, columns // dialect.block), scales, "block", 1)
            if spec.has_bias:
                add(prefix + dialect.bias, (rows,), torch.bfloat16, "block")
            for name in filter(None, [dialect.global_scale, dialect.input_scale]):
                add(prefix + name, scalars, torch.float32, "tensor", 1)
        # This makes SGLang refuse an update before it has changed anything.
        layer._derived_weight_cache_error = "moe4 cannot update weights here: set MOE4_ENABLE=0"

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def process_weights_after_loading(self, layer: Any) -> None:
        self.engine = pack_layer(layer, self.plan)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing = dispatch_output.topk_output
        weights, scale = routing.topk_weights, self.moe_runner_config.routed_scaling_factor
        if scale not in (None, 1):  # In vLLM this is the router's job.
            weights = weights * scale
        x = dispatch_output.hidden_states
        return StandardCombineInput(self.engine(layer.moe4_packed, x, routing.topk_ids, weights))


def _activation_of(config: Any) -> Activation:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    match config.activation, config.is_gated:
        case "silu", True if alpha is not None:
            beta = 1.0 if config.gemm1_beta is None else config.gemm1_beta
            return Activation("swiglu", alpha, beta, limit or math.inf)
        case "silu", True if limit is None:
            return Activation(limit=config.swiglu_limit or math.inf)
        case "situ", True if alpha and limit:
            return Activation("situ", alpha, limit)
        case "relu2", False:
            return Activation("relu2")
    raise UnsupportedError(f"it lacks this layer's activation: {config.activation}, limit {limit}")


def _plan(layer: Any, dialect: Dialect) -> Plan:
    config, settings, lora = layer.moe_runner_config, context.get_exec(), context.get_lora()
    runner, offload = moe.get_moe_runner_backend(), settings.offload
    refuse_any(
        {
            "SGLang is not on an NVIDIA GPU": not is_cuda(),
            f"--moe-runner-backend is {runner.value}": not runner.is_auto()
            and moe.is_moe_runner_backend_explicit(runner),
            "it has no --moe-a2a-backend": not moe.get_moe_a2a_backend().is_none(),
            "it has no LoRA": lora.enable_lora or lora.lora_paths,
            "it is not tested with --enable-memory-saver": settings.features.enable_memory_saver,
            "it does not offload weights": offload.cpu_offload_gb > 0
            or offload.offload_group_size > 0
            or settings.moe.enable_paged_experts
            or settings.moe.kt_weight_path,
            "it always sums the experts' outputs": config.no_combine or config.no_combine_rows,
            f"it takes 16-bit tokens, not {config.params_dtype}": config.params_dtype.itemsize != 2,
        }
    )
    activation = _activation_of(config)
    is_oai = activation.kind == "swiglu" and config.gemm1_alpha is not None
    order: GateOrder = "interleaved" if is_oai and config.gate_up_interleaved else "first"
    spec = LayerSpec(
        dialect.format,
        config.num_experts,
        config.top_k,
        layer.hidden_size_unpadded,
        rank_width(config.intermediate_size_per_partition, dialect, order),
        activation,
        has_bias=layer.with_bias,
        weights_on_input=config.apply_router_weight_on_input,
    )
    schedule = context.get_schedule()
    return Plan(
        dialect,
        spec,
        order,
        torch.get_default_device().type,
        config.num_local_experts,
        bool(settings.deterministic.enable_deterministic_inference),
        max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens,
    )


def replacement_for(
    stock: Any, config: Any, layer: Any, log: Callable[[str], None]
) -> Method | None:
    name = type(getattr(layer, "scheme", None) or stock).__name__
    dialect = _DIALECTS.get(name)
    if name == "Fp8MoEMethod" and config.is_fp4_experts and not config.dequant_fp4_to_fp8:
        dialect = _DEEPSEEK_V4
    plan = dialect and decide(lambda: _plan(layer, dialect), None, log)
    if not plan:
        return None
    layer.scheme = None
    return Method(plan)
