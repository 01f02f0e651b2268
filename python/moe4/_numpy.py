"""NumPy's side of _arrays.Library."""

from collections.abc import Sequence

import numpy as np

from moe4._arrays import Tensor

zeros_like = np.zeros_like


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return np.empty(shape, dtype)


def empty_like(like: Tensor) -> Tensor:
    return np.empty(like.shape, like.dtype)


def move(tensor: Tensor, device: object) -> Tensor:
    return tensor


def forbid_backward(result: Tensor, *inputs: Tensor) -> Tensor:
    return result
