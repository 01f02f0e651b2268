"""vLLM's server, which finds the plugin by its entry point, against transformers in float32."""

import contextlib
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

pytest.importorskip("vllm")

import torch
from small_models import VOCABULARY, make_model, relative_error, save_model

pytestmark = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="vllm.general_plugins", name="moe4"),
    reason="needs moe4 to be installed",
)
PROMPT = list(range(3, 200, 9))
NEW_TOKENS = 6
# vLLM's router for the CPU lacks MiniMax's rule.
MODELS = {"gpt_oss": "gpt-oss", "qwen3_moe": "modelopt"}
TWO_RANKS = ["--tensor-parallel-size=2"]


def ask(url, body):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=300) as response:
        return response.read()


@contextlib.contextmanager
def serving(folder, options, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # This is `vllm serve`, which itself fails unless the distribution's name is vllm.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *options]
    command += [f"--model={folder}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
    command += ["--max-model-len=128", "--max-num-batched-tokens=128", "--max-num-seqs=4"]
    command += [f"--max-logprobs={VOCABULARY}", "--kv-cache-memory-bytes=100000000"]
    command += ["--gpu-memory-utilization=0.1", "--return-tokens-as-token-ids"]
    environment = os.environ | {"VLLM_CACHE_ROOT": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    environment |= {"MOE4_ENABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGINT)
        server.wait()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt_oss", ["--enforce-eager"]),
        ("qwen3_moe", ["--enforce-eager"]),
        ("gpt_oss", ["--enforce-eager", *TWO_RANKS]),
        ("qwen3_moe", ["--enforce-eager", *TWO_RANKS, "--enable-expert-parallel"]),
        ("gpt_oss", []),
    ],
    ids=["gpt_oss-eager", "qwen3_moe-eager", "gpt_oss-tp2", "qwen3_moe-ep2", "gpt_oss-compiled"],
)
def test_serves_the_logits_of_the_dequantised_model(model_type, options, tmp_path):
    stock = make_model(model_type)
    folder, log = save_model(stock, MODELS[model_type], tmp_path / "model"), tmp_path / "log"
    request = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0}
    request |= {"logprobs": VOCABULARY, "return_token_ids": True}
    with serving(folder, options, log) as url:
        [choice] = json.loads(ask(f"{url}/v1/completions", json.dumps(request).encode()))["choices"]
    assert "moe4 runs the" in log.read_text()

    steps = choice["logprobs"]["top_logprobs"]
    served = torch.tensor([[step[f"token_id:{i}"] for i in range(VOCABULARY)] for step in steps])
    tokens = torch.tensor([PROMPT + choice["token_ids"][:-1]])
    expected = stock(tokens).logits[0, -NEW_TOKENS:]
    # Log-probabilities are logits less a constant. The rest of vLLM's model is in BF16.
    error = relative_error(*(one - one.mean(1, keepdim=True) for one in (served, expected)))
    print(f"\n{model_type} {options}: logits differ by {error:.3%}")
    assert error < 0.02
