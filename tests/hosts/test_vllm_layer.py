"""vLLM's own MoE layer, configuration and loaders, with the plugin. Ranks run in turn."""

import contextlib
import json
import logging
from unittest import mock

import pytest

pytest.importorskip("vllm")

import torch
import transformers
from agreement import assert_within_bounds, needs_cuda
from layers import DEVICE, EXPERTS, TOP_K, cached_layer, captured, route
from small_models import CONFIGS
from vllm import config as configs
from vllm import distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import gpt_oss
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

import moe4
import moe4.vllm
from moe4 import _hosting, _serving

MAX_TOKENS = 300
FAMILIES = {
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM"),
    "deepseek-v4": ("deepseek_v4", "DeepseekV4ForCausalLM"),
}


@pytest.fixture(scope="module", autouse=True)
def _vllm(tmp_path_factory):
    moe4.vllm.register()
    with configs.set_current_vllm_config(configs.VllmConfig()):
        store = tmp_path_factory.mktemp("vllm") / "store"
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
    init_workspace_manager(torch.device(DEVICE))


@pytest.fixture
def forced(monkeypatch):
    """On Hopper the plugin needs no asking."""
    if moe4.describe(DEVICE).capability != 90:
        monkeypatch.setenv("MOE4_ENABLE", "1")


@pytest.fixture
def log():
    _hosting.say_once.cache_clear()
    lines, handler, logger = [], logging.Handler(), logging.getLogger("vllm.moe4")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture
def prepare(tmp_path):
    """Gives a dialect's layer, and what vLLM makes of its model's config.json."""

    def layer_and_config(dialect):
        layer = cached_layer(dialect)
        model_type, architecture = FAMILIES.get(dialect, ("minimax_m2", "MiniMaxM2ForCausalLM"))
        settings = transformers.AutoConfig.for_model(model_type).to_dict()
        settings |= {"architectures": [architecture], "quantization_config": CONFIGS[dialect]}
        settings |= {"num_local_experts": EXPERTS, "intermediate_size": layer.intermediate}
        settings.pop("mlp_layer_types", None)  # transformers adds this to DeepSeek-V4's.
        (tmp_path / "config.json").write_text(json.dumps(settings))
        model = configs.ModelConfig(
            str(tmp_path), skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True
        )
        config = configs.VllmConfig(model_config=model)
        config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
        return layer, config

    return layer_and_config


@contextlib.contextmanager
def as_rank(config, rank=0, size=1):
    """The ranks' sum is left to the caller."""
    place = {"rank": rank, "rank_in_group": rank, "world_size": size, "all_reduce": lambda x: x}
    with (
        mock.patch.multiple(distributed.get_tp_group(), **place),
        mock.patch.multiple(distributed.get_ep_group(), **place),
        configs.set_current_vllm_config(config),
    ):
        yield


class Block(torch.nn.Module):
    """A layer made with its model's arguments, but for routing, whose kernels are not at issue."""

    def __init__(self, layer, config, **changes):
        super().__init__()
        self.config = config
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        arguments = {"ckpt_names": ("w1", "w2", "w3")}
        if layer.dialect == "gpt-oss":
            arguments = {"activation": "swigluoai", "has_bias": True}
            arguments["routed_experts_cls"] = gpt_oss.GptOssRoutedExperts
        elif layer.dialect == "deepseek-v4":
            arguments |= {"swiglu_limit": 10.0, "routed_scaling_factor": layer.scale}

        def scaled_route(gating_output, topk, **_):
            weights, ids = route(gating_output)
            return layer.scale * weights[:, :topk], ids[:, :topk].contiguous()

        arguments = {"top_k": TOP_K, "custom_routing_function": scaled_route} | arguments | changes
        with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
            self.experts = FusedMoEFactory(
                num_experts=EXPERTS,
                hidden_size=layer.hidden,
                intermediate_size=layer.intermediate,
                quant_config=config.quant_config,
                prefix="model.layers.0.mlp.experts",
                **arguments,
            )
            reload.record_metadata_for_reloading(self)

    @property
    def routed(self):
        return self.experts.routed_experts

    @property
    def engine(self):
        return self.routed.quant_method.moe_kernel.fused_experts.engine

    def load(self, layer):
        if layer.dialect != "gpt-oss":
            tensors = [(f"{e}.{role}.{name}", t) for e, role, name, t in layer.expert_tensors()]
            list(self.routed.load_weights(tensors))
            return self
        # Its loader belongs to the whole model, of which only this block is needed.
        model = gpt_oss.GptOssModel.__new__(gpt_oss.GptOssModel)
        torch.nn.Module.__init__(model)
        model.config = self.config.model_config.hf_config
        model.parallel_config = self.config.parallel_config
        model.quant_config = self.config.quant_config
        model.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"mlp": self})])
        named = [(f"layers.0.mlp.experts.{name}", t) for name, t in layer.stacked_tensors()]
        model.load_weights(gpt_oss.GptOssForCausalLM.hf_to_vllm_mapper.apply(named))
        return self

    def finish(self):
        process_weights_after_loading(self, self.config.model_config, torch.device(DEVICE))
        return self

    def forward(self, x, logits):
        with set_forward_context(None, self.config, num_tokens=len(x)):
            return self.experts(x, logits)


@pytest.mark.parametrize("split", ["whole", "tp", "ep"])
@pytest.mark.parametrize("dialect", CONFIGS)
@pytest.mark.usefixtures("forced")
def test_matches_eagerly_and_in_a_graph(dialect, split, prepare):
    layer, config = prepare(dialect)
    config.parallel_config.enable_expert_parallel = split == "ep"
    total, size = 0, 1 if split == "whole" else 8
    for rank in range(size):
        with as_rank(config, rank, size):
            block = Block(layer, config).load(layer).finish()
            output = block(layer.x, layer.logits)
            if DEVICE == "cuda":
                assert torch.equal(captured(block, layer)(), output)
        assert block.engine.local_experts == (EXPERTS // 8 if split == "ep" else EXPERTS)
        assert (block.engine.spec.intermediate < layer.intermediate) == (split == "tp")
        total += output.float()
    batch, token = assert_within_bounds(total, layer.expected)
    print(f"\n{dialect}, {split}, {block.engine.backend}: {batch:.3%}, worst token {token:.3%}")


@pytest.mark.usefixtures("forced")
def test_tunes_in_eager_mode_and_keeps_one_copy(prepare):
    layer, config = prepare("gpt-oss")
    with as_rank(config):
        block = Block(layer, config)
        loaded = sum(parameter.nbytes for parameter in block.parameters())
        block.load(layer).finish()
    buckets = sorted(block.engine.tuned_tactics)
    print(f"\ntuned at {buckets}")
    assert buckets[0] == 1
    assert buckets[-1] >= MAX_TOKENS
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in block.parameters()}
    assert sum(storage.nbytes() for storage in storages.values()) < 1.4 * loaded


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("dialect", ["gpt-oss", "modelopt"])
@pytest.mark.usefixtures("forced")
def test_reloads_weights_in_place(dialect, mode, prepare, monkeypatch):
    if mode == "direct":
        direct = pytest.importorskip(f"{reload.__name__}.direct")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old, config = prepare(dialect)
    with as_rank(config):
        block = Block(old, config).load(old).finish()
        address = block.routed.moe4_packed.data_ptr()
        for layer in [cached_layer(dialect, 1), old]:
            block(layer.x, layer.logits)
            replay = DEVICE == "cuda" and captured(block, layer)
            if mode == "direct":
                direct.begin_direct_reload(block)
                block.load(layer)
                direct.finish_direct_reload(block, config.model_config, torch.device(DEVICE))
            else:
                reload.initialize_layerwise_reload(block)
                reload.finalize_layerwise_reload(block.load(layer), config.model_config)
            assert block.routed.moe4_packed.data_ptr() == address
            output = replay() if replay else block(layer.x, layer.logits)
            assert_within_bounds(output, layer.expected)


@pytest.mark.usefixtures("forced")
def test_load_balancing_can_move_experts(prepare):
    layer, config = prepare("modelopt")
    order = torch.randperm(EXPERTS, device=DEVICE)
    with as_rank(config):
        block = Block(layer, config).load(layer).finish()
        assert block.routed.quant_method.supports_eplb
        for rows in block.routed.get_expert_weights():
            rows.copy_(rows[order])
        assert_within_bounds(block(layer.x, layer.logits[:, order]), layer.expected)


@pytest.mark.usefixtures("forced")
def test_takes_the_batched_format(prepare):
    """DeepEP needs several GPUs, so vLLM's own exchange for one rank lays the tokens out."""
    layer, config = prepare("deepseek-v4")
    exchange = BatchedPrepareAndFinalize(64, EXPERTS, num_dispatchers=1, rank=0)
    with (
        as_rank(config),
        mock.patch("moe4.vllm._method.maybe_make_prepare_finalize", return_value=exchange),
    ):
        block = Block(layer, config).load(layer).finish()
        assert_within_bounds(block(layer.x, layer.logits), layer.expected)


@pytest.mark.usefixtures("forced")
def test_weighs_the_input_once(prepare):
    layer, config = prepare("compressed-nvfp4")
    with as_rank(config):
        block = Block(layer, config, top_k=1, apply_router_weight_on_input=True)
        output = block.load(layer).finish()(layer.x, layer.logits)
    weights, ids = route(layer.logits)
    x = layer.x * weights[:, :1].bfloat16()
    expected = [layer.expert(int(ids[t, 0]), x[t]) for t in range(len(x))]
    assert_within_bounds(output, torch.stack(expected))


@pytest.mark.usefixtures("forced")
def test_follows_the_batch_invariant_switch(prepare, monkeypatch):
    layer, config = prepare("gpt-oss")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with as_rank(config):
        block = Block(layer, config).load(layer).finish()
        assert block.routed.quant_method.plan.batch_invariant
        assert torch.equal(block(layer.x[:1], layer.logits[:1]), block(layer.x, layer.logits)[:1])


@needs_cuda
@pytest.mark.usefixtures("forced")
def test_takes_lossy_activations_from_the_environment(prepare, monkeypatch):
    layer, config = prepare("gpt-oss")
    monkeypatch.setenv("MOE4_ACTIVATIONS", "fp8")
    with as_rank(config):
        block = Block(layer, config).load(layer).finish()
        # Small batches gain nothing by rounding.
        output = block(layer.x.repeat(100, 1), layer.logits.repeat(100, 1))[: len(layer.x)]
    assert 0.01 < (output - layer.expected).norm() / layer.expected.norm() < 0.06


@pytest.fixture
def no_stock_kernel():
    failure = NotImplementedError("no kernel for this family")
    with mock.patch.object(modelopt, "select_nvfp4_moe_backend", side_effect=failure):
        yield


@pytest.mark.skipif(
    not moe4.support("gpt-oss-20b", "sm_120").backend, reason="needs a build for SM 12.0"
)
@pytest.mark.usefixtures("no_stock_kernel")
def test_takes_minimax_on_sm120_when_vllm_has_no_kernel(prepare, log, monkeypatch):
    layer, config = prepare("modelopt")
    monkeypatch.setattr(_serving, "describe", lambda _: moe4._native.assume_device("sm_120"))
    with as_rank(config):
        assert Block(layer, config).routed.quant_method.plan.spec.format == "nvfp4"
    [line] = log
    print(line)
    assert line.startswith("moe4 runs the nvfp4 experts on ")
    assert line.endswith("vLLM has no kernel for them here")


@pytest.mark.parametrize("nvcc", [True, False])
def test_takes_an_unmeasured_device_only_for_want_of_nvcc(nvcc, prepare, log, monkeypatch):
    layer, config = prepare("modelopt")
    monkeypatch.setattr(_serving, "_HOPPER", None)
    choice = modelopt.NvFp4MoeBackend.FLASHINFER_CUTLASS, mock.Mock()
    monkeypatch.setattr(modelopt, "select_nvfp4_moe_backend", lambda **_: choice)
    monkeypatch.setattr("moe4.vllm._selection._has_nvcc", lambda: nvcc)
    with as_rank(config):
        assert hasattr(Block(layer, config).routed.quant_method, "plan") != nvcc
    [line] = log
    assert ("stands aside: it is not measured" if nvcc else "CUTLASS, needs nvcc") in line


OBSTACLES = {
    "--moe-backend is marlin": lambda c: setattr(c.kernel_config, "moe_backend", "marlin"),
    "no LoRA": lambda c: setattr(c, "lora_config", configs.LoRAConfig()),
    "sleep mode": lambda c: setattr(c.model_config, "enable_sleep_mode", True),
    "not offload": lambda c: setattr(c.offload_config.uva, "cpu_offload_gb", 1),
}


@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.usefixtures("no_stock_kernel")
def test_stands_aside_and_leaves_vllm_its_own_error(reason, prepare, log, monkeypatch):
    layer, config = prepare("modelopt")
    OBSTACLES[reason](config)
    with as_rank(config):
        with pytest.raises(NotImplementedError, match="no kernel for this family"):
            Block(layer, config)
        [line] = log
        assert line.startswith("moe4 stands aside")
        assert reason in line
        monkeypatch.setenv("MOE4_ENABLE", "1")
        with pytest.raises(moe4.UnsupportedError, match=f"MOE4_ENABLE is 1, but .*{reason}"):
            Block(layer, config)


def test_refuses_a_split_that_cuts_through_blocks(prepare, monkeypatch):
    layer, config = prepare("compressed-nvfp4")
    monkeypatch.setenv("MOE4_ENABLE", "1")
    with as_rank(config, 0, 32), pytest.raises(moe4.UnsupportedError, match="width, 8, is no"):
        Block(layer, config)


@pytest.mark.usefixtures("no_stock_kernel")
def test_can_be_turned_off(prepare, log, monkeypatch):
    layer, config = prepare("modelopt")
    monkeypatch.setenv("MOE4_ENABLE", "0")
    with as_rank(config), pytest.raises(NotImplementedError):
        Block(layer, config)
    assert log == ["moe4 stands aside: MOE4_ENABLE is 0"]


def test_stands_aside_on_a_vllm_that_it_does_not_know(log, monkeypatch):
    monkeypatch.setattr("vllm.__version_tuple__", (0, 99, 0))
    moe4.vllm.register()
    [line] = log
    assert line.startswith("moe4 stands aside: it knows vLLM 0.32 to")
