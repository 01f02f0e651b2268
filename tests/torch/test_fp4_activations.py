"""FP4 activations against the quantisers of nvidia-modelopt (NVFP4) and compressed-tensors."""

import dataclasses

import pytest

torch = pytest.importorskip("torch")

import moe4  # noqa: E402

HIDDEN, INTERMEDIATE = 128, 96


def awkward_values():
    """BF16 tokens, which make exact ties, with outliers and blocks of very different sizes."""
    torch.manual_seed(0)
    octaves = torch.randint(-20, 4, (500, HIDDEN // 32)).repeat_interleave(32, 1)
    values = torch.randn(500, HIDDEN) * 2.0**octaves
    values[:3, :32] = torch.tensor([[1.2], [2.7], [5.5]]) * torch.linspace(-1, 1, 32)
    values[3, 7] = 900
    return values.bfloat16().float()


def modelopt_nvfp4(values, global_scale=None):
    """Codes, scale bytes, and the values that they stand for."""
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")
    given = None if global_scale is None else torch.tensor(global_scale)
    packed, scales, double = tensors.NVFP4QTensor.quantize(values, 16, None, given)
    rounded = packed.dequantize(
        torch.float32, scale=scales, double_scale=double, block_sizes={-1: 16}
    )
    return packed._quantized_data, scales.view(torch.uint8), rounded


def compressed_tensors_mxfp4(values):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

    args = library.preset_name_to_scheme("MXFP4", ["Linear"]).input_activations
    scales, zero = library.utils.compute_dynamic_scales_and_zp(values, args, None)
    levels = library.quantize(values, scales, zero, args)
    rounded = levels * scales.repeat_interleave(32, 1)
    return pack_fp4_to_uint8(levels), (scales.log2() + 127).to(torch.uint8), rounded


@pytest.mark.parametrize(
    ("format", "producer"), [("nvfp4", modelopt_nvfp4), ("mxfp4", compressed_tensors_mxfp4)]
)
def test_codes_and_scales_are_the_producers(format, producer):
    values = awkward_values()
    codes, scales, _ = producer(values)
    ours = moe4.quantize(values, format)
    assert torch.equal(ours.scales, scales)
    assert torch.equal(ours.codes, codes)


def rounded(values, format, input_scale):
    values = values.float()
    if format == "mxfp4":
        return compressed_tensors_mxfp4(values)[2].double()
    if input_scale:
        return modelopt_nvfp4(values, input_scale)[2].double()
    return torch.cat([modelopt_nvfp4(token)[2] for token in values.split(1)]).double()


@pytest.mark.parametrize(
    ("format", "stored", "used"),
    [
        ("mxfp4", (0, 0, 0), (0, 0)),
        ("nvfp4", (0.01, 0.01, 0.02), (0.01, 0.02)),
        ("nvfp4", (1 / 2600, 1 / 5200, 1e-4), (1 / 2600, 1e-4)),  # These clip.
        ("nvfp4", (0, 0, 0), (0, 0)),
        ("nvfp4", (float("inf"), 1e-40, -1), (0, 0)),
    ],
)
def test_layer_rounds_both_inputs_as_the_producers_do(format, stored, used):
    x = awkward_values()[:100]
    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    gate, up, down = (
        dataclasses.replace(moe4.quantize(torch.randn(shape) / 10, format), input_scale=scale)
        for shape, scale in zip(shapes, stored, strict=True)
    )
    spec = moe4.LayerSpec(format, 1, 1, HIDDEN, INTERMEDIATE)
    layer = moe4.Layer(moe4.Weights(spec, gate=gate, up=up, down=down), activations="fp4")
    actual = layer(x, torch.zeros(100, 1, dtype=torch.int32), torch.ones(100, 1))

    def project(values, matrix, input_scale):
        return rounded(values, format, input_scale) @ moe4.dequantize(matrix, format).double().T

    hidden = torch.nn.functional.silu(project(x, gate, used[0])) * project(x, up, used[0])
    expected = project(hidden, down, used[1])
    # One code in a token rounded the other way would be a thousand times this.
    assert ((actual - expected).norm(dim=1) <= 2e-6 * expected.norm(dim=1)).all()
