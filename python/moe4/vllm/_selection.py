"""Which of vLLM's layers moe4 takes."""

import contextlib
import functools
import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moe4._hosting import GateOrder, refuse_any
from moe4._serving import (
    COMPRESSED_MXFP4,
    COMPRESSED_NVFP4,
    MODELOPT,
    Dialect,
    Plan,
    decide,
    rank_width,
)
from moe4.errors import UnsupportedError
from moe4.spec import Activation, LayerSpec
from moe4.vllm._method import Experts, adopt

_DIALECTS = {
    "GptOssMxfp4MoEMethod": Dialect("mxfp4"),
    "Mxfp4MoEMethod": Dialect("mxfp4"),
    "MarlinMxfp4MoEMethod": Dialect("mxfp4"),
    "PackedMxfp4MoEMethod": COMPRESSED_MXFP4,
    "QuarkOCP_MX_MoEMethod": Dialect("mxfp4"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": COMPRESSED_MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": COMPRESSED_MXFP4,
    "INCMxfp4MoEMethod": COMPRESSED_MXFP4,
    "ModelOptNvFp4FusedMoE": MODELOPT,
    "QuarkNvfp4MoEMethod": replace(MODELOPT, input_scale="input_scale_2"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": COMPRESSED_NVFP4,
}
_LAYERS = {"RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"}
# These models' own code reaches into the stock kernels.
_INTRUSIVE_MODELS = ("ergo", "muse_spark", "nemotron_shortcut")
_EXCHANGES = {"allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency", "nixl_ep"}


def _dialect_of(method: Any) -> Dialect | None:
    if str(getattr(method, "weight_dtype", "")).startswith("mxfp6"):
        return None
    names = (base.__name__ for base in type(method).__mro__)
    return next((_DIALECTS[name] for name in names if name in _DIALECTS), None)


def _activation_of(moe: Any) -> Activation:
    limit = math.inf if moe.swiglu_limit is None else moe.swiglu_limit
    match moe.activation.value:
        case "silu" if moe.swiglu_alpha is None and moe.swiglu_beta is None:
            return Activation(limit=limit)
        case "swigluoai":
            return Activation(alpha=1.702, beta=1.0, limit=7.0)
        case "swigluoai_uninterleave":
            return Activation("swiglu", moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0, limit)
        case "situ" if moe.activation_situ_linear_beta is not None:
            return Activation("situ", moe.activation_situ_beta, moe.activation_situ_linear_beta)
        case "gelu_tanh":
            return Activation("geglu")
        case "relu2_no_mul":
            return Activation("relu2")
    raise UnsupportedError(f"it lacks this layer's activation, {moe.activation.value}")


def _plan(layer: Any, method: Any, dialect: Dialect) -> Plan:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    device, model = torch.device(moe.device).type, config.model_config.hf_config.model_type
    refuse_any(
        {
            f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
            "it has no LoRA": moe.is_lora_enabled,
            "it is not tested with sleep mode": config.model_config.enable_sleep_mode,
            "it does not offload weights": offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size,
            "VLLM_STRICT_QUANT_SCHEME is set": getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False),
            # A subclass that a model defines may compute something of its own.
            f"it does not know {type(method).__name__}": type(method).__name__ not in _DIALECTS,
            f"it does not know {type(layer).__name__}": type(layer).__name__ not in _LAYERS,
            f"it does not know {model}": model.startswith(_INTRUSIVE_MODELS),
            f"it does not know --all2all-backend {parallel.all2all_backend}": (
                parallel.use_all2all_kernels and parallel.all2all_backend not in _EXCHANGES
            ),
            "it does not fuse shared experts": layer.expert_map_manager.num_fused_shared_experts,
            "it does not read compressed scales": getattr(method, "csf_scales", False),
            "it has no elastic parallelism": config.parallel_config.enable_elastic_ep,
            f"it takes 16-bit tokens, not {moe.in_dtype}": device != "cpu"
            and moe.in_dtype.itemsize != 2,
        }
    )
    order: GateOrder = "interleaved" if moe.activation.value == "swigluoai" else "first"
    spec = LayerSpec(
        dialect.format,
        moe.num_experts,
        moe.experts_per_token,
        moe.hidden_dim,
        rank_width(moe.intermediate_size_per_partition, dialect, order),
        _activation_of(moe),
        has_bias=moe.has_bias,
    )
    return Plan(
        dialect,
        spec,
        order,
        device,
        moe.num_local_experts,
        bool(envs.VLLM_BATCH_INVARIANT),
        config.scheduler_config.max_num_batched_tokens,
    )


def _has_nvcc() -> bool:
    from torch.utils.cpp_extension import CUDA_HOME

    return bool(CUDA_HOME) and os.path.exists(f"{CUDA_HOME}/bin/nvcc")


def _missing_compiler(method: Any) -> str | None:
    backend = getattr(method, "mxfp4_backend", None) or getattr(method, "nvfp4_backend", None)
    name = getattr(backend, "name", "")
    compiles = name.startswith("DEEPGEMM") or (
        name.startswith("FLASHINFER") and not importlib.util.find_spec("flashinfer_jit_cache")
    )
    if compiles and not _has_nvcc():
        return f"vLLM's choice, {name}, needs nvcc"
    return None


@contextlib.contextmanager
def _without_oracles() -> Iterator[None]:
    """Each stock constructor asks an oracle for a kernel, by a name in its own module."""
    backends = {"mxfp4": Mxfp4MoeBackend, "nvfp4": NvFp4MoeBackend}
    with contextlib.ExitStack() as patches:
        for path, module in list(sys.modules.items()):
            if not path.startswith("vllm.model_executor.layers.quantization."):
                continue
            for name in list(vars(module)):
                if match := re.fullmatch(r"select_\w*(mxfp4|nvfp4)_moe_backend", name):
                    choice = backends[match[1]].EMULATION, Experts
                    patches.enter_context(mock.patch.object(module, name, return_value=choice))
        yield


def install(log: Callable[[str], None]) -> None:
    """vLLM's registries are closed, and gpt-oss's subclass escapes `register_oot`."""
    stock_method = RoutedExperts._get_quant_method
    if getattr(stock_method, "asks_moe4", False):
        return

    @functools.wraps(stock_method)
    def get_quant_method(layer: Any, *args: Any, **kwargs: Any) -> Any:
        failure = None
        try:
            method = stock_method(layer, *args, **kwargs)
        except (NotImplementedError, ValueError) as error:
            failure = error
            with _without_oracles():
                method = stock_method(layer, *args, **kwargs)
        if dialect := _dialect_of(method):
            trouble = "vLLM has no kernel for them here" if failure else _missing_compiler(method)
            if plan := decide(lambda: _plan(layer, method, dialect), trouble, log):
                return adopt(method, plan)
        if failure:
            raise failure
        return method

    vars(get_quant_method)["asks_moe4"] = True
    RoutedExperts._get_quant_method = get_quant_method
