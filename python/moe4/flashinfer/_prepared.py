"""Weights on their way from FlashInfer's separate tensors to one packed array."""

from dataclasses import dataclass
from typing import Any

import torch

from moe4.errors import InvalidArgumentError, UnsupportedError


@dataclass(eq=False)
class Contents:
    shape: torch.Size
    data: torch.Tensor | None  # Until it has been packed.
    layer: Any = None  # From then on, what it is part of.


class Prepared(torch.Tensor):
    """Stands for weights or scales: it has their shape, but only one row of memory.

    FlashInfer's callers prepare codes and scales apart, while moe4 packs them together. So the
    first call packs, and frees what it read. Writing to a stand-in raises, and a copy is refused.
    """

    def contiguous(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self


def prepare(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim != 3 or tensor.element_size() != 1:
        raise InvalidArgumentError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be bytes [experts, out, in]"
        )
    if isinstance(tensor, Prepared):
        raise InvalidArgumentError(f"{name} is prepared already")
    data = tensor.detach().view(torch.uint8).clone()
    stand_in = data.new_zeros(data.shape[-1]).expand(data.shape)
    # Every view and Parameter of a tensor has its storage, and the contents die with the last.
    stand_in.untyped_storage().moe4_contents = Contents(data.shape, data)
    return stand_in.as_subclass(Prepared)


def contents_of(name: str, tensor: torch.Tensor, helper: str) -> Contents:
    with torch._C.DisableTorchFunctionSubclass():
        contents: Contents | None = getattr(tensor.untyped_storage(), "moe4_contents", None)
        if contents is None or tensor.nbytes != contents.shape.numel():
            raise InvalidArgumentError(
                f"{name} must be what moe4.flashinfer.{helper} returned, or a view of all of it"
            )
    return contents


class Constant:
    """A tensor that was read once, and that every later call must pass again."""

    def __init__(self, name: str, tensor: torch.Tensor | None) -> None:
        self.name = name
        self.values = None if tensor is None else tensor.detach().clone()
        self._remember(tensor)

    def _remember(self, tensor: torch.Tensor | None) -> None:
        self.last = tensor  # While it is held, no other tensor has its address.
        self.mark = _mark(tensor)

    def expect(self, tensor: torch.Tensor | None) -> None:
        """Compares values, which waits for the GPU, only if this is not the last call's tensor."""
        if _mark(tensor) == self.mark:
            return
        if tensor is None or self.values is None or not torch.equal(tensor, self.values):
            raise UnsupportedError(
                f"{self.name} differs from the first call's: prepare the weights again to change it"
            )
        self._remember(tensor)


def _mark(tensor: torch.Tensor | None) -> object:
    if tensor is None:
        return None
    return tensor.data_ptr(), tensor.shape, tensor.is_inference() or tensor._version
