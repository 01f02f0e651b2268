"""Checkpoints written by compressed-tensors and nvidia-modelopt, against their own dequantisers."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

import moe4  # noqa: E402

HIDDEN, INTERMEDIATE, EXPERTS = 64, 96, 4
ROLES = ("gate", "up", "down")


def small_config(model_type):
    return transformers.AutoConfig.for_model(
        model_type,
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        moe_intermediate_size=INTERMEDIATE,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        vocab_size=64,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    )


def loaded(folder, dialect, format):
    """moe4's values for each expert and role."""
    checkpoint = moe4.Checkpoint(folder)
    assert (checkpoint.dialect, checkpoint.spec.format) == (dialect, format)
    weights = checkpoint.layer(0)
    return {
        (expert, role): torch.from_numpy(moe4.dequantize(matrix, format))
        for expert in range(EXPERTS)
        for role, matrix in zip(ROLES, weights.expert(expert), strict=True)
    }


def linear_experts():
    """A layer with a Linear for each expert's matrix, as llm-compressor rebuilds one."""
    nn = torch.nn

    def expert():
        inward = {f"{role}_proj": nn.Linear(HIDDEN, INTERMEDIATE, bias=False) for role in ROLES[:2]}
        return nn.ModuleDict(inward | {"down_proj": nn.Linear(INTERMEDIATE, HIDDEN, bias=False)})

    experts = nn.ModuleList(expert() for _ in range(EXPERTS))
    mlp = nn.ModuleDict({"gate": nn.Linear(HIDDEN, EXPERTS, bias=False), "experts": experts})
    layers = nn.ModuleList([nn.ModuleDict({"mlp": mlp})])
    model = nn.ModuleDict({"model": nn.ModuleDict({"layers": layers})})
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    linears = {(e, role): experts[e][f"{role}_proj"] for e in range(EXPERTS) for role in ROLES}
    return model.bfloat16().requires_grad_(False), linears


@pytest.mark.parametrize("scheme", ["NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16"])
def test_compressed_tensors(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    model, linears = linear_experts()
    config = library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["re:.*gate$"])
    library.quantization.apply_quantization_config(model, config)
    format = scheme[:5].lower()
    for linear in linears.values():
        arguments, global_scale = linear.quantization_scheme.weights, None
        if format == "nvfp4":
            global_scale = generate_gparam(*linear.weight.aminmax())
            linear.weight_global_scale.copy_(global_scale)
        if scheme == "NVFP4":
            linear.input_global_scale.fill_(500)
        blocks = linear.weight.unflatten(1, (-1, arguments.group_size))
        scales, _ = calculate_qparams(*blocks.aminmax(dim=-1), arguments, global_scale)
        linear.weight_scale.copy_(scales)
    originals = {key: linear.weight.float() for key, linear in linears.items()}
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    small_config("qwen3_moe").save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    compressor.decompress_model(model)
    for key, values in loaded(tmp_path, "compressed-tensors", format).items():
        assert torch.equal(values.bfloat16(), linears[key].weight)  # It decompresses to BF16.
        assert (values - originals[key]).norm() < 0.15 * originals[key].norm()
        if format == "mxfp4":  # moe4 chooses the same exponents.
            assert torch.equal(
                moe4.dequantize(moe4.quantize(originals[key], format), format), values
            )


def modelopt_values(tensors, codes_name, format):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    stacked = not codes_name.endswith(".weight")
    scales_name = codes_name + ("_weight_scale" if stacked else "_scale")
    codes, scales = (
        (tensors[name].mT if stacked else tensors[name]).contiguous()
        for name in (codes_name, scales_name)
    )
    shape = torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]])
    sizes = {-1: shape[-1] // scales.shape[-1]}
    if format == "mxfp4":
        values = MXFP4QTensor(shape, torch.float32, codes)
        return values.dequantize(torch.float32, scale=scales.reshape(-1, 1), block_sizes=sizes)
    values = NVFP4QTensor(shape, torch.float32, codes)
    return values.dequantize(
        scale=scales, double_scale=tensors[f"{scales_name}_2"], block_sizes=sizes
    )


def modelopt_matrix(tensors, model_type, expert, role, format):
    if model_type == "minimax_m2":
        module = {"gate": "w1", "up": "w3", "down": "w2"}[role]
        name = f"model.layers.0.block_sparse_moe.experts.{expert}.{module}.weight"
        return modelopt_values(tensors, name, format)
    if model_type == "qwen3_moe":
        name = f"model.layers.0.mlp.experts.{expert}.{role}_proj.weight"
        return modelopt_values(tensors, name, format)
    block = "model.layers.0." + ("mlp" if model_type == "gpt_oss" else "feed_forward")
    if role == "down":
        return modelopt_values(tensors, f"{block}.experts.down_proj", format)[expert]
    fused = modelopt_values(tensors, f"{block}.experts.gate_up_proj", format)[expert]
    half = ROLES.index(role)
    return fused[half::2] if model_type == "gpt_oss" else fused.chunk(2)[half]


@pytest.mark.parametrize(
    ("model_type", "recipe", "format"),
    [
        ("minimax_m2", "NVFP4_DEFAULT", "nvfp4"),
        ("qwen3_moe", "W4A16_NVFP4", "nvfp4"),
        ("qwen3_moe", "W4A8_NVFP4_FP8", "nvfp4"),
        ("qwen3_moe", "MXFP4_DEFAULT", "mxfp4"),
        ("qwen3_moe", "W4A8_MXFP4_FP8", "mxfp4"),
        ("llama4_text", "NVFP4_DEFAULT", "nvfp4"),
        ("gpt_oss", "NVFP4_DEFAULT", "nvfp4"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_modelopt(tmp_path, model_type, recipe, format):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    torch.manual_seed(0)
    config = small_config(model_type)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    settings = getattr(quantization, f"{recipe}_CFG")
    quantization.quantize(model, settings, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)

    tensors = load_file(tmp_path / "model.safetensors")
    for (expert, role), values in loaded(tmp_path, "modelopt", format).items():
        assert torch.equal(values, modelopt_matrix(tensors, model_type, expert, role, format))
    has_input_scale = moe4.Checkpoint(tmp_path).layer(0).expert(0).up.input_scale > 0
    assert has_input_scale == (recipe == "NVFP4_DEFAULT")
