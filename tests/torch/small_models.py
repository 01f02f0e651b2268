"""Whole models, small, in the layouts of their FP4 releases, each with its float32 twin."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from test_families import as_nvfp4, is_expert_matrix, quantised

import moe4

VOCABULARY = 256
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "moe_intermediate_size": 192,
    "shared_expert_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
DENSE = ["lm_head", "*self_attn*", "*.gate", "*.router"]
DENSE_PATTERNS = ["lm_head", "re:.*self_attn.*", "re:.*gate$"]


def compressed_tensors_config(format):
    size, strategy = {"nvfp4": (16, "tensor_group"), "mxfp4": (32, "group")}[format]
    weights = {"type": "float", "num_bits": 4, "group_size": size, "strategy": strategy}
    weights |= {"symmetric": True, "dynamic": False}
    if format == "mxfp4":
        weights["scale_dtype"] = "torch.uint8"
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format}-pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": DENSE_PATTERNS,
    }


def quark_config():
    weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight | {"is_dynamic": False}, "input_tensors": None},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": DENSE_PATTERNS,
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


CONFIGS = {
    "gpt-oss": {"quant_method": "mxfp4"},
    "deepseek-v4": {
        "quant_method": "fp8",
        "expert_dtype": "fp4",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "modelopt": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": DENSE,
    },
    "compressed-nvfp4": compressed_tensors_config("nvfp4"),
    "compressed-mxfp4": compressed_tensors_config("mxfp4"),
    "quark": quark_config(),
}


def stored_as(dialect, name, tensor, model_type=None):
    """The tensors that stand for a matrix whose values are exact in MXFP4."""
    if dialect == "compressed-nvfp4":
        codes, scales, factor = as_nvfp4(tensor)
        return {
            f"{name}_packed": codes,
            f"{name}_scale": scales,
            f"{name}_global_scale": 1 / factor[None],
        }
    if dialect in ("compressed-mxfp4", "quark"):
        matrix = moe4.quantize(tensor, "mxfp4")
        suffix = "" if dialect == "quark" else "_packed"
        return {name + suffix: matrix.codes, f"{name}_scale": matrix.scales}
    tensors = dict(quantised(name, tensor, model_type))
    if f"{name}_scale_2" in tensors:
        tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.01)
    return tensors


def exact_in_fp4(rows):
    return moe4.dequantize(moe4.quantize(rows, "mxfp4"), "mxfp4")


def make_model(model_type, **changes):
    """The experts outweigh attention, and the routers leave no near-ties for rounding to flip."""
    torch.manual_seed(0)
    default = transformers.AutoConfig.for_model(model_type)
    sizes = {key: value for key, value in SIZES.items() if key in default.to_dict()}
    config = type(default)(**sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.float().eval().requires_grad_(False)
    embeddings = model.get_input_embeddings().weight.normal_()
    # The first features name each token's experts, and no layer writes to them.
    count, top_k = SIZES["num_experts"], config.num_experts_per_tok
    ranks = torch.rand(VOCABULARY, count).argsort()
    embeddings[:, :count] = torch.where(ranks < top_k, 1 + ranks / 2, -1)
    for name, tensor in model.state_dict().items():
        if is_expert_matrix(name):
            rows = tensor.mT if model_type in ("gpt_oss", "llama4_text") else tensor
            rows.normal_(std=0.06)
            if "down" in name:
                rows[:, :count] = 0
            rows.copy_(exact_in_fp4(rows))
        elif name.endswith(("gate.weight", "router.weight")) and len(tensor) == count:
            tensor.copy_(torch.eye(*tensor.shape)[torch.randperm(count)])
        elif name.endswith("tid2eid"):
            tensor.copy_(ranks[:, :top_k])
        elif name.endswith("proj_bias"):
            tensor.normal_(std=0.2)[:, :count] = 0
        if tensor.is_floating_point():
            tensor.copy_(tensor.bfloat16())
    return model


def save_model(model, dialect, folder, convert=lambda name, tensor: None):
    """`convert` may return the tensors that replace one outside the experts."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if is_expert_matrix(name):
            family = model.config.model_type.removesuffix("_text")
            parts = stored_as(dialect, name, tensor, family)
        else:
            narrow = tensor.bfloat16() if tensor.is_floating_point() else tensor
            parts = convert(name, tensor) or {name: narrow}
        tensors |= {key: part.contiguous().clone() for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": CONFIGS[dialect], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.to(expected) - expected).norm() / expected.norm())
