"""moe4.flashinfer, called as FlashInfer's callers do, against plain PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from agreement import assert_within_bounds, needs_cuda  # noqa: E402

import moe4  # noqa: E402
from moe4 import flashinfer  # noqa: E402
from moe4.flashinfer import ActivationType  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 4, 256, 96, 21
prepare_weights = flashinfer.interleave_moe_weights_for_sm90_mixed_gemm
prepare_scales = flashinfer.interleave_moe_scales_for_sm90_mixed_gemm


def swiglu(up, gate):
    return torch.nn.functional.silu(gate) * up


def swizzled(scales):
    experts, rows, columns = scales.shape
    across = -(-columns // 4)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    offsets = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    result = scales.new_zeros(experts, -(-rows // 128) * across * 512)
    result[:, offsets] = scales
    return result.view(experts, -1, 4 * across).view(torch.int32)


class Case:
    def __init__(self, format="mxfp4", gated=True):
        torch.manual_seed(0)
        self.format = format
        with torch.device(DEVICE):
            shapes = [((1 + gated) * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
            self.matrices = [moe4.quantize(torch.randn(EXPERTS, *s) / 4, format) for s in shapes]
            self.biases = [torch.randn(EXPERTS, rows).bfloat16() for rows, _ in shapes]
            self.x = torch.randn(TOKENS, HIDDEN).bfloat16()
            self.weights, self.ids = torch.rand(TOKENS, EXPERTS).topk(2)

    def arguments(self, experts=slice(None)):
        codes = [prepare_weights(matrix.codes[experts]) for matrix in self.matrices]
        scales = []
        for matrix in self.matrices:
            if self.format == "mxfp4":
                scales.append(prepare_scales(matrix.scales[experts]))
            else:
                input_scale = torch.tensor(0.02, device=DEVICE)
                product = input_scale * torch.tensor(matrix.global_scale, device=DEVICE)
                scales += [1 / input_scale, swizzled(matrix.scales[experts]), product[experts]]
        return {
            "input": self.x,
            "token_selected_experts": self.ids.int(),
            "token_final_scales": self.weights,
            "fc1_expert_weights": codes[0].contiguous().view(torch.long),
            "fc2_expert_weights": torch.nn.Parameter(codes[1], requires_grad=False),
            "output_dtype": torch.bfloat16,
            "quant_scales": scales,
            "fc1_expert_biases": self.biases[0][experts],
            "fc2_expert_biases": self.biases[1][experts],
            "use_w4_group_scaling": self.format == "mxfp4",
        }

    def expected(self, activate=swiglu):
        fc1, fc2 = (moe4.dequantize(matrix, self.format) for matrix in self.matrices)
        inner = torch.einsum("th,eih->tei", self.x.float(), fc1) + self.biases[0]
        inner = activate(*inner.split(INTERMEDIATE, -1))
        outputs = torch.einsum("tei,ehi->teh", inner, fc2) + self.biases[1]
        return (outputs.take_along_dim(self.ids[..., None], 1) * self.weights[..., None]).sum(1)


def run(arguments, **more):
    [output] = flashinfer.cutlass_fused_moe(**arguments | more)
    return output


def each(value):
    return torch.full((EXPERTS,), float(value), device=DEVICE)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_matches_whole_and_by_expert_rank(format):
    case = Case(format)
    output = torch.empty_like(case.x)
    assert run(case.arguments(), output=output) is output
    assert_within_bounds(output, case.expected())
    ranks = [run(case.arguments(slice(2 * r, 2 * r + 2)), ep_size=2, ep_rank=r) for r in (0, 1)]
    assert_within_bounds(sum(rank.float() for rank in ranks), case.expected())


def test_only_the_first_tensor_rank_adds_the_second_bias():
    case = Case()
    output = run(case.arguments(), tp_size=2, tp_rank=1)
    case.biases[1].zero_()
    assert_within_bounds(output, case.expected())


def oai(up, gate):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@pytest.mark.parametrize(
    ("kind", "numbers", "activate"),
    [
        ("Swiglu", {"swiglu_alpha": 1.702, "swiglu_beta": 1, "swiglu_limit": 7}, oai),
        ("GegluTanh", {}, lambda up, g: torch.nn.functional.gelu(g, approximate="tanh") * up),
        ("Situ", {}, lambda up, g: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (up / 25).tanh()),
        ("Relu2", {}, lambda up: up.relu() ** 2),
    ],
)
def test_activations(kind, numbers, activate):
    case = Case(gated=kind != "Relu2")
    arguments = case.arguments()
    for _ in range(2):  # The second call has new tensors of the same values.
        tensors = {name: each(value) for name, value in numbers.items()}
        output = run(arguments, activation_type=ActivationType[kind], **tensors)
        assert_within_bounds(output, case.expected(activate))


def test_tunes_only_inside_autotune():
    arguments = Case().arguments() | {"tune_max_num_tokens": 16}
    run(arguments)
    layer = arguments["fc1_expert_weights"].untyped_storage().moe4_contents.layer
    assert not layer.engine(2, 1).tuned_tactics
    with flashinfer.autotune(True):
        run(arguments)
    assert max(layer.engine(2, 1).tuned_tactics) == 16


@needs_cuda
def test_keeps_one_copy_and_replays_in_a_graph():
    case = Case()
    arguments = case.arguments() | {"swiglu_limit": each(1e9)}
    expected = run(arguments)
    assert arguments["fc1_expert_weights"].untyped_storage().moe4_contents.data is None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(arguments)
    graph.replay()
    assert torch.equal(output, expected)


@needs_cuda
def test_fp8_activations():
    case = Case()
    prepare = flashinfer.preprocess_moe_weights_for_sm90_mixed_gemm_humming
    (fc1, scales1, rest1), (fc2, scales2, rest2) = (
        prepare(m.codes, m.scales) for m in case.matrices
    )
    output = run(
        case.arguments(),
        fc1_expert_weights=fc1,
        fc2_expert_weights=fc2,
        quant_scales=[scales1, 64 * rest1, each(1), scales2, 64 * rest2],
        use_wfp4afp8_humming=True,
    )
    assert (output - case.expected()).norm() < 0.06 * case.expected().norm()
    assert fc1.untyped_storage().moe4_contents.layer.activations == "fp8"


def test_refuses_weights_that_are_unprepared_copied_or_cut():
    case = Case()
    arguments = case.arguments()
    prepared = arguments["fc1_expert_weights"]
    for weights in [case.matrices[0].codes, prepared.clone(), prepared[:2]]:
        with pytest.raises(moe4.InvalidArgumentError, match="fc1_expert_weights must be what"):
            run(arguments, fc1_expert_weights=weights)
    with pytest.raises(moe4.InvalidArgumentError, match="fc1 scales must be what"):
        run(arguments, quant_scales=[matrix.scales for matrix in case.matrices])
    with pytest.raises(RuntimeError, match="more than one element"):
        prepared.copy_(torch.zeros(prepared.shape))
    assert_within_bounds(run(arguments), case.expected())


def test_refuses_changes_to_what_was_packed():
    case = Case()
    arguments = case.arguments()
    run(arguments)
    for change in [
        {"quant_scales": case.arguments()["quant_scales"]},
        {"quant_scales": arguments["quant_scales"][::-1]},
        {"fc1_expert_weights": case.arguments()["fc1_expert_weights"]},
        {"activation_type": ActivationType.GegluTanh},
        {"swiglu_limit": each(3)},
        {"fc1_expert_biases": None},
    ]:
        with pytest.raises(moe4.UnsupportedError, match=r"prepare .* again"):
            run(arguments, **change)
    case.biases[1] += 1
    with pytest.raises(moe4.UnsupportedError, match="fc2_expert_biases differs"):
        run(arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"input_sf": torch.ones(3)},
        {"output_dtype": torch.float16},
        {"min_latency_mode": True},
        {"use_mxfp8_act_scaling": True},
        {"enable_alltoall": True},
        {"clamped_relu2_limit": torch.ones(1)},
        {"activation_type": 7},
        {"swiglu_alpha": torch.arange(4.0)},
        {"situ_beta": torch.ones(4)},
        {"quant_scales": []},
        {"ep_rank": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refuses_by_name_what_it_does_not_honour(change):
    with pytest.raises(moe4.Error, match=next(iter(change))):
        run(Case().arguments(), **change)
