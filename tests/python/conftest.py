import pytest

import moe4


@pytest.fixture(params=["mxfp4", "nvfp4"])
def spec(request):
    return moe4.LayerSpec(request.param, 8, 2, hidden=256, intermediate=128, has_bias=True)


@pytest.fixture
def source(spec):
    return moe4.Weights.random(spec)


@pytest.fixture
def layer(source):
    return moe4.Layer(source)
