"""FP4 matrices, and conversion to and from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from moe4 import _native
from moe4._arrays import Tensor, library_of
from moe4.errors import InvalidArgumentError
from moe4.spec import Format


@dataclass(frozen=True, eq=False)
class Fp4Matrix:
    """An [out, in] matrix, or a stack of them with a leading expert dimension.

    The tensors may be on any device, with any strides. In a stack, each of the two numbers is
    either shared or given for each expert.
    """

    codes: Tensor  # Bytes [out, in / 2]. Element 2j is the low nibble of byte j.
    scales: Tensor  # Bytes [out, in / block]: E8M0 for MXFP4, E4M3 for NVFP4.
    global_scale: float | Sequence[float] | Tensor = 1.0  # Multiplies every weight.
    input_scale: float | Sequence[float] | Tensor = 0.0  # Of NVFP4 activations; 0 if none.
    bias: Tensor | None = None  # Floating-point [out].

    def unstack(self) -> list["Fp4Matrix"]:
        """Views of each matrix of a stack, or of the only one, with plain numbers."""
        library_of("codes", self.codes)
        stacked = self.codes.ndim > 2
        count = len(self.codes) if stacked else 1
        fields = []
        for name, value in vars(self).items():
            if name.endswith("_scale"):
                parts = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
                parts = list(parts) if isinstance(parts, Sequence) else [parts]
                parts *= count if len(parts) == 1 else 1
            elif value is None:
                parts = [None] * count
            else:
                library_of(name, value)
                parts = list(value) if stacked else [value[...]]
            if len(parts) != count:
                raise InvalidArgumentError(
                    f"{name} has {len(parts)} entries, but codes has {count} matrices"
                )
            fields.append(parts)
        return [Fp4Matrix(*parts) for parts in zip(*fields, strict=True)]


def quantize(values: Tensor, format: Format) -> Fp4Matrix:
    """Round [out, in] or [experts, out, in] values to nearest. The work is done on the CPU."""
    library = library_of("values", values)
    if values.ndim not in (2, 3):
        raise InvalidArgumentError(f"values has {values.ndim} dimensions, but must have 2 or 3")
    host = library.move(values, "cpu")
    *leading, columns = host.shape
    codes = library.empty(host, (*leading, columns // 2), "uint8")
    scales = library.empty(host, (*leading, max(1, columns // _native.block_size(format))), "uint8")
    if host.ndim == 2:
        global_scale = _native.quantize(format, host, codes, scales)
    else:
        matrices = zip(host, codes, scales, strict=True)
        global_scale = [_native.quantize(format, *matrix) for matrix in matrices]
    device = values.device
    return Fp4Matrix(library.move(codes, device), library.move(scales, device), global_scale)


def dequantize(matrix: Fp4Matrix, format: Format) -> Tensor:
    """The float32 values of a matrix or a stack, without its bias. The work is done on the CPU."""
    library = library_of("codes", matrix.codes)
    codes, scales = (library.move(part, "cpu") for part in (matrix.codes, matrix.scales))
    values = library.empty(codes, (*codes.shape[:-1], 2 * codes.shape[-1]), "float32")
    parts = Fp4Matrix(codes, scales, matrix.global_scale).unstack()
    for part, result in zip(parts, values if codes.ndim > 2 else [values], strict=True):
        _native.dequantize(format, part, result)
    return library.move(values, matrix.codes.device)
