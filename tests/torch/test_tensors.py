"""Torch tensors as arguments, and torch as the source of memory."""

import pytest

torch = pytest.importorskip("torch")

from agreement import assert_within_bounds, needs_cuda  # noqa: E402
from serving import SMALL, make_layer, on_every_backend, reference, tokens  # noqa: E402

import moe4  # noqa: E402

CPU = ("cpu", None)


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_result_is_of_the_inputs_kind(place, dtype):
    layer = make_layer(place)
    x = tokens(layer, 6, dtype)
    ids, weights = layer.route(x)
    y = layer(x)
    assert (y.dtype, y.device, ids.device) == (dtype, x.device, x.device)
    assert_within_bounds(y, reference(SMALL, x, ids, weights))
    assert torch.equal(layer(x, ids.long(), weights.double()), y)
    assert torch.equal(layer(x.T.contiguous().T, ids, weights), y)
    assert torch.equal(layer(x.view(2, 3, -1)), y.view(2, 3, -1))
    assert layer(x[:0]).shape == (0, SMALL.hidden)


@on_every_backend
def test_a_backward_pass_raises(place):
    layer = make_layer(place)
    x = tokens(layer, 2)
    ids, weights = layer.route(x)
    parameter = torch.nn.Parameter(x)
    for y in layer(parameter), layer(x, ids, weights.requires_grad_()), layer.route(parameter)[1]:
        y += 1
        with pytest.raises(moe4.UnsupportedError, match="no backward pass"):
            y.sum().backward()
    with torch.inference_mode():
        assert torch.equal(layer(parameter), layer(x))


@on_every_backend
@pytest.mark.parametrize(
    ("format", "scales", "others"),
    [
        ("mxfp4", torch.float8_e8m0fnu, torch.float8_e4m3fn),
        ("nvfp4", torch.float8_e4m3fn, torch.float8_e8m0fnu),
    ],
)
def test_a_layer_from_stacked_tensors_of_narrow_types(place, format, scales, others):
    device, backend = place
    spec = moe4.LayerSpec(format, 4, 1, 64, 96, moe4.Activation("relu2"))
    up = moe4.quantize(torch.randn(4, 96, 64, device=device), format)
    down = moe4.quantize(torch.randn(4, 64, 96, device=device), format)

    def weights_with(scale_type):
        codes, global_scale = up.codes.view(torch.float4_e2m1fn_x2), torch.tensor(up.global_scale)
        typed = moe4.Fp4Matrix(codes, up.scales.view(scale_type), global_scale)
        return moe4.Weights(spec, up=typed, down=down)

    layer = moe4.Layer(weights_with(scales), device, backend=backend)
    x = tokens(layer, 40)
    hidden = (x.float() @ moe4.dequantize(up, format)[3].T).relu() ** 2
    y = layer(x, torch.full((40, 1), 3, device=device), torch.ones(40, 1, device=device))
    assert_within_bounds(y, hidden @ moe4.dequantize(down, format)[3].T)
    with pytest.raises(ValueError, match=f"{format.upper()} scale is E.M. float8"):
        weights_with(others)


@pytest.mark.parametrize("spoil", [lambda x: x.to("meta"), lambda x: x.float().to_sparse()])
def test_tensors_without_plain_memory_are_refused(spoil):
    layer = make_layer(CPU)
    x = tokens(layer, 2)
    with pytest.raises(moe4.InvalidArgumentError, match="router_input"):
        layer(x, router_input=spoil(x))


@needs_cuda
def test_tensors_on_another_device_are_refused():
    layer = make_layer(("cuda", None))
    with pytest.raises(ValueError, match="x is on cpu, but the layer is on cuda:0"):
        layer(tokens(layer, 2).cpu())
    with pytest.raises(ValueError, match="x is float32"):
        layer(tokens(layer, 2).float())


def through_torch(monkeypatch, tensor_type, empty):
    """A CPU layer that gets its memory as CUDA layers do."""
    framework = moe4._native.Framework(tensor_type, empty, lambda: 0)
    monkeypatch.setattr(moe4.layer, "framework_for", lambda info: framework)
    return make_layer(CPU)


@pytest.mark.parametrize("tensor_type", [torch.Tensor, object], ids=["torch 2.10 on", "older"])
def test_only_an_older_torch_allocates_through_python(monkeypatch, tensor_type):
    plain, sizes = make_layer(CPU), []

    def empty(size):
        sizes.append(size)
        return torch.empty(size, dtype=torch.uint8)

    layer = through_torch(monkeypatch, tensor_type, empty)
    x = tokens(layer, 3)
    assert torch.equal(layer(x), plain(x))
    needed = [8 * layer.engine.expert_bytes, layer.scratch_bytes(3)]
    assert sizes[1:] == (needed if tensor_type is object else [])


def test_tuning_survives_the_frameworks_refusal(monkeypatch):
    left = [1 << 30]

    def empty(size):
        if size > left[0]:
            raise torch.OutOfMemoryError
        return torch.empty(size, dtype=torch.uint8)

    layer = through_torch(monkeypatch, object, empty)
    if len(layer.tactics(1)) == 1:
        pytest.skip("this CPU has one tactic")
    left[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        layer(tokens(layer, 1))
    with pytest.warns(moe4.TuningWarning, match="too little free memory"):
        layer.tune()
