"""The support query, held against the code that is really in the library."""

import dataclasses
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moe4

CAPABILITIES = [80, 86, 89, 90, 100, 103, 110, 120, 121]
BUILD = moe4.build_info()
needs_cuda_build = pytest.mark.skipif(not BUILD.cuda_version, reason="this build has no CUDA code")


def cuobjdump(*options):
    program = shutil.which("cuobjdump") or next(
        file.locate()
        for file in importlib.metadata.files("nvidia-cuda-cuobjdump")
        if file.name == "cuobjdump"
    )
    library = Path(moe4._native.__file__).with_name("lib") / "libmoe4.so"
    return subprocess.check_output([program, *options, library], text=True)


@pytest.fixture(scope="module")
def kernels():
    """For each image's (kind, capability, suffix), the names of its kernels."""
    found = {}
    for image in cuobjdump("--dump-elf-symbols", "--dump-ptx").split("Fatbin ")[1:]:
        capability, suffix = re.search(r"arch = sm_(\d+)([af]?)", image).groups()
        names = re.findall(r"(?:STO_ENTRY|\.entry)\s+(\w+)", image)
        found.setdefault((image[:3], int(capability), suffix), set()).update(names)
    return found


def loads_on(image, gpu):
    kind, capability, suffix = image
    if suffix == "a":
        return gpu == capability
    return gpu >= capability and (gpu // 10 == capability // 10 or (kind, suffix) == ("ptx", ""))


@needs_cuda_build
def test_the_build_names_the_images_that_it_holds(kernels):
    suffixes = {"elf": "real", "ptx": "virtual"}
    held = {f"{capability}{suffix}-{suffixes[kind]}" for kind, capability, suffix in kernels}
    assert held == set(BUILD.cuda_targets.split(","))


@needs_cuda_build
@pytest.mark.parametrize("gpu", [75, *CAPABILITIES, 130])
@pytest.mark.parametrize("backend", ["sm80", "sm90"])
def test_a_backend_is_offered_exactly_where_its_kernels_load(kernels, backend, gpu):
    loadable = {name for image, names in kernels.items() if loads_on(image, gpu) for name in names}
    present = any(f"4cuda4{backend}" in name for name in loadable)
    refusal = moe4.support("minimax-m2", f"sm_{gpu}").refusals[backend]
    assert (refusal is None) == present
    assert present or "this build" in refusal


@needs_cuda_build
@pytest.mark.parametrize("gpu", [75, *CAPABILITIES, 130])
@pytest.mark.parametrize("model", ["gpt-oss-20b", "minimax-m2"])
def test_fp4_activations_are_offered_exactly_where_a_product_loads(kernels, model, gpu):
    loadable = {name for image, names in kernels.items() if loads_on(image, gpu) for name in names}
    present = any(re.search("GroupProblemShape|stand_in_kernel", name) for name in loadable)
    support = moe4.support(model, f"sm_{gpu}", activations="fp4")
    assert support.backend == ("blackwell" if present else None)
    assert present or re.search("this build|FP4 tensor cores", support.refusals["blackwell"])
    assert moe4.support(model, f"sm_{gpu}").backend != "blackwell"


@pytest.mark.parametrize(("family", "instruction"), [("10", "UTCOMMA"), ("12", r"OMMA\.SF")])
def test_each_format_has_block_scaled_instructions(family, instruction):
    targets = re.findall(rf"\b{family}\d[af]", BUILD.cuda_targets or "")
    if not targets:
        pytest.skip(f"this build has no code for SM {family}.x")
    functions = cuobjdump("--dump-sass", f"--gpu-architecture=sm_{targets[0]}").split("Function : ")
    names = [text.split()[0] for text in functions if re.search(instruction, text)]
    assert {re.search("ue8m0|ue4m3", name)[0] for name in names} == {"ue4m3", "ue8m0"}
    assert len(names) == sum("GroupProblemShape" in text.split()[0] for text in functions[1:])


@needs_cuda_build
@pytest.mark.parametrize("gpu", CAPABILITIES)
def test_no_model_is_refused_where_another_runs(gpu):
    wide = [moe4.LayerSpec("nvfp4", *routing, 256, 128) for routing in [(512, 10), (1024, 22)]]
    choices = {moe4.support(model, f"sm_{gpu}").backend for model in moe4.model_names() + wide}
    assert len(choices) == 1
    assert choices.isdisjoint({"cpu", "reference"})


def test_the_query_agrees_with_what_a_layer_does(spec, source):
    assert moe4.support(spec).backend == moe4.Layer(source).backend
    for backend, refusal in moe4.support(spec).refusals.items():
        if refusal is None:
            assert moe4.Layer(source, backend=backend).backend == backend
            continue
        assert moe4.support(spec, backend=backend).backend is None
        with pytest.raises(moe4.UnsupportedError, match=f"{re.escape(refusal)}.*can: cpu, ref"):
            moe4.Layer(source, backend=backend)


@needs_cuda_build
def test_too_little_shared_memory_is_a_reason(spec):
    capability = int(re.match(r"\d+", BUILD.cuda_targets)[0])
    limits = {"device": "cuda:0", "capability": capability, "shared_memory": 48 << 10}
    support = moe4.support(spec, dataclasses.replace(moe4.describe("cpu"), **limits))
    assert support.backend is None
    assert "has 48 KB" in support.refusals["sm80"]


def ask_for_cuda(**environment):
    script = "import moe4; moe4.Layer(moe4.Weights.random('gpt-oss-20b'), 'cuda')"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    return result.stderr.splitlines()[-1]


def test_asking_for_cuda_never_gives_the_cpu():
    cause = "no NVIDIA driver|shows no GPU" if BUILD.cuda_version else "has no CUDA code"
    assert re.search(f"UnsupportedError: .*({cause})", ask_for_cuda(CUDA_VISIBLE_DEVICES=""))


@needs_cuda_build
def test_too_old_a_driver_is_named(tmp_path):
    driver = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    assert "driver supports CUDA 11.4, but" in ask_for_cuda(LD_LIBRARY_PATH=str(tmp_path))


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("nvcc", "request_", "targets"),
    [
        ("13.0", "all", "80 86 89 90a 100f 110f 120f 90-virtual"),
        ("12.8", "all", "80 86 89 90a 100a 90-virtual 120a"),
        ("13.0", "120", "120f"),
        ("13.0", "12.1;10.3;9.0;9.0", "120f 100f 90a"),
        ("13.0", "sm_90a;80-virtual", "90a 80-virtual"),
        ("13.0", "130", "90-virtual"),
    ],
)
def test_requests_become_targets_that_nvcc_knows(tmp_path, nvcc, request_, targets):
    known = "80;86;89;90;100;120" + (";103;110;121" if nvcc == "13.0" else "")
    (tmp_path / "script").write_text(f"""
        cmake_policy(SET CMP0057 NEW)
        include("{Path(__file__).parents[2]}/cmake/CudaTargets.cmake")
        moe4_cuda_targets(result "{request_}" "{known}" {nvcc})
        message(STATUS "${{result}}")""")
    output = subprocess.check_output(["cmake", "-P", tmp_path / "script"], text=True)
    assert output.split()[1].replace("-real", "").split(";") == targets.split()
