"""Measure the tuner on a GPU: how long it takes, and how close it comes to the best tactic."""

import os
import statistics
import tempfile
import time

import torch

import moe4

MODELS = ("glm-4.5-air", "nemotron-3-nano", "qwen3-next-80b", "gemma-4-26b-a4b", "mixtral-8x7b")
TOKENS = (5, 27, 110, 350, 1300, 5000)  # None is a bucket.
COPIES = 8
DEVICE = "cuda"


def load(model: str) -> tuple[moe4.Engine, torch.Tensor]:
    engine = moe4.Engine(moe4.model_spec(model), DEVICE)
    shape = (engine.local_experts, engine.expert_bytes)
    packed = torch.empty(shape, dtype=torch.uint8, device=DEVICE)
    engine.pack(moe4.Weights.random(model), packed)
    return engine, packed


def time_tuning() -> None:
    engine, packed = load("gpt-oss-20b")
    report = engine.tune(packed, 16384)
    spec = engine.spec
    del engine  # So that the next one must read the cache.
    start = time.perf_counter()
    warm = moe4.Engine(spec, DEVICE).tune(packed, 16384)
    milliseconds = 1e3 * (time.perf_counter() - start)
    assert not any(bucket.microseconds for bucket in warm.buckets)
    print(f"gpt-oss-20b to 16384 tokens: {report.seconds:.2f} s, warm {milliseconds:.2f} ms")
    for tokens, tactic, default, times in report.buckets:
        print(f"{tokens:6} {tactic:13} default {default:13} {listing(times)}")


def listing(times: dict[str, float]) -> str:
    return " ".join(f"{name}={time:.1f}" for name, time in times.items())


def sweep(engine: moe4.Engine, copies: list[torch.Tensor], tokens: int) -> dict[str, float]:
    """Each tactic's microseconds, by graphs and routing of its own rather than the tuner's."""
    spec = engine.spec
    x = torch.randn(tokens, spec.hidden, dtype=torch.bfloat16, device=DEVICE)
    out = torch.empty_like(x)
    scratch = torch.empty(engine.scratch_bytes(tokens), dtype=torch.uint8, device=DEVICE)
    copies = copies if tokens < 1000 else copies[:2]  # Large batches are alike, and slow.
    top, ids = torch.randn(len(copies), tokens, spec.experts, device=DEVICE).topk(spec.top_k)
    calls = list(zip(copies, ids.int(), top.softmax(-1), strict=True))
    graphs = {tactic: torch.cuda.CUDAGraph() for tactic in engine.tactics(tokens)}
    for tactic, graph in graphs.items():
        graph.capture_begin()
        for packed, *routing in calls:
            engine(packed, x, *routing, out=out, scratch=scratch, tactic=tactic)
        graph.capture_end()

    def sample(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / len(calls))

    rounds = [{tactic: sample(graph) for tactic, graph in graphs.items()} for _ in range(5)]
    return {tactic: statistics.median(times[tactic] for times in rounds) for tactic in graphs}


def compare_choices() -> None:
    tuned_to_best, untuned_to_tuned = [], []
    for model in MODELS:
        engine, packed = load(model)
        seconds = engine.tune(packed, 6144).seconds
        print(f"\n{model}: tuned in {seconds:.2f} s")
        copies = [packed.clone() for _ in range(COPIES)]
        for tokens in TOKENS:
            times = sweep(engine, copies, tokens)
            tuned, untuned = engine.tactic_for(tokens).name, engine.tactics(tokens)[0]
            tuned_to_best.append(times[tuned] / min(times.values()))
            untuned_to_tuned.append(times[untuned] / times[tuned])
            print(f"{tokens:6} {tuned:13} default {untuned:13} {listing(times)}")
    mean = statistics.geometric_mean
    print(f"\ntuned / best: {mean(tuned_to_best):.3f}, at worst {max(tuned_to_best):.3f}")
    print(f"untuned / tuned: {mean(untuned_to_tuned):.3f}, at least {min(untuned_to_tuned):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache, torch.cuda.stream(torch.cuda.Stream()):
        os.environ["MOE4_CACHE_DIR"] = cache
        time_tuning()
        compare_choices()
