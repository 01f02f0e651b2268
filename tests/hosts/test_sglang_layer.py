"""SGLang's own MoE layer, dispatcher and loaders, with the plugin. Ranks run in turn."""

import contextlib
import logging
import types

import pytest

pytest.importorskip("sglang")

import torch
from agreement import assert_within_bounds
from layers import DEVICE, EXPERTS, TOP_K, cached_layer, captured, route
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context, get_flags, get_parallel
from small_models import CONFIGS

import moe4
import moe4.sglang
from moe4 import _hosting

MAX_TOKENS = 300
CONFIG_CLASSES = {
    "gpt-oss": Mxfp4Config,
    "deepseek-v4": Fp8Config,
    "modelopt": ModelOptFp4Config,
    "compressed-nvfp4": CompressedTensorsConfig,
    "compressed-mxfp4": CompressedTensorsConfig,
}
ARGUMENTS = {
    "gpt-oss": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True},
    "deepseek-v4": {"swiglu_limit": 10.0, "routed_scaling_factor": 1.5},
}
# As the models' loaders do.
RENAMED = {
    ("deepseek-v4", "weight_scale"): "weight_scale_inv",
    ("compressed-mxfp4", "weight_packed"): "weight",
}


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    moe4.sglang.register()
    HookRegistry.apply_hooks()


@pytest.fixture
def forced(monkeypatch):
    """On Hopper the plugin needs no asking."""
    if moe4.describe(DEVICE).capability != 90:
        monkeypatch.setenv("MOE4_ENABLE", "1")


@contextlib.contextmanager
def as_rank(split="tp", rank=0, size=1, **settings):
    """The ranks' sum is left to the caller."""
    places = {"moe_tp_size": 1, "moe_tp_rank": 0, "moe_ep_size": 1, "moe_ep_rank": 0}
    places |= {f"moe_{split}_size": size, f"moe_{split}_rank": rank}
    settings |= {"tp_size": size, "ep_size": places["moe_ep_size"]}
    with (
        get_context().override_server_args(chunked_prefill_size=MAX_TOKENS, **settings),
        get_parallel().override(tp_rank=rank, tp_group=None, **places),
    ):
        yield


def make_experts(layer):
    config = CONFIG_CLASSES[layer.dialect].from_config(dict(CONFIGS[layer.dialect]))
    if layer.dialect == "deepseek-v4":  # The model's loader says so.
        config.is_fp4_experts = True
    with torch.device(DEVICE):
        return FusedMoE(
            EXPERTS,
            layer.hidden,
            layer.intermediate,
            layer_id=0,
            top_k=TOP_K,
            params_dtype=torch.bfloat16,
            quant_config=config,
            prefix="model.layers.0.mlp.experts",
            **ARGUMENTS.get(layer.dialect, {}),
        )


def load(experts, layer):
    if layer.dialect == "gpt-oss":
        # Its loader belongs to the whole model, of which only this block is needed.
        model = torch.nn.ModuleDict({"experts": experts})
        model.config = types.SimpleNamespace(
            intermediate_size=layer.intermediate, num_local_experts=EXPERTS
        )
        model._is_on_this_pp_rank = lambda name: True
        tensors = [(f"experts.{name}", tensor) for name, tensor in layer.stacked_tensors()]
        GptOssForCausalLM._load_mxfp4_experts_weights(model, tensors)
    else:
        for expert, role, suffix, tensor in layer.expert_tensors():
            name = ("w2_" if role == "w2" else "w13_") + RENAMED.get(
                (layer.dialect, suffix), suffix
            )
            parameter = getattr(experts, name)
            parameter.weight_loader(parameter, tensor, name, shard_id=role, expert_id=expert)
    experts.quant_method.process_weights_after_loading(experts)

    def run(x, logits):
        assert not experts.should_fuse_routed_scaling_factor_in_topk
        return experts(x, StandardTopKOutput(*route(logits), logits))

    return run


@pytest.mark.parametrize("split", ["whole", "tp", "ep"])
@pytest.mark.parametrize("dialect", CONFIG_CLASSES)
@pytest.mark.usefixtures("forced")
def test_matches_eagerly_and_in_a_graph(dialect, split):
    layer, total, size = cached_layer(dialect), 0, 1 if split == "whole" else 8
    for rank in range(size):
        with as_rank("ep" if split == "ep" else "tp", rank, size):
            experts = make_experts(layer)
            run = load(experts, layer)
            output = run(layer.x, layer.logits)
            if DEVICE == "cuda":
                assert torch.equal(captured(run, layer)(), output)
        engine = experts.quant_method.engine
        assert engine.local_experts == (EXPERTS // 8 if split == "ep" else EXPERTS)
        assert (engine.spec.intermediate < layer.intermediate) == (split == "tp")
        assert max(engine.tuned_tactics) >= MAX_TOKENS
        total += output.float()
    batch, token = assert_within_bounds(total, layer.expected)
    print(f"\n{dialect}, {split}, {engine.backend}: {batch:.3%}, worst token {token:.3%}")


@pytest.mark.parametrize("runner", ["marlin", "flashinfer_mxfp4"])
@pytest.mark.parametrize("dialect", ["gpt-oss", "deepseek-v4"])
@pytest.mark.usefixtures("forced")
def test_replaces_the_runner_that_sglang_chose_itself(dialect, runner):
    if runner == "flashinfer_mxfp4":
        pytest.importorskip("flashinfer")
    layer = cached_layer(dialect)
    with as_rank(), get_flags().moe.override(runner_backend=MoeRunnerBackend(runner)):
        run = load(make_experts(layer), layer)
        assert_within_bounds(run(layer.x, layer.logits), layer.expected)


@pytest.mark.usefixtures("forced")
def test_follows_the_deterministic_switch():
    layer = cached_layer("gpt-oss")
    with as_rank(enable_deterministic_inference=True):
        experts = make_experts(layer)
        run = load(experts, layer)
        assert experts.quant_method.plan.batch_invariant
        assert torch.equal(run(layer.x[:1], layer.logits[:1]), run(layer.x, layer.logits)[:1])


@pytest.mark.parametrize(
    ("settings", "explicit", "reason"),
    [
        ({}, True, "--moe-runner-backend is marlin"),
        ({"enable_lora": True}, False, "it has no LoRA"),
        ({"enable_memory_saver": True}, False, "it is not tested with --enable-memory-saver"),
        ({"cpu_offload_gb": 1}, False, "it does not offload weights"),
    ],
)
def test_stands_aside(settings, explicit, reason, caplog):
    _hosting.say_once.cache_clear()
    caplog.set_level(logging.INFO, "moe4.sglang")
    runner = {"runner_backend": MoeRunnerBackend.MARLIN, "runner_backend_explicit": explicit}
    with as_rank(**settings), get_flags().moe.override(**runner):
        assert not hasattr(make_experts(cached_layer("gpt-oss")).quant_method, "plan")
    assert f"moe4 stands aside: {reason}" in caplog.messages
