"""How calls are timed. The current stream must not be the default one, which cannot be captured."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], torch.Tensor]
SAMPLES = 5


def _microseconds(run: Callable[[], object], budget_ms: float) -> float:
    def sample(times: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()  # Keeps the GPU busy while the timed runs are queued.
        start.record()
        for _ in range(times):
            run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / times)

    times = max(1, int(budget_ms / SAMPLES / sample(1)))
    return 1000 * statistics.median(sample(times) for _ in range(SAMPLES))


def time_graph(calls: Sequence[Call], budget_ms: float) -> tuple[float, list[torch.Tensor]]:
    """The median microseconds of a call when all are replayed as one graph, and their results."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        results = [call() for call in calls]
    finally:
        graph.capture_end()
    return _microseconds(graph.replay, budget_ms) / len(calls), results


def time_eager(calls: Sequence[Call], budget_ms: float) -> tuple[float, list[torch.Tensor]]:
    """As time_graph, but with each call made from Python, so that a slow host shows."""

    def run() -> list[torch.Tensor]:
        return [call() for call in calls]

    run()
    return _microseconds(run, budget_ms) / len(calls), run()


def host_microseconds(calls: Sequence[Call]) -> float:
    """The median time until a call returns, in bursts too short to fill the driver's queue."""

    def burst() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        return 1e6 * (time.perf_counter() - start) / len(calls)

    return statistics.median(burst() for _ in range(25))


def workspace_bytes(call: Call) -> int:
    """The most that a call holds from torch's allocator, apart from its result."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    peak, after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    del result
    return int(peak - after)
