"""Safetensors checkpoints as people have them: in each dialect, sharded, partial or linked."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import checkpoint_files as make
import numpy as np
import pytest
from checkpoint_files import BLOCK, DIALECTS, floats

import moe4


def assert_holds(weights, files):
    for (expert, role), (codes, scales) in files.matrices.items():
        matrix = getattr(weights.expert(expert), role)
        np.testing.assert_array_equal(matrix.codes, codes)
        np.testing.assert_array_equal(matrix.scales, scales)


@pytest.mark.parametrize("shards", [0, 3])
@pytest.mark.parametrize(("maker", "dialect", "format"), DIALECTS)
def test_reads_each_dialect(tmp_path, maker, dialect, format, shards):
    files = maker()
    checkpoint = moe4.Checkpoint(files.write(tmp_path, shards))
    assert (checkpoint.dialect, checkpoint.spec.format) == (dialect, format)
    assert (checkpoint.moe_layers, checkpoint.present_layers) == ([0, 1], [1])
    assert checkpoint.bytes == 2 * sum(c.size + s.size for c, s in files.matrices.values())
    assert_holds(checkpoint.layer(1), files)


def test_splits_an_interleaved_bias(tmp_path):
    files = make.gpt_oss()
    expert = moe4.Checkpoint(files.write(tmp_path)).layer(1).expert(1)
    _, stored = files.tensors[f"{BLOCK}.experts.gate_up_proj_bias"]
    np.testing.assert_array_equal(expert.gate.bias, stored[1, 0::2])
    np.testing.assert_array_equal(expert.up.bias, stored[1, 1::2])


@pytest.mark.parametrize(
    ("maker", "suffix", "field", "expected"),
    [
        (make.modelopt, "weight_scale_2", "global_scale", 4),
        (make.modelopt, "input_scale", "input_scale", 4),
        (make.compressed_tensors, "weight_global_scale", "global_scale", 0.25),
        (make.compressed_tensors, "input_global_scale", "input_scale", 0.25),
    ],
)
def test_each_matrix_keeps_its_own_scales(tmp_path, maker, suffix, field, expected):
    files = maker()
    files.tensors[f"{BLOCK}.experts.1.up_proj.{suffix}"] = "F32", np.float32([4])
    gate, up, _ = moe4.Checkpoint(files.write(tmp_path)).layer(1).expert(1)
    assert getattr(up, field) == expected != getattr(gate, field)


@pytest.mark.parametrize("value", [0, 1e-40, math.inf, math.nan, -1])
def test_drops_an_uncalibrated_input_scale(tmp_path, value):
    files = make.modelopt()
    files.tensors[f"{BLOCK}.experts.0.up_proj.input_scale"] = "F32", np.float32(value)
    assert moe4.Checkpoint(files.write(tmp_path)).layer(1).expert(0).up.input_scale == 0


def test_reads_modelopt_from_its_own_file(tmp_path):
    files = make.modelopt()
    del files.config["quantization_config"]
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_holds(moe4.Checkpoint(files.write(tmp_path)).layer(1), files)


def with_layer_0(files, other):
    files.tensors |= {name.replace("s.1.mlp", "s.0.mlp"): v for name, v in other.tensors.items()}
    return files


def test_layers_may_differ_in_format(tmp_path):
    checkpoint = moe4.Checkpoint(with_layer_0(make.modelopt(), make.quark()).write(tmp_path))
    assert [checkpoint.layer(i).spec.format for i in (0, 1)] == ["mxfp4", "nvfp4"]


def test_lists_only_the_layers_that_are_fp4(tmp_path):
    scales = "weight_scale", "F8_E4M3"
    fp8 = make.Files({}).add_experts(BLOCK, make.PROJECTIONS, 16, ("weight", "F8_E4M3"), scales)
    checkpoint = moe4.Checkpoint(with_layer_0(make.modelopt(), fp8).write(tmp_path))
    assert checkpoint.moe_layers == [1]
    with pytest.raises(moe4.CheckpointError, match=r"layers\.0.* is F8_E4M3"):
        checkpoint.layer(0)


def test_needs_only_the_shards_of_its_layer(tmp_path):
    files = with_layer_0(make.modelopt(), make.modelopt())
    files.write(tmp_path, shards=2)
    (tmp_path / "model-1.safetensors").unlink()
    checkpoint = moe4.Checkpoint(tmp_path)
    assert checkpoint.present_layers == [1]
    assert_holds(checkpoint.layer(1), files)
    with pytest.raises(moe4.CheckpointError, match=r"model-1\.safetensors: .*No such file"):
        checkpoint.layer(0)


def test_reads_shards_without_an_index(tmp_path):
    files = make.modelopt()
    (files.write(tmp_path, shards=2) / "model.safetensors.index.json").unlink()
    (tmp_path / "._model-0.safetensors").write_bytes(b"macOS metadata")
    assert_holds(moe4.Checkpoint(tmp_path).layer(1), files)


def test_follows_a_hugging_face_caches_links(tmp_path):
    files = make.modelopt()
    snapshot = tmp_path / "snapshots" / "a1b2"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(files.write(tmp_path / "blobs", shards=2).iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert_holds(moe4.Checkpoint(snapshot).layer(1), files)


@pytest.mark.parametrize(
    "save",
    [
        lambda config: "\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n"),
        lambda config: json.dumps(config | {"time_step_limit": [-math.inf, math.inf, math.nan]}),
        lambda config: json.dumps(config | {"hidden_size": 64.0, "note": 'NaN \\" [{' * 50}),
        lambda config: json.dumps({"model_type": "wrapper", "text_config": config}),
    ],
    ids=["windows", "infinity", "loose", "nested"],
)
def test_reads_a_config_however_it_was_saved(tmp_path, save):
    files = make.modelopt()
    expected = moe4.Checkpoint(files.write(tmp_path)).spec
    (tmp_path / "config.json").write_text(save(files.config), encoding="utf-8")
    assert moe4.Checkpoint(tmp_path).spec == expected


def test_a_null_setting_is_off_and_an_absent_one_is_the_default(tmp_path):
    files = make.modelopt()
    files.config |= {"model_type": "deepseek_v3", "num_experts": 16, "num_hidden_layers": 4}
    routing = moe4.Checkpoint(files.write(tmp_path)).spec.routing
    assert routing == moe4.RoutingRule("sigmoid", True, 2.5, 8, 4)
    files.config |= dict.fromkeys(["n_group", "topk_group", "norm_topk_prob"])
    routing = moe4.Checkpoint(files.write(tmp_path)).spec.routing
    assert routing == moe4.RoutingRule("sigmoid", False, 2.5)


def test_reads_situ_and_latent_experts(tmp_path):
    files = make.quark()
    files.config |= {"model_type": "kimi_linear", "hidden_act": "situ", "hidden_size": 80}
    files.config |= {"activation_situ_beta": 4, "activation_situ_linear_beta": 25}
    files.config |= {"routed_expert_hidden_size": make.HIDDEN}
    files.tensors[f"{BLOCK}.gate.weight"] = floats(make.EXPERTS, 80)
    files.tensors[f"{BLOCK}.gate.e_score_correction_bias"] = floats(make.EXPERTS)
    weights = moe4.Checkpoint(files.write(tmp_path)).layer(1)
    x = np.random.default_rng(0).normal(0, 4, (5, make.HIDDEN)).astype(np.float32)
    gate, up, down = (moe4.dequantize(matrix, "mxfp4") for matrix in weights.expert(1))
    g, u = x.astype(float) @ gate.T, x.astype(float) @ up.T
    expected = 4 * np.tanh(g / 4) / (1 + np.exp(-g)) * 25 * np.tanh(u / 25) @ down.T
    layer = moe4.Layer(weights, backend="reference")
    actual = layer(x, np.ones((5, 1), np.int32), np.ones((5, 1), np.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_weights_outlive_their_checkpoint_and_threads_share_one(tmp_path):
    files = make.modelopt()
    checkpoint = moe4.Checkpoint(files.write(tmp_path, shards=8))
    with ThreadPoolExecutor(8) as pool:
        layers = list(pool.map(checkpoint.layer, [1] * 8))
    del checkpoint
    for weights in layers:
        assert_holds(weights, files)
