"""What is timed."""

from dataclasses import dataclass, replace
from typing import Literal

MODELS = ("gpt-oss-20b", "gpt-oss-120b", "deepseek-v4-flash", "minimax-m2", "qwen3-30b-a3b")
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
PEERS = ("marlin", "triton_kernels", "humming")


@dataclass(frozen=True)
class Setup:
    """All that is fixed when weights are loaded. A shard is rank 0's."""

    model: str
    tp: int = 1
    ep: int = 1
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    activations: Literal["bf16", "fp8"] = "bf16"
    backend: str | None = None
    batch_invariant: bool = False


@dataclass(frozen=True)
class Case:
    setup: Setup
    tokens: int
    zipf: bool = False  # The nth most popular expert is chosen in proportion to 1 / n.
    router: bool = False  # The call starts from x alone.
    eager: bool = False

    @property
    def variant(self) -> str:
        """How this differs from a whole layer on BF16 tokens, routed evenly, in a graph."""
        differences = {
            f"TP={self.setup.tp}": self.setup.tp > 1,
            f"EP={self.setup.ep}": self.setup.ep > 1,
            "FP16": self.setup.dtype == "float16",
            "Zipf": self.zipf,
            "router": self.router,
            "eager": self.eager,
        }
        return " ".join(name for name, applies in differences.items() if applies)


def _cases(setup: Setup, *tokens: int, **options: bool) -> list[Case]:
    return [Case(setup, count, **options) for count in tokens]


_OSS_20B, _OSS_120B, _, _MINIMAX, _QWEN3 = _SETUPS = [Setup(model) for model in MODELS]

_WIDER = [
    *_cases(_OSS_120B, 64, 1024, zipf=True),
    *_cases(_MINIMAX, 1024, zipf=True),
    *_cases(_QWEN3, 256, 4096, zipf=True),
    *_cases(_OSS_20B, 3, 333),
    *_cases(_OSS_120B, 5001),
    *_cases(_QWEN3, 37, 1500),
    *_cases(_OSS_20B, 1, 1024, router=True),
    *_cases(_QWEN3, 16, router=True),
    *_cases(Setup("deepseek-v3", tp=8), 4, router=True),
    *_cases(Setup("deepseek-v3", tp=8), 64, 4096),
    *_cases(Setup("gpt-oss-120b", tp=8), 1, 256),
    *_cases(Setup("deepseek-v3", ep=8), 16, 1024),
    *_cases(Setup("gpt-oss-120b", ep=8), 128),
    *_cases(Setup("deepseek-v3"), 1, 2048),
    *_cases(Setup("qwen3-next-80b"), 1, 128, 4096),
    *_cases(Setup("nemotron-3-nano"), 8, 2048),
    *_cases(Setup("nemotron-3-super"), 256),
    *_cases(Setup("gpt-oss-20b", dtype="float16"), 16),
    *_cases(Setup("qwen3-30b-a3b", dtype="float16"), 2048),
    *_cases(_OSS_20B, 1, eager=True),
    *_cases(_QWEN3, 1, router=True, eager=True),
    *_cases(_QWEN3, 64, eager=True),
]

SUITES = {
    "bf16": [Case(setup, tokens) for setup in _SETUPS for tokens in TOKENS],
    "fp8": [Case(replace(s, activations="fp8"), tokens) for s in _SETUPS for tokens in TOKENS],
    "sm80": [Case(replace(s, backend="sm80"), tokens) for s in _SETUPS for tokens in TOKENS],
    "wider": _WIDER,
    "invariant": [
        Case(replace(setup, batch_invariant=True), tokens)
        for setup in (_OSS_20B, _QWEN3)
        for tokens in (1, 64, 1024, 16384)
    ],
}
