"""Small checkpoints in each dialect, written with NumPy alone."""

import json
import math
from dataclasses import dataclass, field

import numpy as np

EXPERTS, HIDDEN, INTERMEDIATE = 2, 64, 32
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 1,
    "num_hidden_layers": 2,
}
SHAPES = {
    "gate": (INTERMEDIATE, HIDDEN),
    "up": (INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


def safetensors_bytes(tensors):
    """`tensors` maps names to a safetensors type and an array of that type's width."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, array) in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    return with_header(json.dumps(header)) + data


def with_header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def floats(*shape):
    return "F32", np.random.default_rng(shape).uniform(0.5, 1, shape).astype(np.float32)


@dataclass
class Files:
    """Layer 1 of a model. `matrices` holds what each expert's (codes, scales) should read as."""

    config: dict
    tensors: dict = field(default_factory=dict)
    matrices: dict = field(default_factory=dict)

    def draw(self, expert, role, block):
        rng = np.random.default_rng(len(self.matrices))
        rows, columns = SHAPES[role]
        codes = rng.integers(256, size=(rows, columns // 2), dtype=np.uint8)
        scales = rng.integers(118, 127, size=(rows, columns // block), dtype=np.uint8)
        self.matrices[expert, role] = codes, scales
        return codes, scales

    def add_experts(self, block, modules, block_size, codes, scales, scalars=()):
        """`codes` and `scales` are each a suffix and a type."""
        for expert in range(EXPERTS):
            for role, module in zip(SHAPES, modules, strict=True):
                name = f"{block}.experts.{expert}.{module}"
                arrays = self.draw(expert, role, block_size)
                for (suffix, dtype), array in zip([codes, scales], arrays, strict=True):
                    self.tensors[f"{name}.{suffix}"] = dtype, array
                for suffix in scalars:
                    self.tensors[f"{name}.{suffix}"] = floats()
        self.tensors[f"{block}.gate.weight"] = floats(EXPERTS, HIDDEN)
        return self

    def interleaved(self, expert):
        """MXFP4 (codes, scales) for gate and up together, and for down."""
        gate, up, down = (self.draw(expert, role, 32) for role in SHAPES)
        pairs = zip(gate, up, strict=True)
        return [np.stack(pair, axis=1).reshape(2 * INTERMEDIATE, -1) for pair in pairs], down

    def add_stacks(self, modules, codes, scales):
        stacks = zip(*map(self.interleaved, range(EXPERTS)), strict=True)
        for module, stack in zip(modules, stacks, strict=True):
            all_codes, all_scales = map(np.stack, zip(*stack, strict=True))
            self.tensors[module + codes] = "U8", all_codes.reshape(*all_scales.shape, 16)
            self.tensors[module + scales] = "U8", all_scales
            self.tensors[module + "_bias"] = floats(*all_scales.shape[:2])
        return self

    def add_biased_router(self, module):
        self.tensors[f"{module}.weight"] = floats(EXPERTS, HIDDEN)
        self.tensors[f"{module}.bias"] = floats(EXPERTS)
        return self

    def write(self, folder, shards=0):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if shards == 0:
            (folder / "model.safetensors").write_bytes(safetensors_bytes(self.tensors))
            return folder
        items, homes = list(self.tensors.items()), {}
        each = math.ceil(len(items) / shards)
        for shard in range(shards):
            name, part = f"model-{shard}.safetensors", dict(items[shard * each :][:each])
            (folder / name).write_bytes(safetensors_bytes(part))
            homes |= dict.fromkeys(part, name)
        write_index(folder, homes)
        return folder


def write_index(folder, homes):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def configured(model_type, quantization, **more):
    return Files({"model_type": model_type, "quantization_config": quantization, **SIZES, **more})


BLOCK = "model.layers.1.mlp"
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


def modelopt():
    scales, scalars = ("weight_scale", "F8_E4M3"), ["weight_scale_2", "input_scale"]
    files = configured("qwen3_moe", dict(MODELOPT))
    return files.add_experts(BLOCK, PROJECTIONS, 16, ("weight", "U8"), scales, scalars)


def compressed_tensors():
    weights = {"type": "float", "num_bits": 4, "group_size": 16}
    groups = {"any": {"targets": ["Linear"], "weights": weights}}
    files = configured("qwen3_moe", {"quant_method": "compressed-tensors", "config_groups": groups})
    scales, scalars = ("weight_scale", "F8_E4M3"), ["weight_global_scale", "input_global_scale"]
    return files.add_experts(BLOCK, PROJECTIONS, 16, ("weight_packed", "U8"), scales, scalars)


def deepseek_v4():
    files = configured("deepseek_v4", {"quant_method": "fp8"}, expert_dtype="fp4")
    files.tensors["layers.1.ffn.gate.tid2eid"] = "I64", np.array([[1], [0], [1]])
    modules = ["w1", "w3", "w2"]
    return files.add_experts("layers.1.ffn", modules, 32, ("weight", "I8"), ("scale", "F8_E8M0"))


def quark_config():
    return {"quant_method": "quark", "global_quant_config": {"weight": dict(QUARK_MXFP4)}}


def quark():
    files = configured("qwen3_moe", quark_config())
    return files.add_experts(BLOCK, PROJECTIONS, 32, ("weight", "U8"), ("weight_scale", "U8"))


def quark_nvfp4():
    stages = [{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3", "is_scale_quant": True}]
    files = configured("qwen3_moe", quark_config() | {"global_quant_config": {"weight": stages}})
    scales, scalars = ("weight_scale", "F8_E4M3"), ["weight_scale_2", "input_scale_2"]
    return files.add_experts(BLOCK, PROJECTIONS, 16, ("weight", "U8"), scales, scalars)


def quark_gpt_oss():
    files = configured("gpt_oss", quark_config()).add_biased_router(f"{BLOCK}.router")
    for expert in range(EXPERTS):
        matrices = files.interleaved(expert)
        for module, (codes, scales) in zip(["gate_up_proj", "down_proj"], matrices, strict=True):
            parts = {"weight": ("U8", codes), "weight_scale": ("U8", scales)}
            parts |= {"bias": floats(len(codes)), "input_scale": floats()}
            files.tensors |= {f"{BLOCK}.experts.{expert}.{module}.{k}": v for k, v in parts.items()}
    return files


def gpt_oss():
    files = configured("gpt_oss", {"quant_method": "mxfp4"}).add_biased_router(f"{BLOCK}.router")
    modules = [f"{BLOCK}.experts.gate_up_proj", f"{BLOCK}.experts.down_proj"]
    return files.add_stacks(modules, "_blocks", "_scales")


def gpt_oss_original():
    config = SIZES | {"experts_per_token": 1, "swiglu_limit": 7.0}
    del config["num_experts_per_tok"]
    files = Files(config).add_biased_router("block.1.mlp.gate")
    modules = ["block.1.mlp.mlp1", "block.1.mlp.mlp2"]
    return files.add_stacks(modules, "_weight.blocks", "_weight.scales")


# Each is a maker, with the dialect and the format that it should be taken for.
DIALECTS = [
    (modelopt, "modelopt", "nvfp4"),
    (compressed_tensors, "compressed-tensors", "nvfp4"),
    (deepseek_v4, "deepseek-v4", "mxfp4"),
    (quark, "quark", "mxfp4"),
    (quark_nvfp4, "quark", "nvfp4"),
    (quark_gpt_oss, "quark", "mxfp4"),
    (gpt_oss, "gpt-oss", "mxfp4"),
    (gpt_oss_original, "gpt-oss-original", "mxfp4"),
]


def write_gguf(path, architecture, kind, settings=(), *, fused=False, extra=(), **split):
    """Writes blocks 0, which is dense, and 1 with the gguf package. Returns 1's tensors."""
    import gguf

    rng = np.random.default_rng(0)
    kind = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    writer = gguf.GGUFWriter(path, architecture, **split)
    writer.add_token_list(["a", "b"])
    sizes = {"block_count": 2, "embedding_length": 128, "expert_feed_forward_length": 64}
    sizes |= {"expert_count": 4, "expert_used_count": 2}
    for key, value in (sizes | dict(settings)).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("blk.0.ffn_up.weight", floats(4, 128)[1])
    tensors = {"ffn_gate_inp.weight": floats(4, 128)[1], **dict(extra)}
    shapes = {"gate_up": (128, 128)} if fused else {"gate": (64, 128), "up": (64, 128)}
    if architecture == "nemotron_h_moe":
        del shapes["gate"]
    for role, (rows, columns) in (shapes | {"down": (128, 64)}).items():
        blocks = rng.integers(256, size=(4, rows, columns // values, size), dtype=np.uint8)
        blocks[..., : size - values // 2] %= 128  # Every NVFP4 scale, and no MXFP4 overflow.
        tensors[f"ffn_{role}_exps.weight"] = blocks.reshape(4, rows, -1)
    for name, array in tensors.items():
        writer.add_tensor(f"blk.1.{name}", array, raw_dtype=kind if array.ndim == 3 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors
