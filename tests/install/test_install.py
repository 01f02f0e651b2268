"""Installs moe4 outside the checkout, and uses it as its users do.

By default that is the last commit, for the CPU. MOE4_TEST_WHEEL names a wheel to install instead.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LAYER = """
import moe4, numpy
layer = moe4.Layer(moe4.Weights.random(moe4.LayerSpec("mxfp4", 8, 2, 256, 128)))
print(float(layer(numpy.ones((4, 256), "float32"))[0, 0]))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    path = f"{folder}/venv/bin:{os.environ['PATH']}"
    environment = os.environ | {"MOE4_CUDA": "OFF", "PATH": path, "PYTHONPATH": ""}

    def run(*command):
        return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()

    wheel = os.environ.get("MOE4_TEST_WHEEL")
    run(sys.executable, "-m", "venv", "venv")
    run("pip", "install", Path(wheel).resolve() if wheel else f"git+{HERE.parents[1].as_uri()}")
    return run


def test_the_command_is_installed(run):
    report = json.loads(run("moe4", "doctor", "--device", "cpu", "--json"))
    assert report["backend"] == "cpu"
    version = run("python", "-c", "import importlib.metadata as m; print(m.version('moe4'))")
    assert report["build"]["version"] == version


def test_python_and_a_cmake_project_run_the_same_layer(run):
    package = run("python", "-c", "import moe4; print(moe4.__path__[0])")
    run("cmake", "-S", HERE / "consumer", "-B", "build", f"-DCMAKE_PREFIX_PATH={package}")
    run("cmake", "--build", "build")
    value = float(run("python", "-c", LAYER))
    assert value != 0
    assert float(run("build/consumer")) == pytest.approx(value)
