"""Each family against its own MoE module in transformers, under the names that it saves."""

import json
import re

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from agreement import PLACES, assert_within_bounds  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

import moe4  # noqa: E402

HIDDEN, INTERMEDIATE, EXPERTS, VOCABULARY, LAYERS, TOKENS = 128, 96, 16, 50, 4, 37
GROUPED = {"n_group": 4, "topk_group": 2}

# Each is a model type, and what differs from that type's defaults.
CASES = {
    "deepseek_v3": ("deepseek_v3", {}),
    "deepseek_v3-unnormalised": ("deepseek_v3", {"norm_topk_prob": False, **GROUPED}),
    "deepseek_v32": ("deepseek_v32", {}),
    "deepseek_v4": ("deepseek_v4", {}),
    "deepseek_v4-hash": ("deepseek_v4", {"num_hash_layers": LAYERS}),
    "deepseek_v4-sigmoid": ("deepseek_v4", {"scoring_func": "sigmoid", "swiglu_limit": 3.0}),
    "gemma4": ("gemma4", {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 4}),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "glm4v_moe": ("glm4v_moe", {}),
    "glm5_next": ("glm5_next", {}),
    "glm_moe_dsa": ("glm_moe_dsa", {}),
    "gpt_oss": ("gpt_oss", {}),
    "kimi_k25": ("kimi_k25", {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}),
    "kimi_linear": ("kimi_linear", {}),
    "llama4": ("llama4", {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2}),
    "minimax_m2": ("minimax_m2", {}),
    "minimax_m3_vl": ("minimax_m3_vl", {}),
    "mistral4": ("mistral4", {}),
    "mistral4-grouped": ("mistral4", {"routed_scaling_factor": 2.0, **GROUPED}),
    "mixtral": ("mixtral", {}),
    "mixtral-gelu": ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "ME*E"}),
    "nemotron_h-latent": ("nemotron_h", {"hybrid_override_pattern": "M-*E", "moe_latent_size": 64}),
    "olmoe": ("olmoe", {}),
    "qwen2_moe": ("qwen2_moe", {"decoder_sparse_step": 2}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe-unnormalised": ("qwen3_moe", {}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {}),
    "qwen4_exp": ("qwen4_exp", {"layer_types": ["linear_attention"] * LAYERS}),
}
SMALL = {
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "moe_intermediate_size": INTERMEDIATE,
    "n_routed_experts": EXPERTS,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def empty_model(model_type, changes):
    default = transformers.AutoConfig.for_model(model_type)
    stated = default.get_text_config().to_dict()
    settings = {key: value for key, value in SMALL.items() if key in stated} | changes
    if "text_config" in default.sub_configs:
        config = type(default)(text_config=settings)
        auto = transformers.AutoModelForImageTextToText
    else:
        config, auto = type(default)(**settings), transformers.AutoModelForCausalLM
    if model_type == "mistral4":  # Released only inside a vision model.
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return auto.from_config(config, experts_implementation="eager", dtype=torch.float32)


def moe_blocks(model):
    """The modules that own experts, with their names, by layer."""
    return {
        int(re.search(r"layers\.(\d+)", name)[1]): (name, module)
        for name, module in model.named_modules()
        if hasattr(module, "experts")
    }


def is_expert_matrix(name):
    return re.search(r"(^|\.)experts\.", name) and not name.endswith("bias")


def fill(block, transposed):
    """Random weights. The experts' are exact in both formats, and large enough to be clamped."""
    block.to_empty(device="cpu").eval().requires_grad_(False)
    for name, tensor in block.state_dict().items():
        if "shared_expert" in name:
            tensor.zero_()
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, : tensor.shape[1]])
        elif is_expert_matrix(name):
            rows = (tensor.mT if transposed else tensor).normal_(std=0.5)
            rows.copy_(moe4.dequantize(moe4.quantize(rows, "mxfp4"), "mxfp4"))
        elif name.endswith("scale"):
            tensor.uniform_(0.5, 4)
        else:
            tensor.normal_(std=0.1)


def as_nvfp4(rows):
    """ModelOpt's tensors for values that are exact in MXFP4."""
    matrix = moe4.quantize(rows, "mxfp4")
    shift = int(torch.randint(-5, 1, ()))
    scales = torch.exp2(matrix.scales.float() - 127 - shift).repeat_interleave(2, -1)
    return matrix.codes, scales.to(torch.float8_e4m3fn), torch.tensor(2.0**shift)


def quantised(name, tensor, model_type):
    """What a saved float tensor becomes in the FP4 release of that family."""
    module = name.removesuffix(".weight")
    if model_type == "gpt_oss":
        matrix = moe4.quantize(tensor.mT, "mxfp4")
        yield f"{name}_blocks", matrix.codes.unflatten(-1, (-1, 16))
        yield f"{name}_scales", matrix.scales
    elif model_type == "deepseek_v4":
        matrix = moe4.quantize(tensor, "mxfp4")
        yield name, matrix.codes.view(torch.int8)
        yield f"{module}.scale", matrix.scales.view(torch.float8_e8m0fnu)
    elif model_type == "llama4":
        codes, scales, global_scale = as_nvfp4(tensor.mT)
        yield from {name: codes.mT, f"{name}_weight_scale": scales.mT}.items()
        yield f"{name}_weight_scale_2", global_scale
    elif tensor.ndim == 3:
        experts, _, stack = name.rpartition(".")
        roles = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, fused in enumerate(tensor):
            for role, rows in zip(roles, fused.chunk(len(roles)), strict=True):
                yield from quantised(f"{experts}.{expert}.{role}.weight", rows, model_type)
    else:
        yield from zip([name, f"{name}_scale", f"{name}_scale_2"], as_nvfp4(tensor), strict=True)


def save_quantised(model, prefix, block, folder, model_type):
    state = {f"{prefix}.{name}": tensor for name, tensor in block.state_dict().items()}
    model.save_pretrained(folder, state_dict=state)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts = quantised(name, tensor, model_type) if is_expert_matrix(name) else [(name, tensor)]
        tensors.update((name, part.contiguous().clone()) for name, part in parts)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "gpt_oss": {"quant_method": "mxfp4"},
        "deepseek_v4": {"quant_method": "fp8", "expert_dtype": "fp4"},
    }.get(model_type, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    (folder / "config.json").write_text(json.dumps(config))


def run_module(block, x, model_type):
    """The module's output, and the arguments that make a layer compute the same."""
    if model_type == "gemma4":  # Its router reads the residual stream.
        residual = (3 * torch.randn_like(x)).bfloat16()
        _, weights, ids = block.router(residual.float())
        return block.experts(x, ids, weights), {"x": x, "router_input": residual}
    if getattr(block, "is_hash", False):
        token_ids = torch.randint(VOCABULARY, (TOKENS,))
        return block(x[None], token_ids)[0], {"x": x, "token_ids": token_ids}
    if isinstance(getattr(block, "fc1_latent_proj", None), torch.nn.Linear):
        latent = block.fc1_latent_proj(x).bfloat16().float()
        _, weights, ids = block.gate(x)
        return block.experts(latent, ids, weights), {"x": latent, "router_input": x}
    result = block(x[None])
    return (result[0] if isinstance(result, tuple) else result).reshape(x.shape), {"x": x}


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    model_type, changes = CASES[request.param]
    model = empty_model(model_type, changes)
    blocks = moe_blocks(model)
    prefix, block = blocks[LAYERS - 1]
    fill(block, transposed=model_type in ("gpt_oss", "llama4"))
    folder = tmp_path_factory.mktemp(request.param)
    save_quantised(model, prefix, block, folder, model_type)
    x = torch.randn(TOKENS, HIDDEN).bfloat16().float()
    return folder, sorted(blocks), *run_module(block, x, model_type)


def test_finds_the_moe_layers(saved):
    folder, layers, *_ = saved
    checkpoint = moe4.Checkpoint(folder)
    assert checkpoint.moe_layers == layers
    assert checkpoint.present_layers == [LAYERS - 1]


@pytest.mark.parametrize("place", PLACES)
def test_agrees_with_transformers(saved, place):
    folder, _, expected, arguments = saved
    layer = moe4.load(folder, LAYERS - 1, **place)
    dtype = torch.bfloat16 if place["device"] == "cuda" else torch.float32
    moved = {
        name: value.to(place["device"], dtype if value.is_floating_point() else value.dtype)
        for name, value in arguments.items()
    }
    _, worst_token = assert_within_bounds(layer(**moved), expected)
    assert layer.backend != "reference" or worst_token < 2e-5
