"""Memory, size and time on a GPU. -s shows the figures."""

import contextlib
import gc
import time
import timeit

import pytest

torch = pytest.importorskip("torch")

from agreement import assert_within_bounds, needs_cuda  # noqa: E402
from serving import MIB, WIDE, make_layer, reference, tokens  # noqa: E402

import moe4  # noqa: E402

pytestmark = needs_cuda
GPU = ("cuda", None)


@pytest.fixture(autouse=True)
def _start_with_nothing_cached():
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def free_memory_of(size):
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - size, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def test_a_layer_still_works_after_memory_ran_out():
    layer = make_layer(GPU, WIDE)
    x = tokens(layer, 32768)
    out, expected, one = torch.empty_like(x), layer(x), layer(x[:1])
    held = torch.cuda.memory_allocated()
    with free_memory_of(64 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            layer(x, out=out)
        with pytest.raises(torch.OutOfMemoryError):
            moe4.Layer(moe4.Weights.random("gpt-oss-120b"), "cuda")
        with pytest.warns(moe4.TuningWarning, match="too little free memory"):
            layer.tune(32768)
        layer(x[:1], out=out[:1])
    assert_within_bounds(out[:1], one.float())
    gc.collect()
    assert torch.cuda.memory_allocated() == held
    assert torch.equal(layer(x, out=out), expected)


@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_loading_needs_256_mib_beyond_its_result(source):
    spec = moe4.LayerSpec("mxfp4", 128, 4, 2880, 2880)
    codes = torch.randint(256, (2880, 1440), dtype=torch.uint8, device=source)
    scales = torch.full((2880, 90), 120, dtype=torch.uint8, device=source)
    matrices = [moe4.Fp4Matrix(codes, scales)] * spec.experts
    weights = moe4.Weights(spec, gate=matrices, up=matrices, down=matrices)
    packed = spec.experts * moe4.Engine(spec, "cuda").expert_bytes
    with free_memory_of(packed + 256 * MIB):
        layer = moe4.Layer(weights, "cuda")
    x = tokens(layer, 1).expand(2, -1)
    ids = torch.tensor([[0, -1, -1, -1], [127, -1, -1, -1]], device="cuda")
    first, last = layer(x, ids, torch.ones(2, 4, device="cuda"))
    assert first.any()
    assert torch.equal(first, last)


def test_layers_hold_one_packed_copy_and_give_it_back():
    x = tokens(make_layer(GPU, WIDE), 256)
    held = torch.cuda.memory_allocated()
    layers = [make_layer(GPU, WIDE) for _ in range(48)]
    for layer in layers:
        layer(x)
    packed = WIDE.experts * layer.engine.expert_bytes
    # Torch rounds a large block up by at most 2 MiB.
    assert packed <= (torch.cuda.memory_allocated() - held) / 48 <= packed + 2 * MIB
    outside_torch = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    del layers, layer
    assert torch.cuda.memory_allocated() == held
    assert torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - outside_torch < 8 * MIB


@pytest.mark.parametrize(
    ("count", "spec"),
    [
        (327_680, moe4.LayerSpec("nvfp4", 8, 1, 7168, 128)),
        (65_536, moe4.LayerSpec("mxfp4", 8, 8, 256, 2560)),
    ],
)
def test_sizes_past_2_to_the_31(count, spec):
    layer = make_layer(GPU, spec)
    x = tokens(layer, count)
    ids, weights = layer.route(x)
    rows = [0, 1, count // 2, count - 2, count - 1]
    expected = reference(spec, x[rows], ids[rows], weights[rows])
    assert_within_bounds(layer(x, ids, weights)[rows], expected)
    assert_within_bounds(layer(x)[rows], expected)


def test_cost_keeps_in_step_with_the_batch():
    layer = make_layer(GPU, "gpt-oss-20b")
    x = tokens(layer, 163_840)
    out, (ids, weights) = torch.empty_like(x), layer.route(x)

    def seconds(count, calls):
        """Runs of equal length, so that both meet the same power limit."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            layer(x[:count], ids[:count], weights[:count], out=out[:count])
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    torch.cuda.reset_peak_memory_stats()
    ratio = sorted(seconds(163_840, 1) / seconds(16_384, 10) for _ in range(5))[2]
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    print(f"10x the tokens take {ratio:.2f}x the time, and {scratch / MIB:.0f} MiB of scratch")
    assert ratio <= 11
    assert scratch < 1024 * MIB


def test_an_eager_call_costs_the_host_little():
    layer = make_layer(GPU)
    x = tokens(layer, 1)
    ids, weights = layer.route(x)
    # Short runs, which the launch queue holds whole.
    runs = timeit.repeat(
        lambda: layer(x, ids, weights), torch.cuda.synchronize, number=100, repeat=20
    )
    print(f"an eager call takes the host {min(runs) * 1e4:.1f} us")
    assert min(runs) / 100 < 15e-6
