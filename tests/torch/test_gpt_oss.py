"""Full-size gpt-oss layers as Hugging Face ships them, on a GPU. -s shows the figures."""

import shutil
import statistics
import time

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from agreement import assert_within_bounds, needs_cuda  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # noqa: E402
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP  # noqa: E402

import moe4  # noqa: E402

pytestmark = needs_cuda
DEVICE, LAYER, WIDTH = "cuda", 5, 2880
MIB = 1 << 20


def write_layer(folder, experts):
    """Random weights whose outputs reach the activation's clamps. Returns them and the config."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        tensors = {
            "router.weight": (torch.randn(experts, WIDTH) / WIDTH**0.5).bfloat16(),
            "router.bias": (0.1 * torch.randn(experts)).bfloat16(),
        }
        for name, rows in {"experts.gate_up_proj": 2 * WIDTH, "experts.down_proj": WIDTH}.items():
            blocks = (experts, rows, WIDTH // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(118, 123, blocks, dtype=torch.uint8)
            tensors[f"{name}_bias"] = torch.randn(experts, rows).bfloat16()
    named = {f"model.layers.{LAYER}.mlp.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")
    config = transformers.GptOssConfig(
        num_local_experts=experts,
        quantization_config={"quant_method": "mxfp4"},
        experts_implementation="eager",
    )
    config.save_pretrained(folder)
    return tensors, config


@pytest.fixture(scope="module")
def layer_and_module(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss-20b")
    tensors, config = write_layer(folder, 32)
    for name in ["experts.gate_up_proj", "experts.down_proj"]:
        packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*packed, dtype=torch.float32)
    with torch.device("meta"):
        module = GptOssMLP(config)
    module.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    layer = moe4.load(folder, layer=LAYER, device=DEVICE)
    shutil.rmtree(folder)
    return layer, module.eval().requires_grad_(False)


def test_takes_no_tokens(layer_and_module):
    layer, _ = layer_and_module
    assert layer(torch.empty(0, WIDTH, dtype=torch.bfloat16, device=DEVICE)).shape == (0, WIDTH)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 17, 64, 127, 257, 1023, 4097, 16383, 16384])
def test_agrees_with_transformers(layer_and_module, tokens, dtype):
    layer, module = layer_and_module
    torch.manual_seed(tokens)
    x = torch.randn(tokens, WIDTH, device=DEVICE).to(dtype)
    expected = module(x.float()[None])[0][0]
    logits, weights, ids = module.router(x.float())
    batch, token = assert_within_bounds(layer(x, ids, weights), expected)

    our_ids, our_weights = layer.route(x)
    # Both list the best first, so only a near-tie can put another expert in a slot.
    chosen = logits.gather(1, our_ids.long())
    torch.testing.assert_close(chosen, logits.gather(1, ids), rtol=0, atol=1e-4)
    torch.testing.assert_close(our_weights, weights, rtol=0, atol=1e-4)
    same = (our_ids.sort().values == ids.sort().values).all(dim=1)
    assert_within_bounds(layer(x)[same], expected[same])
    print(f"\n{tokens} tokens: {batch:.3%}, worst {token:.3%}, {int((~same).sum())} near-ties")


def test_loads_a_120b_layer_quickly_and_compactly(tmp_path):
    write_layer(tmp_path, 128)
    on_disk = (tmp_path / "model.safetensors").stat().st_size
    seconds, extra = [], []
    for _ in range(3):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, (free, _) = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()
        start = time.perf_counter()
        layer = moe4.load(tmp_path, layer=LAYER, device=DEVICE)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        packed = 128 * layer.engine.expert_bytes
        # The driver's figure sees what moe4 keeps from its own allocator, too.
        used = max(
            torch.cuda.max_memory_allocated() - allocated, free - torch.cuda.mem_get_info()[0]
        )
        extra.append(used - packed)
        del layer
    shutil.rmtree(tmp_path)
    print(f"\nseconds {seconds}, packed {packed / on_disk:.4f} of the file, extra bytes {extra}")
    assert packed <= 1.03 * on_disk
    assert max(extra) <= 256 * MIB
    assert statistics.median(seconds) < 0.5
