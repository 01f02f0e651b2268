"""The tensors outside the routed experts, in floating point."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

from moe4.errors import CheckpointError, InvalidArgumentError
from moe4.formats import Fp4Matrix, dequantize

_SCALES = ("weight_scale", "weight_scale_inv", "scale")
# These are for rounding activations and the KV cache, which stay in floating point.
_UNUSED = {"input_scale", "input_global_scale", "input_zero_point", "output_scale", "weight_shape"}
_UNUSED |= {"q_scale", "k_scale", "v_scale", "prob_scale"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(folder.glob("[!.]*.safetensors"))
    return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})


def _spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Repeats each block's scale. The last block may be short, but the others are 2^n long."""
    if scales.ndim > 2 or len(shape) != 2:
        raise InvalidArgumentError(f"its shape is {list(shape)}, but moe4 reads only matrices")
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    for axis, (count, length) in enumerate(zip(scales.shape, shape, strict=True)):
        block = 1 << ((length - 1) // count).bit_length()
        if -(-length // block) != count:
            raise InvalidArgumentError(f"{count} scales do not fit its {length} rows or columns")
        if count > 1:
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, length)
    return scales


def _dequantized(stored: torch.Tensor, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    """Takes the scales out of `parts`, which is the rest of the module."""
    scales = next((parts.pop(name) for name in _SCALES if name in parts), None)
    if scales is None:
        raise InvalidArgumentError(f"it is {stored.dtype}, but has no scales")
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if stored.dtype in _FP8:
        return stored.float() * _spread(scales.float(), stored.shape)
    if stored.element_size() != 1 or scales.element_size() != 1:
        raise InvalidArgumentError(
            f"it is {stored.dtype} with {scales.dtype} scales, but moe4 reads only FP8 and FP4"
        )
    factor = float(parts.pop("weight_scale_2", 1)) / float(parts.pop("weight_global_scale", 1))
    matrix = Fp4Matrix(stored.view(torch.uint8), scales.view(torch.uint8), factor)
    return dequantize(matrix, "mxfp4" if scales.dtype == torch.float8_e8m0fnu else "nvfp4")


def _restore(parts: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
    """Leaves only the tensors that an unquantised module has."""
    stored = parts.pop("weight_packed", parts.get("weight"))
    if stored is not None and (stored.element_size() == 1 or not stored.is_floating_point()):
        parts["weight"] = _dequantized(stored, parts).to(dtype)
        left = parts.keys() - {"weight", "bias"}
    else:
        left = {name for name, tensor in parts.items() if tensor.dtype in (*_FP8, torch.uint8)}
        left |= parts.keys() & {"pre_quant_scale", "qweight", "weight_scale", "weight_scale_inv"}
    if left:
        raise InvalidArgumentError(f"moe4 does not know how to apply its {', '.join(sorted(left))}")


def dense_tensors(
    folder: Path, dtype: torch.dtype, skip: Callable[[str], bool]
) -> dict[str, torch.Tensor]:
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for shard in _shards(folder):
        with safe_open(shard, "pt") as file:
            for name in file.offset_keys():
                module, dot, part = name.rpartition(".")
                if not skip(name) and part not in _UNUSED:
                    modules[module + dot][part] = file.get_tensor(name)
    for module, parts in modules.items():
        try:
            _restore(parts, dtype)
        except InvalidArgumentError as error:
            raise CheckpointError(f"{folder}: cannot dequantise {module[:-1]}: {error}") from None
    return {
        module + part: value for module, parts in modules.items() for part, value in parts.items()
    }
