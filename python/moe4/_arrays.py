"""The few things that NumPy arrays and torch tensors do differently."""

import importlib
from collections.abc import Sequence
from typing import Any, Protocol

from moe4.errors import InvalidArgumentError
from moe4.spec import DeviceInfo

Tensor = Any  # A torch tensor or a NumPy array; neither package is imported until one is met.


class Library(Protocol):
    """What the modules _numpy and _torch both have."""

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str) -> Tensor: ...
    def empty_like(self, like: Tensor) -> Tensor: ...
    def zeros_like(self, like: Tensor) -> Tensor: ...
    def move(self, tensor: Tensor, device: object) -> Tensor: ...
    def forbid_backward(self, result: Tensor, *inputs: Tensor) -> Tensor: ...


_libraries: dict[type, Library] = {}


def library_of(name: str, tensor: Tensor) -> Library:
    kind = type(tensor)
    if kind not in _libraries:
        bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
        if not bases & {"torch.Tensor", "numpy.ndarray"}:
            raise InvalidArgumentError(
                f"{name} is a {kind.__name__}, but must be a torch tensor or a NumPy array"
            )
        module = "moe4._torch" if "torch.Tensor" in bases else "moe4._numpy"
        _libraries[kind] = importlib.import_module(module)
    return _libraries[kind]


def framework_for(info: DeviceInfo) -> object:
    """Where a layer on this device gets memory and streams; None for moe4's own."""
    if info.device == "cpu":
        return None
    return importlib.import_module("moe4._torch").framework(info.device)
