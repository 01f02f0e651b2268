"""Write each fuzz target's first inputs under the given folder."""

import json
import sys
from pathlib import Path

import checkpoint_files as make
import gguf

SETTINGS = [
    {"model_type": "nemotron_h", "hybrid_override_pattern": "ME", "mlp_hidden_act": "relu2"},
    {"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    {"model_type": "gemma4_text", "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
    {"model_type": "llama4", "moe_layers": [1], "interleave_moe_layer_step": 2},
    {"model_type": "minimax_m3", "moe_layer_freq": [0, 1], "swiglu_limit": float("inf")},
    {"model_type": "glm5_next", "mlp_layer_types": ["dense", "sparse"], "scoring_func": "sigmoid"},
    {"hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25},
]
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.experts": make.MODELOPT}}


def seeds(scratch):
    buckets = b'[{"tokens": 8, "tactic": "few"}, {"tokens": 4096, "tactic": "many"}]'
    yield "tuning_cache", b'{"version": 1, "key": @, "buckets": %s}' % buckets
    for maker, *_ in make.DIALECTS:
        files = maker()
        config = json.dumps(files.config).encode() + b"\0"
        data = make.safetensors_bytes(files.tensors)
        yield "safetensors", config + data[8 : 8 + int.from_bytes(data[:8], "little")]
        yield "safetensors", config + make.safetensors_bytes({"t": make.floats(2)})
        index = {"weight_map": dict.fromkeys(list(files.tensors)[:3], "a.safetensors")}
        yield "config", config + b"\0" + json.dumps(index).encode()
    for settings in SETTINGS:
        parts = {"text_config": make.modelopt().config | settings}, {"quantization": MIXED}
        yield "config", "\0".join(map(json.dumps, parts)).encode()
    for architecture, kind, fused in [("qwen3moe", "NVFP4", True), ("deepseek4", "MXFP4", False)]:
        settings = {"swiglu_clamp_exp": [0.0, 0.0], "expert_weights_norm": True}
        extra = {} if fused else {"exp_probs_b.bias": make.floats(4)[1]}
        make.write_gguf(scratch, architecture, kind, settings, fused=fused, extra=extra)
        yield "gguf", scratch.read_bytes()[: gguf.GGUFReader(scratch).data_offset]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir(parents=True, exist_ok=True)
    for number, (target, data) in enumerate(seeds(root / "scratch.gguf")):
        (root / target).mkdir(exist_ok=True)
        (root / target / f"seed-{number}").write_bytes(data)
