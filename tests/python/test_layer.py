"""The Python layer on NumPy arrays. What the kernels compute is tested in C++."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moe4


def tokens(count, width=256, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), dtype=np.float32)


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) <= 0.005 * np.linalg.norm(expected)


def apply_expert(source, expert, x):
    def linear(matrix, values):
        return values @ moe4.dequantize(matrix, source.spec.format).astype(float).T + matrix.bias

    gate, up, down = source.expert(int(expert))
    g = linear(gate, x)
    return linear(down, g / (1 + np.exp(-g)) * linear(up, x))


def stack(matrices):
    columns = zip(*(vars(matrix).values() for matrix in matrices), strict=True)
    return moe4.Fp4Matrix(*map(np.stack, columns))


def from_memory(source, experts, combine=list, **extra):
    gate, up, down = map(combine, zip(*map(source.expert, experts), strict=True))
    return moe4.Weights(source.spec, gate=gate, up=up, down=down, **extra)


def test_both_call_forms_match_numpy(source, layer):
    x, router = tokens(5), source.router()
    logits = x @ router.weight.T + router.logit_bias
    ids = np.argsort(-logits)[:, :2]
    weights = np.exp(np.take_along_axis(logits, ids, 1))
    weights /= weights.sum(1, keepdims=True)
    expected = [
        sum(w * apply_expert(source, e, x[t]) for e, w in zip(ids[t], weights[t], strict=True))
        for t in range(5)
    ]
    assert_array_equal(layer.route(x)[0], ids)
    for y in layer(x), layer(x, ids, weights), layer(x, logits=logits):
        assert y.dtype == np.float32
        assert_close(y, np.array(expected))


def test_any_strides_and_leading_dimensions(layer):
    x = tokens(6)
    y = layer(x)
    assert_array_equal(layer(np.asfortranarray(x)), y)
    assert_array_equal(layer(x[::-1]), y[::-1])
    assert_array_equal(layer(x.reshape(2, 3, -1)), y.reshape(2, 3, -1))
    assert layer(x[:0]).shape == (0, 256)


def test_caller_supplies_output_and_scratch(layer):
    x, out = tokens(4), np.full((4, 256), np.nan, np.float32)
    assert layer(x, out=out, scratch=np.full(layer.scratch_bytes(4), 255, np.uint8)) is out
    assert_array_equal(out, layer(x))


def test_masked_layout(source, layer):
    x, counts = tokens(24).reshape(8, 3, -1), np.array([0, 1, 2, 3, 3, 0, 1, 2], np.int32)
    y = layer(x, counts=counts)
    for expert, count in enumerate(counts):
        assert_close(y[expert, :count], apply_expert(source, expert, x[expert, :count]))
        assert not y[expert, count:].any()


def test_latent_and_hash_routing(source):
    table = np.array([[0, 1], [7, 3], [2, 5]])
    router = moe4.RouterWeights(tokens(8, 96), token_experts=table)
    layer = moe4.Layer(from_memory(source, range(8), router=router))
    x, wide, token_ids = tokens(4), tokens(4, 96, seed=1) / 10, np.array([1, 1, 0, 2])
    ids, weights = layer.route(wide, token_ids=token_ids)
    assert_array_equal(np.sort(ids), np.sort(table[token_ids]))
    assert_array_equal(layer(x, router_input=wide, token_ids=token_ids), layer(x, ids, weights))
    with pytest.raises(ValueError, match="pass router_input"):
        layer(x, token_ids=token_ids)


@pytest.mark.parametrize("combine", [list, stack])
def test_layer_from_tensors_in_memory(source, layer, combine):
    weights = from_memory(source, range(8), combine, router=source.router())
    x = tokens(7)
    assert_array_equal(moe4.Layer(weights)(x, *layer.route(x)), layer(x))
    assert_close(moe4.Layer(weights)(x), layer(x))


@pytest.mark.parametrize(
    "ranks",
    [
        [{"tp": (rank, 3)} for rank in range(3)],
        [{"ep": (rank, 3)} for rank in range(3)],
        [{"expert_map": np.roll([3, -1, 1, -1, 0, -1, 2, -1], rank)} for rank in range(2)],
    ],
)
def test_shards_sum_to_the_whole(source, layer, ranks):
    x = tokens(9)
    assert_close(sum(moe4.Layer(source, **rank)(x) for rank in ranks), layer(x))


def test_update_some_or_all(spec, source, layer):
    x, other = tokens(8), moe4.Weights.random(spec, seed=1)
    ids, weights = np.arange(8).repeat(2).reshape(8, 2), np.ones((8, 2))
    expected, after = layer(x, ids, weights), moe4.Layer(other)
    expected[[6, 2]] = after(x, ids, weights)[[6, 2]]
    layer.update(from_memory(other, [6, 2], ids=[6, 2]))
    assert_array_equal(layer(x, ids, weights), expected)
    layer.update(other)
    assert_array_equal(layer(x), after(x))


def test_a_refused_update_changes_nothing(spec, layer):
    x, other = tokens(8), moe4.Weights.random(spec, seed=1)
    before = layer(x)
    gate, up, down = other.expert(1)
    down.scales[3, 0] = 0xFF
    good = other.expert(0)
    updates = {
        "expert 1's down has a NaN scale": moe4.Weights(
            spec, gate=[good.gate, gate], up=[good.up, up], down=[good.down, down]
        ),
        "new router": from_memory(other, range(8), router=moe4.RouterWeights(tokens(8, 64))),
        "another spec": moe4.Weights.random(dataclasses.replace(spec, top_k=3)),
    }
    for message, weights in updates.items():
        with pytest.raises(ValueError, match=message):
            layer.update(weights)
    assert_array_equal(layer(x), before)


def test_engine_runs_rows_that_the_caller_has_moved(spec, source, layer):
    engine = moe4.Engine(spec, local_experts=4)
    memory = np.empty(4 * engine.expert_bytes + 64, np.uint8)
    packed = memory[-memory.ctypes.data % 64 :][: 4 * engine.expert_bytes]
    packed = packed.reshape(4, -1)
    engine.pack(from_memory(source, range(4, 8), stack), packed)
    x = tokens(9)
    ids, weights = moe4.Router(engine, source.router())(x)
    expected = moe4.Layer(source, ep=(1, 2))(x, ids, weights)
    assert_array_equal(engine(packed, x, ids, weights, first_expert=4), expected)
    packed[:] = packed[::-1].copy()
    rows = np.array([-1, -1, -1, -1, 3, 2, 1, 0], np.int32)
    assert_close(engine(packed, x, ids, weights, expert_map=rows), expected)


def test_every_tactic_can_be_forced(layer):
    x = tokens(3)
    assert layer.tactic_for(3) == (layer.tactics(3)[0], "default")
    for tactic in layer.tactics(3):
        assert_close(layer(x, tactic=tactic), layer(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x[:, :100]), r"x has shape \[2, 100\], but must have shape \[2, 256\]"),
        (lambda f, x: f(x[0]), r"x has shape \[256\]"),
        (lambda f, x: f(x.astype(float)), "x is float64"),
        (lambda f, x: f(x.astype(np.int16)), "x is int16"),
        (lambda f, x: f(x.astype(">f4")), "x is a .*ndarray"),
        (lambda f, x: f(x.tolist()), "x is a list"),
        (lambda f, x: f(x, np.zeros((2, 2), int)), "weights is missing"),
        (lambda f, x: f(x, x[:, :2], x[:, :2]), "ids is float32"),
        (lambda f, x: f(x, x[:, :2], logits=x[:, :8]), "the caller has routed"),
        (lambda f, x: f(x, router_input=x[:, :0]), "cannot be empty"),
        (lambda f, x: f(x, out=x), "out overlaps x"),
        (lambda f, x: f(x, out=np.broadcast_to(x + 1, x.shape)), "writable"),
        (lambda f, x: f(x, scratch=np.empty(1, np.uint8)), "scratch has 1 bytes"),
        (lambda f, x: f(x, tactic="fastest"), "tactic is 'fastest'"),
        (lambda f, x: f(tokens(6).reshape(2, 3, -1)[:, :2]), "not evenly spaced"),
    ],
)
def test_bad_calls_are_named(layer, call, message):
    with pytest.raises(moe4.InvalidArgumentError, match=message):
        call(layer, tokens(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"backend": "marlin"}, "backend is 'marlin', but must be one of"),
        ({"activations": "int8"}, "activations is 'int8'"),
        ({"tp": (2, 2)}, r"tp is \(2, 2\)"),
        ({"expert_map": []}, "expert_map has 0 entries"),
    ],
)
def test_bad_options_are_named(source, options, message):
    with pytest.raises(moe4.InvalidArgumentError, match=message):
        moe4.Layer(source, **options)


def test_bad_weights_are_named(spec, source):
    with pytest.raises(ValueError, match="expert 7 is not among the 7"):
        moe4.Layer(from_memory(source, range(7)))
    with pytest.raises(ValueError, match="hidden is 100"):
        dataclasses.replace(spec, hidden=100)
    with pytest.raises(ValueError, match="top_k is 'two'"):
        dataclasses.replace(spec, top_k="two")
    with pytest.raises(ValueError, match="must be an Fp4Matrix"):
        moe4.Weights(spec, up=tokens(2))


def test_specs_come_back_as_written():
    activation = moe4.Activation(alpha=1.702, beta=1, limit=7)
    assert moe4.model_spec("gpt-oss-20b").activation == activation


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_stack_is_quantised_matrix_by_matrix(format):
    values = tokens(12, 64).reshape(3, 4, 64) * np.float32([1, 100, 0.01])[:, None, None]
    restored = moe4.dequantize(moe4.quantize(values, format), format)
    for matrix, result in zip(values, restored, strict=True):
        assert_array_equal(moe4.dequantize(moe4.quantize(matrix, format), format), result)
        assert np.linalg.norm(result - matrix) < 0.2 * np.linalg.norm(matrix)


def test_importing_starts_no_thread_and_running_needs_no_torch():
    script = """
import os, sys, moe4
assert len(os.listdir("/proc/self/task")) == 1
assert "libcuda.so" not in open("/proc/self/maps").read()
import numpy
moe4.Layer(moe4.Weights.random(moe4.LayerSpec("mxfp4", 2, 1, 32, 32)))(numpy.ones((1, 32), "f"))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
