"""What cannot be loaded right is refused, by the name of the file and of the cause."""

import json
import math
import os

import checkpoint_files as make
import numpy as np
import pytest
from checkpoint_files import BLOCK, floats, with_header

import moe4

UP = f"{BLOCK}.experts.1.up_proj"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4792272488\n"


def assert_refused(folder, *words):
    with pytest.raises(moe4.CheckpointError) as refusal:
        moe4.load(folder, 1)
    for word in words:
        assert word in str(refusal.value)


def one_tensor(**changes):
    entry = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes
    return with_header(json.dumps({"t": entry})) + bytes(4)


def test_a_missing_folder(tmp_path):
    assert_refused(tmp_path / "absent", "absent: no such folder")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(tmp_path, name):
    (make.gpt_oss().write(tmp_path) / name).unlink()
    assert_refused(tmp_path, f"{name}: ")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_pipe_does_not_block(tmp_path, name):
    (make.gpt_oss().write(tmp_path) / name).unlink()
    os.mkfifo(tmp_path / name)
    assert_refused(tmp_path, f"{name}: cannot be read")


def test_a_shard_given_for_its_folder(tmp_path):
    assert_refused(make.gpt_oss().write(tmp_path) / "model.safetensors", "give the folder")


DAMAGE = {
    "empty": (lambda data: b"", "is empty"),
    "pointer": (lambda data: LFS_POINTER, "Git LFS pointer"),
    "cut in the length": (lambda data: data[:5], "cut short: it has 5 bytes"),
    "cut in the header": (lambda data: data[:100], "cut short: it has 100 bytes"),
    "cut by a byte": (lambda data: data[:-1], "cut short"),
    "web page": (lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
    "deep": (lambda data: with_header("[" * 100_000), "limit of 32"),
    "wide": (lambda data: with_header("[" + "0," * 5_000_000), "limit of 4194304"),
    "long": (lambda data: with_header("\n" * 5_000_000), "limit of 4194304 lines"),
    "escape": (lambda data: with_header('{"\\u001b[2J": 1}'), r"\x1b[2J is 1"),
    "short data": (lambda data: one_tensor(shape=[5]), "need 5 bytes"),
    "backward": (lambda data: one_tensor(data_offsets=[4, 0]), "t.data_offsets is [4,0]"),
    "negative": (lambda data: one_tensor(shape=[-4]), "t.shape is [-4]"),
    "overflow": (lambda data: one_tensor(shape=[1 << 62, 4]), "no such tensor can exist"),
    "rank": (lambda data: one_tensor(shape=[1] * 9), "at most 8"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file(tmp_path, damage, cause):
    file = make.gpt_oss().write(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(tmp_path, "model.safetensors: ", cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"a": 1,\n}', "line 2"),
        (b"[]", "needs an object"),
        (b"NaNaN", "line 1"),
        (b'{"a": "\xff"}', "UTF-8"),
    ],
)
def test_a_damaged_config(tmp_path, text, cause):
    (tmp_path / "config.json").write_bytes(text)
    assert_refused(tmp_path, "config.json: ", cause)


def test_an_oversized_config(tmp_path):
    with (tmp_path / "config.json").open("wb") as sparse:
        sparse.truncate(1 << 36)
    assert_refused(tmp_path, "config.json: ", "the limit is 134217728")


@pytest.mark.parametrize("name", ["../outside/{}", "link/{}", "{absolute}/{}", "{}\0.txt", ".."])
def test_an_index_that_leaves_the_folder(tmp_path, name):
    files = make.gpt_oss()
    outside = files.write(tmp_path / "outside")
    folder = files.write(tmp_path / "model", shards=1)
    (folder / "link").symlink_to(outside)
    shard = name.format("model.safetensors", absolute=outside)
    make.write_index(folder, dict.fromkeys(files.tensors, shard))
    assert_refused(folder, "index.json: ", "in the checkpoint's own folder")


def test_an_index_that_names_the_wrong_shard(tmp_path):
    files = make.modelopt()
    make.write_index(files.write(tmp_path, 2), dict.fromkeys(files.tensors, "model-0.safetensors"))
    assert_refused(tmp_path, "model-0.safetensors: has no tensor", "the index says so")


def test_a_tensor_in_two_files(tmp_path):
    file = make.gpt_oss().write(tmp_path) / "model.safetensors"
    (tmp_path / "a.safetensors").write_bytes(file.read_bytes())
    file.rename(tmp_path / "b.safetensors")
    assert_refused(tmp_path, "a.safetensors", "b.safetensors")


def quantization(**settings):
    return {"quantization_config": settings}


def compressed(more=(), **weights):
    groups = {"g": {"weights": {"type": "float", "num_bits": 4, "group_size": 16} | weights}}
    return quantization(quant_method="compressed-tensors", config_groups=groups, **dict(more))


ONLINE_TRANSFORM = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
FP8_EXPERTS = {f"{BLOCK}.experts": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "NVFP4"}}
SETTINGS = [
    ({"quantization_config": None}, "unquantised"),
    (quantization(quant_method="awq"), 'quant_method is "awq"'),
    (quantization(quant_method="fp8"), 'quant_method is "fp8"'),
    (quantization(quant_algo="W4A16_AWQ"), 'quant_algo is "W4A16_AWQ"'),
    (quantization(quant_algo="MIXED_PRECISION", quantized_layers=FP8_EXPERTS), '"FP8"'),
    (compressed(type="int"), "INT4"),
    (compressed(group_size=64), "group_size is 64"),
    (compressed(symmetric=False), "symmetric is false"),
    (compressed({"transform_config": ONLINE_TRANSFORM}), 'location is "input"'),
    (quantization(quant_method="quark", global_quant_config={"weight": {"dtype": "int4"}}), "int4"),
    (quantization(**make.quark_config(), algo_config=[{"r4": True}]), "r4 is true"),
    ({"model_type": "llama"}, 'model_type is "llama"'),
    ({"model_type": None}, "model_type is missing"),
    ({"num_experts": None}, "dense model"),
    ({"num_experts": 1025}, "experts is 1025"),
    ({"num_local_experts": 3}, "num_local_experts says otherwise"),
    ({"num_experts_per_tok": 3}, "top_k is 3"),
    ({"num_hidden_layers": 10**6}, "limit is 1024 layers"),
    ({"hidden_size": "64"}, 'hidden_size is "64"'),
    ({"hidden_size": 72}, "multiple of 16"),
    ({"hidden_size": 128}, "the configuration needs [32, 64]"),
    ({"hidden_act": "relu"}, 'hidden_act is "relu"'),
    ({"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
    ({"hidden_act": "situ"}, "situ has alpha 0"),
    ({"scoring_func": "sigmoid"}, 'scoring_func is "sigmoid"'),
    ({"routed_scaling_factor": 2}, "routed_scaling_factor is 2"),
    ({"routed_scaling_factor": math.nan}, 'is "NaN", but must be a number'),
    ({"activation_situ_beta": 4}, "hidden_act is missing"),
    ({"n_group": 2}, "n_group is 2"),
    ({"swiglu_limit": 7}, "swiglu_limit is 7"),
    ({"topk_method": "group_limited_greedy"}, "topk_method"),
    ({"gate_temp": 2}, "gate_temp is 2"),
    ({"zero_expert_num": 4}, "zero_expert_num is 4"),
    ({"model_type": "mixtral", "norm_topk_prob": False}, "norm_topk_prob is false"),
    ({"model_type": "minimax_m2"}, "e_score_correction_bias"),
    ({"mlp_only_layers": [0, 1]}, "has no MoE layers"),
]


@pytest.mark.parametrize(("changes", "cause"), SETTINGS, ids=[cause for _, cause in SETTINGS])
def test_a_setting(tmp_path, changes, cause):
    files = make.modelopt()
    files.config |= changes
    assert_refused(files.write(tmp_path), str(tmp_path), cause)


TENSORS = [
    (f"{UP}.weight", None, "has no tensor"),
    (f"{UP}.weight_scale", None, "has no tensor"),
    (f"{UP}.weight_scale_2", None, "has no tensor"),
    (f"{BLOCK}.gate.weight", None, "has no router"),
    (f"{UP}.weight", ("BF16", np.zeros((32, 64), np.uint16)), "is BF16 [32, 64]"),
    (f"{UP}.weight", ("I32", np.zeros((32, 8), np.int32)), "is I32 [32, 8]"),
    (f"{UP}.weight", ("U8", np.zeros((16, 64), np.uint8)), "needs [32, 32]"),
    (f"{UP}.weight_scale", floats(32, 4), "is F32 [32, 4]"),
    (f"{UP}.weight_scale_2", floats(2), "one value"),
    (f"{UP}.weight_scale_2", ("F32", np.float32("nan")), "holds nan"),
    (f"{BLOCK}.gate.weight", ("F8_E4M3", np.zeros((2, 64), np.uint8)), "is F8_E4M3"),
    (f"{UP}.pre_quant_scale", floats(64), "could change the result"),
    (f"{UP}.bias", floats(32), "could change the result"),
    (f"{BLOCK}.experts.2.up_proj.weight", floats(1), "could change the result"),
    (f"{BLOCK}.gate.e_score_correction_bias", floats(2), "could change the result"),
]


@pytest.mark.parametrize(("name", "tensor", "cause"), TENSORS)
def test_a_tensor(tmp_path, name, tensor, cause):
    files = make.modelopt()
    files.tensors[name] = tensor
    if tensor is None:
        del files.tensors[name]
    assert_refused(files.write(tmp_path), f'"{name}"', cause)


def test_two_formats_in_a_layer(tmp_path):
    files = make.modelopt()
    files.tensors[f"{UP}.weight_scale"] = "U8", np.zeros((32, 2), np.uint8)
    assert_refused(files.write(tmp_path), UP, "one format")


def test_a_global_scale_that_divides_by_zero(tmp_path):
    files = make.compressed_tensors()
    files.tensors[f"{UP}.weight_global_scale"] = "F32", np.float32([0])
    assert_refused(files.write(tmp_path), UP, "holds 0")


@pytest.mark.parametrize(("maker", "nan"), [(make.modelopt, 0x7F), (make.quark, 0xFF)])
def test_a_nan_scale(tmp_path, maker, nan):
    files = maker()
    files.tensors[f"{UP}.weight_scale"][1][5, 1] = nan
    with pytest.raises(moe4.Error, match="expert 1's up has a NaN scale in row 5"):
        moe4.load(files.write(tmp_path), 1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(0, r"layer 0 .* is dense; its MoE layers are \[1\]"), (2, "0 to 1"), (-1, "layer is -1")],
)
def test_a_layer_that_has_no_experts(tmp_path, layer, message):
    files = make.modelopt()
    files.config["mlp_only_layers"] = [0]
    with pytest.raises(moe4.InvalidArgumentError, match=message):
        moe4.load(files.write(tmp_path), layer)
