"""A trained model's MLPs as experts, fed its real hidden states, outliers and all.

The files are made from a download, in the folder MOE4_TEST_SMOLLM if that is set. A machine without
a network can be given such a folder (26 MB) ready made.
"""

import os
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from agreement import PLACES, assert_within_bounds  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.models.mixtral.modeling_mixtral import MixtralExperts  # noqa: E402

import moe4  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [0, 2, 7, 11, 17, 23, 28, 29]  # 2, 11 and 28 make or remove its largest activations.
FORMATS = {"mxfp4": torch.uint8, "nvfp4": torch.float8_e4m3fn}
TEXT = """The ferry left at 6:45, an hour late, and nobody on the quay could say why.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

Q: What is 17 * 23? A: 391. Il pleuvait sur la ville depuis trois jours.
Most of a sparse model's bytes are in its experts, of which each token reads only a few."""


def write_checkpoint(folder, mlps, format):
    tensors = {"gate.weight": torch.zeros(len(mlps), mlps[0].hidden_size)}
    for expert, mlp in enumerate(mlps):
        for module in ["gate_proj", "up_proj", "down_proj"]:
            matrix = moe4.quantize(getattr(mlp, module).weight, format)
            name = f"experts.{expert}.{module}.weight"
            tensors |= {name: matrix.codes, f"{name}_scale": matrix.scales.view(FORMATS[format])}
            if format == "nvfp4":
                tensors[f"{name}_scale_2"] = torch.tensor(matrix.global_scale)
    transformers.MixtralConfig(
        hidden_size=mlps[0].hidden_size,
        intermediate_size=mlps[0].intermediate_size,
        num_local_experts=len(mlps),
        num_hidden_layers=1,
        quantization_config={"quant_method": "modelopt", "quant_algo": format.upper()},
    ).save_pretrained(folder)
    named = {f"model.layers.0.mlp.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")


def prepare(folder):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    mlps = [model.requires_grad_(False).model.layers[index].mlp for index in LAYERS]
    seen = []
    for mlp in mlps:
        mlp.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output[0])))
    model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    for format in FORMATS:
        write_checkpoint(folder / format, mlps, format)
    inputs, outputs = (torch.stack(part).bfloat16() for part in zip(*seen, strict=True))
    save_file({"inputs": inputs, "outputs": outputs}, folder / "states.safetensors")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Path(os.environ.get("MOE4_TEST_SMOLLM") or tmp_path_factory.mktemp("smollm"))
    if not (folder / "states.safetensors").exists():
        prepare(folder)
    return folder


def float_experts(folder, format):
    weights = moe4.Checkpoint(folder).layer(0)
    gate, up, down = (
        torch.stack([torch.from_numpy(moe4.dequantize(matrix, format)) for matrix in role])
        for role in zip(*map(weights.expert, weights.ids), strict=True)
    )
    config = transformers.MixtralConfig.from_pretrained(folder, experts_implementation="eager")
    module = MixtralExperts(config)
    module.load_state_dict({"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down})
    return module.requires_grad_(False)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("format", FORMATS)
def test_agrees_with_transformers(folder, format, place):
    states = load_file(folder / "states.safetensors")
    experts, tokens, _ = states["inputs"].shape
    x, unquantised = states["inputs"].flatten(0, 1), states["outputs"].flatten(0, 1).float()
    assert unquantised.abs().max() > 10_000 * unquantised.abs().median()
    # Each token goes mostly to the MLP that it was meant for.
    own = torch.arange(experts).repeat_interleave(tokens)
    ids = torch.stack([own, (own + 1) % experts], dim=1)
    weights = torch.tensor([0.75, 0.25]).repeat(len(x), 1)
    module = float_experts(folder / format, format)
    alone = module(x.float(), own[:, None], torch.ones(len(x), 1))
    assert ((alone - unquantised).norm(dim=1) / unquantised.norm(dim=1)).median() < 0.25

    layer = moe4.load(folder / format, 0, **place)
    expected = module(x.float(), ids, weights)
    for rows in [slice(None), slice(None, None, tokens)]:  # All, then only the first tokens.
        actual = layer(*(part[rows].to(place["device"]) for part in (x, ids, weights)))
        batch, token = assert_within_bounds(actual, expected[rows])
        print(
            f"\n{format}, {len(actual)} tokens on {layer.backend}: {batch:.3%}, worst {token:.3%}"
        )
