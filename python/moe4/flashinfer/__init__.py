"""FlashInfer's `cutlass_fused_moe` for FP4 weights, with its arguments and layouts."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe4.errors import InvalidArgumentError, UnsupportedError
from moe4.flashinfer._layer import ActivationType, packed_layer
from moe4.flashinfer._prepared import Contents, contents_of, prepare

__all__ = [
    "ActivationType",
    "autotune",
    "cutlass_fused_moe",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
    "preprocess_moe_weights_for_sm90_mixed_gemm_humming",
]

_tuning = contextvars.ContextVar("tuning", default=False)


def _expect_defaults(**pairs: tuple[Any, Any]) -> None:
    for name, (value, default) in pairs.items():
        if value is not default and (isinstance(value, Tensor) or value != default):
            shown = "given" if isinstance(value, Tensor) else repr(value)
            raise UnsupportedError(f"{name} is {shown}, but moe4 takes only {default!r}")


@contextlib.contextmanager
def autotune(tune_mode: bool = True, **unsupported: Any) -> Iterator[None]:
    """Calls inside tune up to their `tune_max_num_tokens`. moe4 keeps a cache of its own."""
    _expect_defaults(**{name: (value, None) for name, value in unsupported.items()})
    token = _tuning.set(tune_mode)
    try:
        yield
    finally:
        _tuning.reset(token)


def interleave_moe_weights_for_sm90_mixed_gemm(weight: Tensor, quant_type: str = "fp4") -> Tensor:
    """Prepare MXFP4 or NVFP4 codes, uint8 [experts, out, in / 2]."""
    if quant_type not in ("fp4", "fp4_fp8"):
        raise UnsupportedError(f"quant_type is {quant_type!r}, but must be 'fp4' or 'fp4_fp8'")
    return prepare("weight", weight)


def interleave_moe_scales_for_sm90_mixed_gemm(scales: Tensor, group_size: int = 32) -> Tensor:
    """Prepare MXFP4 scales, uint8 [experts, out, in / 32]."""
    _expect_defaults(group_size=(group_size, 32))
    return prepare("scales", scales)


def preprocess_moe_weights_for_sm90_mixed_gemm_humming(
    weight: Tensor, raw_scale: Tensor, max_range: int = 11, *, interleave: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Prepare MXFP4 codes and scales for FP8 activations. The residual scales are all 1."""
    _expect_defaults(max_range=(max_range, 11), interleave=(interleave, True))
    residual = weight.new_ones(len(weight), dtype=torch.float32)
    return prepare("weight", weight), prepare("raw_scale", raw_scale), residual


def _read_scales(
    quant_scales: Sequence[Tensor], mxfp4: bool, fp8: bool
) -> tuple[dict[str, Contents], dict[str, Any]]:
    """Names the list's entries, and parts the prepared from the plain."""
    if fp8:
        names = ["fc1 scales", "fc1 residual", "reserved", "fc2 scales", "fc2 residual"]
    elif mxfp4:
        names = ["fc1 scales", "fc2 scales"]
    else:
        names = ["fc1 input scale", "fc1 scales", "fc1 output scale"]
        names += ["fc2 input scale", "fc2 scales", "fc2 output scale"]
    if len(quant_scales) != len(names):
        raise InvalidArgumentError(
            f"quant_scales has {len(quant_scales)} entries, but with use_w4_group_scaling={mxfp4} "
            f"it must have {', '.join(names)}"
        )
    plain = dict(zip(names, quant_scales, strict=True))
    plain.pop("reserved", None)
    helper = "interleave_moe_scales_for_sm90_mixed_gemm"
    prepared = ["fc1 scales", "fc2 scales"] if mxfp4 else []
    return {name: contents_of(name, plain.pop(name), helper) for name in prepared}, plain


def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor],
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: list[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
    backend: str = "cutlass",
    **unsupported: Any,
) -> list[Tensor]:
    """Returns a list of the output alone. The first call with a set of weights packs them.

    `enable_pdl`, `use_fused_finalize` and `swizzled_input_sf` change nothing: launches are safe
    beside any kernel, sums are deterministic, and the input is unquantised.
    """
    _expect_defaults(
        input_sf=(input_sf, None),
        output_dtype=(output_dtype, input.dtype),
        cluster_size=(cluster_size, 1),
        cluster_rank=(cluster_rank, 0),
        enable_alltoall=(enable_alltoall, False),
        use_deepseek_fp8_block_scale=(use_deepseek_fp8_block_scale, False),
        use_mxfp8_act_scaling=(use_mxfp8_act_scaling, False),
        min_latency_mode=(min_latency_mode, False),
        use_packed_weights=(use_packed_weights, False),
        profile_ids=(profile_ids, None),
        backend=(backend, "cutlass"),
        **{name: (value, None) for name, value in unsupported.items()},
    )
    for name, rank, size in (("tp", tp_rank, tp_size), ("ep", ep_rank, ep_size)):
        if not 0 <= rank < size:
            raise InvalidArgumentError(f"{name}_rank is {rank}, but {name}_size is {size}")
    parts, tensors = _read_scales(quant_scales, use_w4_group_scaling, use_wfp4afp8_humming)
    helper = "interleave_moe_weights_for_sm90_mixed_gemm"
    parts["fc1 weights"] = contents_of("fc1_expert_weights", fc1_expert_weights, helper)
    parts["fc2 weights"] = contents_of("fc2_expert_weights", fc2_expert_weights, helper)
    tensors |= {
        "fc1_expert_biases": fc1_expert_biases,
        "fc2_expert_biases": fc2_expert_biases if tp_rank == 0 else None,
        "swiglu_alpha": swiglu_alpha,
        "swiglu_beta": swiglu_beta,
        "swiglu_limit": swiglu_limit,
        "situ_beta": situ_beta,
        "situ_linear_beta": situ_linear_beta,
    }
    layer = packed_layer(parts, tensors, activation_type, use_wfp4afp8_humming)
    engine = layer.engine(token_selected_experts.shape[-1], ep_size)
    if _tuning.get():
        engine.tune(layer.packed, tune_max_num_tokens)
    return [
        engine(
            layer.packed,
            input,
            token_selected_experts,
            token_final_scales,
            first_expert=ep_rank * engine.local_experts,
            out=output,
            scratch=None if workspace_buffer is None else workspace_buffer.view(torch.uint8),
        )
    ]
