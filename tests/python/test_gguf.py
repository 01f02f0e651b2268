"""GGUF files written by the gguf package, against its own dequantiser."""

import struct

import numpy as np
import pytest
from checkpoint_files import floats, write_gguf

import moe4
from moe4 import Activation, RoutingRule

gguf = pytest.importorskip("gguf")

SELECTION_BIAS = {"exp_probs_b.bias": floats(4)[1]}
NORMALISED = {"expert_weights_norm": True, "expert_weights_scale": 2.5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_holds(checkpoint, tensors, kind):
    assert checkpoint.moe_layers == [1]
    weights = checkpoint.layer(1)
    stacks = [tensor for tensor in tensors.values() if tensor.ndim == 3]
    *inward, down = (gguf.dequantize(stack, gguf.GGMLQuantizationType[kind]) for stack in stacks)
    for id in weights.ids:
        *ours, our_down = (moe4.dequantize(m, kind.lower()) for m in weights.expert(id) if m)
        np.testing.assert_array_equal(np.concatenate(ours), np.concatenate(inward, axis=1)[id])
        np.testing.assert_array_equal(our_down, down[id])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["MXFP4", "NVFP4"])
def test_dequantises_exactly(path, kind, fused):
    tensors = write_gguf(path, "qwen3moe", kind, fused=fused)
    checkpoint = moe4.Checkpoint(path)
    assert (checkpoint.family, checkpoint.dialect) == ("qwen3_moe", "gguf")
    assert checkpoint.spec == moe4.LayerSpec(kind.lower(), 4, 2, 128, 64)
    assert_holds(checkpoint, tensors, kind)


def test_reads_global_scales_and_biases(path):
    extra = {"ffn_up_exps.scale": np.float32([1, 2, 3, 4]), "ffn_gate_inp.bias": floats(4)[1]}
    extra["ffn_down_exps.input_scale"] = np.float32([5, 6, 7, 8])
    for shift, (role, rows) in enumerate({"gate": 64, "up": 64, "down": 128}.items()):
        extra[f"ffn_{role}_exps.bias"] = floats(4, rows)[1] + shift
    write_gguf(path, "gpt-oss", "NVFP4", extra=extra)
    weights = moe4.Checkpoint(path).layer(1)
    expert = weights.expert(2)
    assert weights.spec.activation == moe4.model_spec("gpt-oss-20b").activation
    assert [(m.global_scale, m.input_scale) for m in expert] == [(1, 0), (3, 0), (1, 7)]
    for role, matrix in expert._asdict().items():
        np.testing.assert_array_equal(matrix.bias, extra[f"ffn_{role}_exps.bias"][2])
    np.testing.assert_array_equal(weights.router().logit_bias, extra["ffn_gate_inp.bias"])


ARCHITECTURES = {
    "deepseek2": (
        {
            "expert_gating_func": 2,
            "expert_group_count": 2,
            "expert_group_used_count": 1,
            **NORMALISED,
        },
        SELECTION_BIAS,
        RoutingRule("sigmoid", True, 2.5, 2, 1),
        Activation(),
    ),
    "deepseek4": (
        {
            "expert_gating_func": 4,
            "swiglu_clamp_exp": [0.0, 8.0],
            "hash_layer_count": 2,
            **NORMALISED,
        },
        {"ffn_gate_tid2eid.weight": np.int32([[0, 1], [3, 2]])},
        RoutingRule("sqrt_softplus", True, 2.5),
        Activation(limit=8),
    ),
    "gemma4": (
        {"attention.layer_norm_rms_epsilon": 0.25},
        {"ffn_gate_inp.scale": floats(128)[1], "ffn_down_exps.scale": floats(4)[1]},
        RoutingRule(rms_epsilon=0.25),
        Activation("geglu"),
    ),
    "glm4moe": (
        {"block_count": 3, "nextn_predict_layers": 1},
        SELECTION_BIAS,
        RoutingRule("sigmoid", False),
        Activation(),
    ),
    "kimi-k3": (
        {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0, **NORMALISED},
        SELECTION_BIAS,
        RoutingRule("sigmoid", True, 2.5),
        Activation("situ", 4, 25),
    ),
    "llama": ({}, {}, RoutingRule(), Activation()),
    "llama4": ({}, {}, RoutingRule("sigmoid", False), Activation()),
    "minimax-m2": ({"expert_gating_func": 2}, SELECTION_BIAS, RoutingRule("sigmoid"), Activation()),
    "nemotron_h_moe": (
        {"feed_forward_length": [0, 64], **NORMALISED},
        SELECTION_BIAS,
        RoutingRule("sigmoid", True, 2.5),
        Activation("relu2"),
    ),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_reads_llama_cpps_settings(path, architecture):
    settings, extra, routing, activation = ARCHITECTURES[architecture]
    write_gguf(path, architecture, "MXFP4", settings, extra=extra)
    assert moe4.Checkpoint(path).moe_layers == [1]
    spec = moe4.load(path, 1).spec
    assert (spec.routing, spec.activation) == (routing, activation)


def test_gemma_never_routes_from_the_experts_input(path):
    settings, extra, _, _ = ARCHITECTURES["gemma4"]
    write_gguf(path, "gemma4", "MXFP4", settings, extra=extra)
    layer = moe4.load(path, 1)
    x = np.ones((2, layer.spec.hidden), np.float32)
    with pytest.raises(ValueError, match="pass router_input"):
        layer(x)
    assert layer(x, router_input=2 * x).shape == x.shape


def test_opens_a_split_model_from_any_part_or_its_folder(path, tmp_path):
    tensors = write_gguf(path, "qwen3moe", "MXFP4", split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    (tmp_path / "mmproj-F16.gguf").touch()
    for start in [*parts, tmp_path]:
        assert_holds(moe4.Checkpoint(start), tensors, "MXFP4")
    parts[-1].unlink()
    with pytest.raises(moe4.CheckpointError, match=r"00003-of-00003\.gguf: is missing"):
        moe4.load(parts[0], 1)


def test_refuses_to_choose_among_models(tmp_path):
    for name in ["a.gguf", "b.gguf"]:
        write_gguf(tmp_path / name, "qwen3moe", "MXFP4")
    with pytest.raises(moe4.CheckpointError, match=r"a\.gguf.*b\.gguf"):
        moe4.Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "kind", "settings", "message"),
    [
        ("qwen3moe", "Q4_0", {}, r"ffn_up_exps.weight\" is Q4_0"),
        ("grok", "MXFP4", {}, 'general.architecture is "grok"'),
        ("llama", "MXFP4", {"expert_count": 0}, "dense model"),
        ("deepseek2", "MXFP4", {}, "softmax"),
        ("glm4moe", "MXFP4", {"expert_gating_func": 9}, "expert_gating_func is 9"),
        ("qwen3moe", "MXFP4", {"block_count": 3, "expert_used_count": [1, 1, 2]}, "the same"),
    ],
)
def test_refuses_what_it_cannot_run(path, architecture, kind, settings, message):
    write_gguf(path, architecture, kind, settings)
    with pytest.raises(moe4.CheckpointError, match=message):
        moe4.Checkpoint(path).spec  # noqa: B018


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


A_LIST = header(keys=1) + struct.pack("<QI", 0, 9)
DAMAGE = {
    "cut": (lambda data: data[:-40], "cut short"),
    "big-endian": (lambda data: header(version=3 << 24), "version 50331648"),
    "tensors": (lambda data: header(tensors=1 << 40), "the limit is 1048576"),
    "keys": (lambda data: header(keys=1 << 40), "the limit is 4096"),
    "string": (lambda data: header(keys=1) + b"\xff" * 8, "cut short"),
    "list": (lambda data: A_LIST + struct.pack("<IQ", 0, 1 << 60), "items in a list"),
    "deep": (lambda data: A_LIST + struct.pack("<IQ", 9, 1) * 100_000, "nested lists"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_refuses_a_damaged_file(path, damage, message):
    write_gguf(path, "qwen3moe", "MXFP4")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(moe4.CheckpointError, match=rf"model\.gguf: .*{message}"):
        moe4.Checkpoint(path)
