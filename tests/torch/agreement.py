"""Comparing a layer with a float32 module, by the bounds that moe4 promises."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PLACES = [
    pytest.param({"device": "cpu", "backend": "reference"}, id="reference"),
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param({"device": "cuda"}, id="cuda", marks=needs_cuda),
]


def assert_within_bounds(actual, expected):
    """At most 0.5% relative L2 error over the batch and 1% on any token. Returns both."""
    assert actual.shape == expected.shape
    difference = actual.to(expected) - expected
    batch = float(difference.norm() / expected.norm())
    token = float((difference.norm(dim=1) / expected.norm(dim=1)).max())
    assert batch <= 0.005
    assert token <= 0.01
    return batch, token
