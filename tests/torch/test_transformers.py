"""Whole models through moe4.transformers, against the stock model on dequantised weights."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from agreement import needs_cuda  # noqa: E402
from small_models import (  # noqa: E402
    VOCABULARY,
    exact_in_fp4,
    make_model,
    relative_error,
    save_model,
    stored_as,
)

import moe4  # noqa: E402
from moe4.nn import Experts  # noqa: E402
from moe4.transformers import from_pretrained  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
PROMPT = torch.randint(VOCABULARY, (2, 19), generator=torch.Generator().manual_seed(0))
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MODELS = {
    "gpt_oss": ("gpt_oss", "gpt-oss", {}),
    "minimax_m2": ("minimax_m2", "modelopt", {}),
    "qwen3_moe-nvfp4": ("qwen3_moe", "compressed-nvfp4", {"mlp_only_layers": [0]}),
    "qwen3_moe-mxfp4": ("qwen3_moe", "compressed-mxfp4", {}),
    "qwen3_moe-quark": ("qwen3_moe", "quark", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", "modelopt", HYBRID),
    "llama4": ("llama4_text", "modelopt", {"num_experts_per_tok": 1, "intermediate_size_mlp": 64}),
    "deepseek_v4": ("deepseek_v4", "deepseek-v4", {"num_key_value_heads": 1, "o_groups": 2}),
}


def assert_same_logits(model, stock):
    """All but the experts is float32, so a layer's own bound holds for the whole."""
    logits = model(PROMPT.to(model.device)).logits
    error = relative_error(logits, stock(PROMPT).logits)
    print(f"logits differ by {error:.3%}")
    assert error < 0.005


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, Experts)]


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    stock = make_model("gpt_oss")
    stock.generation_config.max_new_tokens = 5
    return stock, save_model(stock, "gpt-oss", tmp_path_factory.mktemp("gpt-oss"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", MODELS)
def test_logits_match_the_stock_model(case, device, tmp_path):
    model_type, dialect, changes = MODELS[case]
    stock = make_model(model_type, **changes)
    model = from_pretrained(save_model(stock, dialect, tmp_path), device, dtype=torch.float32)
    assert len(experts_of(model)) == 2 - len(changes.get("mlp_only_layers", []))
    assert_same_logits(model, stock)
    for experts in experts_of(model):
        experts.packed.zero_()
    assert relative_error(model(PROMPT.to(device)).logits, stock(PROMPT).logits) > 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_generates_as_the_stock_model_does(gpt_oss, device):
    stock, folder = gpt_oss
    tokens = from_pretrained(folder, device).generate(PROMPT.to(device), do_sample=False).cpu()
    assert tokens.shape == (2, 19 + 5)
    logits = stock(tokens[:, :-1]).logits[:, -5:]
    chosen = logits.gather(2, tokens[:, -5:, None])[..., 0]
    assert (logits.amax(2) - chosen).max() < 0.05 * logits.std()


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_without_a_graph_break(gpt_oss, device):
    model = from_pretrained(gpt_oss[1], device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    prompt = PROMPT.to(device)
    assert torch.equal(compiled(prompt).logits, model(prompt).logits)


@needs_cuda
def test_moves_between_devices_but_for_the_layers_kept_on_the_cpu(gpt_oss):
    stock, folder = gpt_oss
    model = from_pretrained(folder, "cuda", cpu_layers=[1], dtype=torch.float32)
    for device in ["cuda", "cpu", "cuda"]:
        assert [one.packed.device.type for one in experts_of(model.to(device))] == [device, "cpu"]
        assert_same_logits(model, stock)


def test_changes_type_but_is_neither_saved_nor_trained(gpt_oss, tmp_path):
    stock, folder = gpt_oss
    model = from_pretrained(folder).to(torch.float32)
    assert relative_error(model(PROMPT).logits, stock(PROMPT).logits) < 0.005
    with pytest.raises(ValueError, match="moe4 and is not serializable"):
        model.save_pretrained(tmp_path)
    with pytest.raises(moe4.UnsupportedError, match="no backward pass"):
        model.requires_grad_()(PROMPT).logits.sum().backward()


def test_refuses_bad_settings(gpt_oss, monkeypatch):
    with pytest.raises(moe4.InvalidArgumentError, match=r"cpu_layers has \[2\]"):
        from_pretrained(gpt_oss[1], cpu_layers=[1, 2])
    monkeypatch.setenv("MOE4_ACTIVATIONS", "fp8")
    with pytest.raises(moe4.UnsupportedError, match="no lossy activations"):
        from_pretrained(gpt_oss[1])
    monkeypatch.setenv("MOE4_ACTIVATIONS", "int8")
    with pytest.raises(moe4.InvalidArgumentError, match="MOE4_ACTIVATIONS is 'int8'"):
        from_pretrained(gpt_oss[1])


def as_fp8(suffix, block):
    def convert(name, tensor):
        rows, columns = block or tensor.shape
        scales = torch.exp2(-torch.randint(5, 9, tensor[::rows, ::columns].shape).float())
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        values = (tensor / spread[: len(tensor), : tensor.shape[1]]).to(torch.float8_e4m3fn)
        return {name: values, name + suffix: scales if block else scales.reshape(())}

    return convert


DENSE_FORMS = {
    "fp8": as_fp8("_scale", None),
    "fp8-rows": as_fp8("_scale", (1, 1024)),
    "fp8-blocks": as_fp8("_scale_inv", (128, 128)),
    "modelopt": lambda name, tensor: stored_as("modelopt", name, tensor),
    "compressed-nvfp4": lambda name, tensor: stored_as("compressed-nvfp4", name, tensor),
    "compressed-mxfp4": lambda name, tensor: stored_as("compressed-mxfp4", name, tensor),
}


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_dequantises_attention_the_shared_expert_and_the_head(form, tmp_path):
    # 192 rows are a block and a half of 128.
    stock = make_model("qwen3_5_moe_text", **HYBRID, shared_expert_intermediate_size=192)
    linears = ("_proj.weight", "in_proj_qkv.weight", "lm_head.weight")
    for name, tensor in stock.state_dict().items():
        if name.endswith(linears):
            tensor.copy_(exact_in_fp4(tensor))

    def convert(name, tensor):
        return name.endswith(linears) and DENSE_FORMS[form](name, tensor)

    model = from_pretrained(save_model(stock, "modelopt", tmp_path, convert), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, stock.state_dict()[name]), name


HEAD = torch.zeros(VOCABULARY, 128)
FP8_HEAD = {"weight": HEAD.to(torch.float8_e4m3fn), "weight_scale": torch.ones(())}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"weight": FP8_HEAD["weight"]}, "lm_head: .* has no scales"),
        (FP8_HEAD | {"weight_scale": torch.ones(3, 1)}, "lm_head: 3 scales do not fit"),
        (FP8_HEAD | {"pre_quant_scale": torch.ones(128)}, "lm_head: .* its pre_quant_scale"),
        ({"weight_packed": HEAD.int(), "weight_scale": HEAD}, "lm_head: .* only FP8 and FP4"),
        ({"other": HEAD}, "lacks 1 tensors, the first lm_head.weight"),
    ],
)
def test_refuses_by_name_what_it_cannot_dequantise(gpt_oss, tmp_path, parts, message):
    head = {f"lm_head.{part}": tensor for part, tensor in parts.items()}
    save_model(gpt_oss[0], "gpt-oss", tmp_path, lambda name, _: name == "lm_head.weight" and head)
    with pytest.raises(moe4.CheckpointError, match=message):
        from_pretrained(tmp_path)


@needs_cuda
def test_generates_from_cuda_graphs_with_a_static_cache(gpt_oss):
    model = from_pretrained(gpt_oss[1], "cuda")
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    eager = model.generate(PROMPT.cuda(), **options)
    compiled = model.generate(PROMPT.cuda(), cache_implementation="static", **options)
    assert hasattr(model, "_compiled_call")
    assert relative_error(torch.stack(compiled.logits), torch.stack(eager.logits).float()) < 0.02
