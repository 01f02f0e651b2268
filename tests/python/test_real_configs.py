"""The configurations of published checkpoints, from the folder that MOE4_TEST_CONFIGS names."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

import moe4

FOLDER = os.environ.get("MOE4_TEST_CONFIGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="MOE4_TEST_CONFIGS is not set")

# The built-in model that each is, its dialect, its format and its number of MoE layers.
CHECKPOINTS = {
    "RedHatAI--DeepSeek-V4-Flash-NVFP4-FP8": (
        "deepseek-v4-flash",
        "compressed-tensors",
        "nvfp4",
        43,
    ),
    "RedHatAI--Qwen3.5-122B-A10B-NVFP4": ("qwen3.5-122b", "compressed-tensors", "nvfp4", 48),
    "deepseek-ai--DeepSeek-V4-Flash": ("deepseek-v4-flash", "deepseek-v4", "mxfp4", 43),
    "moonshotai--Kimi-K3": ("kimi-k3", "compressed-tensors", "mxfp4", 92),
    "nvidia--DeepSeek-V3.1-NVFP4": ("deepseek-v3", "modelopt", "nvfp4", 58),
    "nvidia--DeepSeek-V4-Flash-NVFP4": ("deepseek-v4-flash", "modelopt", "nvfp4", 43),
    "nvidia--Gemma-4-26B-A4B-NVFP4": ("gemma-4-26b-a4b", "modelopt", "nvfp4", 30),
    "nvidia--MiniMax-M2.5-NVFP4": ("minimax-m2", "modelopt", "nvfp4", 62),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": ("nemotron-3-nano", "modelopt", "nvfp4", 23),
    "nvidia--Qwen3-235B-A22B-NVFP4": ("qwen3-235b", "modelopt", "nvfp4", 94),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": ("qwen3.5-35b", "modelopt", "nvfp4", 40),
    "openai--gpt-oss-120b": ("gpt-oss-120b", "gpt-oss", "mxfp4", 36),
    "openai--gpt-oss-20b": ("gpt-oss-20b", "gpt-oss", "mxfp4", 24),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_matches_the_built_in_model(name):
    model, dialect, format, layers = CHECKPOINTS[name]
    checkpoint = moe4.Checkpoint(Path(FOLDER, name))
    assert checkpoint.spec == replace(moe4.model_spec(model), format=format)
    assert (checkpoint.dialect, len(checkpoint.moe_layers)) == (dialect, layers)
    assert checkpoint.hash_layers == ([0, 1, 2] if model == "deepseek-v4-flash" else [])
    assert checkpoint.router_input == (7168 if model == "kimi-k3" else checkpoint.spec.hidden)


def test_refuses_int4():
    with pytest.raises(moe4.CheckpointError, match="INT4"):
        moe4.Checkpoint(Path(FOLDER, "moonshotai--Kimi-K2.5"))
