"""What the tests of serving share. On the CPU, streams and graphs are plain calls."""

import contextlib

import pytest
import torch
from agreement import needs_cuda

import moe4

SMALL = moe4.LayerSpec("mxfp4", 8, 2, hidden=256, intermediate=128, has_bias=True)
WIDE = moe4.LayerSpec("nvfp4", 32, 8, hidden=1024, intermediate=512)
MIB = 1 << 20


def _cuda_backends():
    if not torch.cuda.is_available():
        return [pytest.param(("cuda", None), id="cuda", marks=needs_cuda)]
    refusals = moe4.support(SMALL, "cuda").refusals
    return [pytest.param(("cuda", name), id=name) for name, why in refusals.items() if why is None]


on_every_backend = pytest.mark.parametrize(
    "place", [pytest.param(("cpu", None), id="cpu"), *_cuda_backends()]
)


def make_layer(place, spec=SMALL, seed=0, **options):
    device, backend = place
    torch.manual_seed(seed)  # For the tokens that follow.
    return moe4.Layer(moe4.Weights.random(spec, seed), device, backend=backend, **options)


def tokens(layer, count, dtype=torch.bfloat16):
    return torch.randn(count, layer.spec.hidden, dtype=dtype, device=layer.device)


def reference(spec, x, ids, weights):
    layer = moe4.Layer(moe4.Weights.random(spec), backend="reference")
    return layer(x.float().cpu(), ids.cpu(), weights.cpu())


def synchronize(layer):
    if layer.device != "cpu":
        torch.cuda.synchronize()


def new_stream(layer):
    """Returns a function that enters the stream. Work before this call has finished."""
    if layer.device == "cpu":
        return contextlib.nullcontext
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    return lambda: torch.cuda.stream(stream)


def capture(layer, call):
    """Returns a function that replays the call and gives its result."""
    if layer.device == "cpu":
        return call
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also collect garbage and empty the cache, which is slow.
    with new_stream(layer)():
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()

    def replay():
        graph.replay()
        return result.clone()

    return replay
