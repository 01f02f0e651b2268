"""quantize and dequantize, against ml_dtypes' scalar formats."""

import numpy as np
import pytest

import moe4

ml_dtypes = pytest.importorskip("ml_dtypes")

E2M1 = ml_dtypes.float4_e2m1fn
SCALE_TYPES = {"mxfp4": ml_dtypes.float8_e8m0fnu, "nvfp4": ml_dtypes.float8_e4m3fn}
BLOCKS = {"mxfp4": 32, "nvfp4": 16}
each_format = pytest.mark.parametrize("format", BLOCKS)


def unpacked(codes):
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)


def steps(matrix, format):
    scales = matrix.scales.view(SCALE_TYPES[format]).astype(np.float32)
    return (scales * np.float32(matrix.global_scale)).repeat(BLOCKS[format], axis=1)


@each_format
def test_dequantises_every_code_with_every_scale(format):
    every_byte = np.arange(256, dtype=np.uint8)
    scales = np.tile(every_byte[:, None], 512 // BLOCKS[format])
    matrix = moe4.Fp4Matrix(np.tile(every_byte, (256, 1)), scales, 0.3)
    with np.errstate(over="ignore"):
        expected = unpacked(matrix.codes).view(E2M1).astype(np.float32) * steps(matrix, format)
    np.testing.assert_array_equal(moe4.dequantize(matrix, format), expected)


@each_format
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_rounds_to_nearest_and_ties_to_even(format, size):
    rng = np.random.default_rng(0)
    values = rng.standard_t(3, (600, 512)).astype(np.float32) * np.float32(size)
    values[0] = np.resize(np.arange(-24, 25) / 4, 512)[np.argsort(rng.random(512))] * size
    values[1] = 0
    matrix = moe4.quantize(values, format)
    expected = np.clip(values / steps(matrix, format), -6, 6).astype(E2M1).view(np.uint8)
    np.testing.assert_array_equal(unpacked(matrix.codes), expected)
    error = (moe4.dequantize(matrix, format) - values) / size
    assert np.linalg.norm(error) / np.linalg.norm(values / size) < 0.16


def test_nvfp4_scales_put_each_blocks_peak_at_six():
    values = np.random.default_rng(0).standard_t(3, (64, 256)).astype(np.float32)
    matrix = moe4.quantize(values, "nvfp4")
    peaks = np.abs(values).reshape(64, -1, 16).max(axis=-1)
    assert matrix.global_scale == peaks.max() / np.float32(6 * 448)
    expected = (peaks / (6 * np.float32(matrix.global_scale))).astype(SCALE_TYPES["nvfp4"])
    np.testing.assert_array_equal(matrix.scales, expected.view(np.uint8))


@each_format
@pytest.mark.parametrize("value", [0, 1e-45, 1e-38, np.finfo(np.float32).max])
def test_extremes_stay_finite(format, value):
    result = moe4.dequantize(moe4.quantize(np.full((1, 32), value, np.float32), format), format)
    np.testing.assert_allclose(result, value, rtol=0.3, atol=1e-40)


@each_format
def test_takes_any_strides(format):
    values = np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32).T[::-2]
    strided, dense = moe4.quantize(values, format), moe4.quantize(values.copy(), format)
    np.testing.assert_array_equal(moe4.dequantize(strided, format), moe4.dequantize(dense, format))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_refuses_what_is_not_finite(value):
    values = np.zeros((4, 32), np.float32)
    values[2, 7] = value
    with pytest.raises(moe4.InvalidArgumentError, match="in row 2"):
        moe4.quantize(values, "mxfp4")


def test_refuses_a_partial_block():
    with pytest.raises(moe4.InvalidArgumentError, match="48 columns, but mxfp4 needs"):
        moe4.quantize(np.zeros((4, 48), np.float32), "mxfp4")
