"""Torch's side of _arrays.Library, and its allocator and streams."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from moe4 import _native
from moe4._arrays import Tensor
from moe4.errors import UnsupportedError

empty_like = partial(torch.empty_like, memory_format=torch.contiguous_format)
zeros_like = partial(torch.zeros_like, memory_format=torch.contiguous_format)


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return like.new_empty(shape, dtype=getattr(torch, dtype))


def move(tensor: Tensor, device: Any) -> Tensor:
    return tensor.to(device)


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError("moe4 is for inference, and has no backward pass")


def forbid_backward(result: Tensor, *inputs: Tensor) -> Tensor:
    """Without this, a backward pass would silently leave out the experts' share."""
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return _InferenceOnly.apply(result, tensor)
    return result


def framework(name: str) -> object:
    device = torch.device(name)
    if not torch.cuda.is_available():
        raise UnsupportedError(f"torch {torch.__version__} cannot use {name}: install a CUDA build")
    torch.cuda.init()
    return _native.Framework(
        torch.Tensor,
        partial(torch.empty, dtype=torch.uint8, device=device),
        # What Triton and Inductor call: torch.cuda.current_stream takes microseconds.
        partial(torch._C._cuda_getCurrentRawStream, device.index),
    )
