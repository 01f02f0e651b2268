"""What a server does to a layer: graphs, streams, threads, reloads and long runs."""

import dataclasses
import gc
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from agreement import assert_within_bounds, needs_cuda  # noqa: E402
from serving import (  # noqa: E402
    MIB,
    SMALL,
    WIDE,
    capture,
    make_layer,
    new_stream,
    on_every_backend,
    reference,
    synchronize,
    tokens,
)

import moe4  # noqa: E402


def scaled(layer, on_gpu, on_cpu):
    return on_cpu if layer.device == "cpu" else on_gpu


@on_every_backend
@pytest.mark.parametrize("tuned", [False, True])
def test_graphs_replay_new_inputs_and_routing(place, tuned):
    layer = make_layer(place)
    if tuned:
        layer.tune(scaled(layer, 512, 2))
    for count in (1 << power for power in range(10)):
        x = tokens(layer, count)
        ids, weights = layer.route(x)
        routed = capture(layer, lambda x=x, ids=ids, weights=weights: layer(x, ids, weights))
        whole = capture(layer, lambda x=x: layer(x))
        for new_ids in torch.randint_like(ids, -1, 9), torch.full_like(ids, 5):
            x.normal_()
            ids.copy_(new_ids)
            assert torch.equal(whole(), layer(x))
            assert torch.equal(routed(), layer(x, ids, weights))
    assert_within_bounds(routed(), reference(SMALL, x, ids, weights))


@on_every_backend
def test_every_tactic_matches_and_repeats_its_bits(place):
    layer = make_layer(place, WIDE)
    for count in 1, 7, 64, 129, scaled(layer, 4096, 130):
        x = tokens(layer, count)
        ids, weights = layer.route(x)
        expected = reference(WIDE, x[-16:], ids[-16:], weights[-16:])
        for tactic in layer.tactics(count):
            first = layer(x, tactic=tactic)
            assert_within_bounds(first[-16:], expected)
            replay = capture(layer, lambda x=x, tactic=tactic: layer(x, tactic=tactic))
            for _ in range(scaled(layer, 50, 1) if count in (7, 64) else 1):
                assert torch.equal(layer(x, tactic=tactic), first)
                assert torch.equal(replay(), first)


@on_every_backend
def test_batch_invariance_survives_tuning(place):
    layer = make_layer(place, batch_invariant=True)
    token = tokens(layer, 1)
    alone = layer(token)[0]
    for _ in range(2):
        for count in 4, 16, 64, 257:
            x, rows = tokens(layer, count), [0, count // 2, count - 1]
            x[rows] = token
            assert torch.equal(layer(x)[rows], alone.expand(3, -1))
        layer.tune(scaled(layer, 257, 4), again=True)


@on_every_backend
def test_padding_and_stale_memory_change_nothing(place):
    layer = make_layer(place)
    scratch = torch.full((layer.scratch_bytes(8),), 255, dtype=torch.uint8, device=layer.device)
    for count in 1, 4, 2, 8:
        x = tokens(layer, count)
        assert torch.equal(layer(x, out=torch.full_like(x, torch.nan), scratch=scratch), layer(x))
    x[5:] = 0
    clean = layer(x)
    x[5], x[6:] = torch.nan, torch.inf
    assert torch.equal(layer(x)[:5], clean[:5])


@on_every_backend
@pytest.mark.parametrize("count", [1, 300])
def test_each_call_waits_for_the_one_that_writes_its_input(place, count):
    layer = make_layer(place)
    start, x = tokens(layer, count), tokens(layer, count)
    ids, weights = layer.route(start)

    def chain(pause=lambda: None):
        """20 calls, in the same two buffers and the same scratch."""
        buffers = [start.clone(), x]
        for step in range(20):
            routing = (ids, weights) if step % 4 < 2 else ()
            layer(buffers[step % 2], *routing, out=buffers[1 - step % 2])
            pause()
        return buffers[0]

    expected = chain(lambda: synchronize(layer))
    assert expected.isfinite().all()
    replay = capture(layer, chain)
    for _ in range(scaled(layer, 250, 1)):
        assert torch.equal(replay(), expected)
        assert torch.equal(chain(), expected)


@needs_cuda
def test_a_call_joins_the_current_stream_and_does_not_wait_for_it():
    layer = make_layer(("cuda", None))
    x = tokens(layer, 8)
    late, expected = torch.zeros_like(x), layer(x)
    with new_stream(layer)():
        layer(late)  # Torch's first allocation on a stream may wait.
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        y = layer(late)
        assert not torch.cuda.current_stream().query()
        assert torch.equal(y, expected)


@on_every_backend
def test_threads_share_a_layer(place):
    layer = make_layer(place)
    inputs = [tokens(layer, count) for count in (1, 7, 64, 300)]
    jobs = [(x, layer(x), new_stream(layer)) for x in inputs]

    def serve(x, expected, stream):
        with stream():
            return all(torch.equal(layer(x), expected) for _ in range(scaled(layer, 200, 10)))

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(pool.map(serve, *zip(*jobs, strict=True)))


@on_every_backend
def test_mixed_calls_on_two_streams_beside_a_gemm(place):
    layer, cases = make_layer(place), []
    for one in layer, make_layer(place, scaled(layer, WIDE, SMALL), seed=1):
        for count in 1, 2, 5, 16, 33, 130, scaled(layer, 2048, 3):
            x = tokens(one, count)
            cases += [(one, arguments, one(*arguments)) for arguments in [(x,), (x, *one.route(x))]]
    side = scaled(layer, 4096, 8)
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=layer.device)
    wrong = torch.zeros(2, dtype=torch.bool, device=layer.device).unbind()
    *streams, gemm_stream = (new_stream(layer) for _ in range(3))

    def run(calls):
        for turn in range(calls // 10):
            with gemm_stream():
                matrix @ matrix
            with streams[turn % 2]():
                for call in range(10 * turn, 10 * turn + 10):
                    one, arguments, expected = cases[call * 11 % len(cases)]
                    wrong[turn % 2].logical_or_((one(*arguments) != expected).any())
        synchronize(layer)
        host = resource.getpagesize() * int(Path("/proc/self/statm").read_text().split()[1])
        return host, 0 if layer.device == "cpu" else torch.cuda.mem_get_info()[0]

    host_before, free_before = run(scaled(layer, 5000, 300))
    host_after, free_after = run(scaled(layer, 100_000, 500))
    assert not any(wrong)
    assert host_after - host_before < 8 * MIB
    assert free_before - free_after < 8 * MIB


@on_every_backend
def test_a_reload_keeps_graphs_valid(place):
    layer = make_layer(place)
    x = tokens(layer, 16)
    fresh = [make_layer(place, seed=seed)(x) for seed in (0, 1)]
    replay = capture(layer, lambda: layer(x))
    gc.collect()
    held = torch.cuda.memory_allocated()
    for seed in 1, 0, 1, 0:
        layer.update(moe4.Weights.random(SMALL, seed))
        assert torch.equal(replay(), fresh[seed])
    assert torch.cuda.memory_allocated() == held


@needs_cuda
def test_a_gpu_held_to_less_still_matches():
    smaller = dataclasses.replace(moe4.describe("cuda"), multiprocessors=20, shared_memory=99 << 10)
    layer = make_layer((smaller, None), WIDE)
    assert layer.backend == "sm80"
    for count in 1, 300:
        x = tokens(layer, count)
        ids, weights = layer.route(x)
        assert_within_bounds(layer(x)[-16:], reference(WIDE, x[-16:], ids[-16:], weights[-16:]))


START_UP = """
import os, sys, time, warnings
import moe4, torch

device, model = sys.argv[1:]
tiny = moe4.Layer(moe4.Weights.random(moe4.LayerSpec("mxfp4", 8, 2, 256, 256)))
expected = tiny(torch.ones(4, 256))
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
assert torch.equal(tiny(torch.ones(4, 256)), expected)

spec = tiny.spec if device == "cpu" else moe4.model_spec(model)
x = torch.ones(1, spec.hidden, dtype=torch.bfloat16).to(device)  # CUDA's own start-up.
start = time.perf_counter()
layer = moe4.Layer(moe4.Weights.random(spec), device)
y = layer(x).cpu()
print(time.perf_counter() - start)
assert y.isfinite().all() and y.any()
with warnings.catch_warnings(record=True) as caught:
    layer.tune(1)
assert ["cannot write" in str(warning.message) for warning in caught] == [True]
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_forked_process_with_no_tools_and_no_home_starts_at_once(device):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"PATH": "", "HOME": "/proc"}  # Even root cannot write there.
    command = [sys.executable, "-c", START_UP, device, "gpt-oss-20b"]
    seconds = float(subprocess.check_output(command, env=environment, timeout=120))
    print(f"first result after {seconds:.2f} s")
    assert seconds < 1
