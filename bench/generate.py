"""Times `generate` on a GPU, with moe4's experts and with transformers' own.

python bench/generate.py [folder]. Without a folder, it writes a gpt-oss-20b of random weights.
"""

import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import moe4.transformers

PROMPT_TOKENS, NEW_TOKENS, RUNS = 128, 32, 3


def random_tensors(name: str, like: torch.Tensor) -> dict[str, torch.Tensor]:
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        mean = 1.0 if "norm" in name else 0.0
        return {name: torch.empty(like.shape, dtype=torch.bfloat16).normal_(mean, 0.02)}
    experts, columns, rows = like.shape
    blocks = experts, rows, columns // 32
    return {
        f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(118, 122, blocks, dtype=torch.uint8),
    }


def write_gpt_oss_20b(folder: Path) -> None:
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    with torch.device("meta"):
        shapes = list(transformers.GptOssForCausalLM(config).state_dict().items())
    config.update({"architectures": ["GptOssForCausalLM"], "dtype": "bfloat16"})
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    shards = 13

    def write(shard: int) -> dict[str, str]:
        with torch.device("cuda"):
            parts = [random_tensors(*entry) for entry in shapes[shard::shards]]
        tensors = {name: tensor.cpu() for part in parts for name, tensor in part.items()}
        save_file(tensors, folder / f"{shard}.safetensors")
        return dict.fromkeys(tensors, f"{shard}.safetensors")

    with ThreadPoolExecutor() as pool:
        homes = {
            name: file for part in pool.map(write, range(shards)) for name, file in part.items()
        }
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(name: str, load: Callable[[], Any]) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = load()
    print(f"{name}: loads in {time.perf_counter() - start:.1f} s", flush=True)
    for batch in (1, 16):
        torch.manual_seed(0)
        prompt = torch.randint(1000, (batch, PROMPT_TOKENS), device="cuda")
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        generate = partial(model.generate, prompt, do_sample=False, **lengths)
        times = [seconds(generate) for _ in range(1 + RUNS)]
        print(
            f"{name}, batch {batch}: {batch * NEW_TOKENS / statistics.median(times[1:]):.1f} "
            f"tokens/s, peak {torch.cuda.max_memory_reserved() / 1e9:.2f} GB reserved",
            flush=True,
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        if len(sys.argv) == 1:
            write_gpt_oss_20b(folder)
        stock = transformers.AutoModelForCausalLM
        measure("moe4", lambda: moe4.transformers.from_pretrained(folder, "cuda"))
        measure("stock", lambda: stock.from_pretrained(folder, device_map="cuda"))


if __name__ == "__main__":
    main()
